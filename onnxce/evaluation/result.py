"""What an evaluation returns."""

from typing import Any

from onnxce.errors import InputError, OnnxceError


class Result(dict[str, Any]):
    """An evaluation's figures, as keys or as attributes. docs/evaluation.md lists them."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"this result has no {name!r}; it has {', '.join(self)}") from None


class Verdict(Result):
    """What `compare` and `diff` return: true when the verdict is good."""

    def __bool__(self) -> bool:
        return bool(self["passed" if "passed" in self else "agrees"])


class UnsavedError(InputError):
    """The evaluation finished, with this `result`, but one of its files could not be written."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class StrictError(OnnxceError):
    """An evaluation with `strict=True` finished, with this `result`, but gave warnings."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"with strict, a warning is a failure: {'; '.join(self.result['warnings'])}"
