"""What the commands return."""

from typing import Any, ClassVar, Protocol

from onnxce.errors import OnnxceError


class Outcome(Protocol):
    """The result of `verify`, of an evaluation, `compare`, `diff` or `repair`. Tables and pages go by its `kind`."""

    kind: ClassVar[str]

    def __bool__(self) -> bool:
        """Its verdict. An evaluation has none to fail."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""


class Result(dict[str, Any]):
    """An evaluation's figures, as keys or as attributes. docs/evaluation.md lists them."""

    kind: ClassVar[str] = "evaluation"

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"this result has no {name!r}; it has {', '.join(self)}") from None

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


class CompareResult(Result):
    kind = "comparison"

    def __bool__(self) -> bool:
        return bool(self["passed"])


class DiffResult(Result):
    kind = "difference"

    def __bool__(self) -> bool:
        return bool(self["agrees"])


class RepairResult(CompareResult):
    kind = "repair"


class StrictError(OnnxceError):
    """An evaluation with `strict=True` finished, with this `result`, but gave warnings."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"with strict, a warning is a failure: {'; '.join(self.result['warnings'])}"
