"""The properties of a device that exporters consult."""

import sys
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from onnxce.dtypes import FLOAT_TYPES, LABEL_TYPES, type_name
from onnxce.errors import InputError, brief, choose
from onnxce.files import known_keys

FORMAT_VERSION = 1
FIRST_OPSET = 11
LOWERINGS = ("sce", "nll", "primitive")
HAZARDS = (
    "drops_nan",
    "empty_tensors",
    "exp_underflow",
    "float16_range",
    "gather_order",
    "narrow_int64",
    "no_infinity",
    "unused_inputs",
)


def _one_of(what: str, choices: tuple[str, ...], match: Callable[..., str] = choose) -> AfterValidator:
    return AfterValidator(lambda value: match(what, value, choices))


_TypeName = Annotated[str, _one_of("type", (*FLOAT_TYPES, *LABEL_TYPES, "bool"), type_name)]
_Lowering = Annotated[str, _one_of("lowering", LOWERINGS)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _respell_keys(cls, table: Any) -> Any:
        return table if isinstance(table, cls) else known_keys("key", table, cls.model_fields)


class Evidence(_Table):
    """How a profile's claims are known."""

    kind: Annotated[str, _one_of("kind of evidence", ("hardware", "simulator", "read"))]
    source: str


class Target(_Table):
    """A device as data. docs/new-devices.md explains each field."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    name: str = Field(min_length=1)
    description: str = ""
    provider: str | None = None
    opsets: tuple[int, int]
    default_opset: int | None = None
    operators: tuple[str, ...] | None = None
    types: tuple[_TypeName, ...]
    refused_types: dict[str, tuple[_TypeName, ...]] = {}
    static_shapes: bool = False
    max_rank: int | None = Field(default=None, ge=3)
    precision: Annotated[str, _one_of("precision", FLOAT_TYPES, type_name)] = "float32"
    hazards: tuple[Annotated[str, _one_of("hazard", HAZARDS)], ...] = ()
    sum_block: int = Field(default=128, ge=16, le=4096)
    max_long_reductions: int | None = Field(default=None, ge=1)
    longest_softmax: int | None = Field(default=None, ge=1)
    row_stacks: int | None = Field(default=None, ge=2)
    tile_bytes: int | None = Field(default=None, ge=1)
    lowerings: tuple[_Lowering, ...] = Field(default=("primitive",), min_length=1)
    wrong_lowerings: dict[_Lowering, str] = {}
    right_up_to_classes: int = Field(default=0, ge=0)
    evidence: Evidence

    @model_validator(mode="after")
    def _check_opsets(self) -> Self:
        if not self.opsets[0] <= self.opset <= self.opsets[1] or self.opset < FIRST_OPSET:
            rule = f"must be [first, last] and hold the default opset, {self.opset}"
            raise InputError(f"opsets {list(self.opsets)} {rule}, which must be {FIRST_OPSET} or later")
        return self

    @classmethod
    def from_table(cls, table: object) -> Self:
        """Build a target from a parsed profile, with one plain message for a bad one."""
        try:
            return cls.model_validate(table)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            key = ".".join(map(str, error["loc"]))
            if error["type"] == "value_error":
                raise InputError(f"{key}: {error['ctx']['error']}".removeprefix(": ")) from None
            if error["type"] == "missing":
                raise InputError(f"the profile lacks the key {key!r}") from None
            raise InputError(f"{key} = {brief(error['input'])}: {error['msg']}") from None

    @property
    def opset(self) -> int:
        """The opset used when none is asked for."""
        return self.opsets[1] if self.default_opset is None else self.default_opset

    def at_any_opset(self) -> Self:
        """For a graph whose opset a user's model settles."""
        return self.model_copy(update={"opsets": (FIRST_OPSET, sys.maxsize)})

    def has(self, hazard: str) -> bool:
        if hazard == "exp_underflow" and self.has("float16_range"):  # Its sums by blocks rely on that floor.
            return True
        return hazard in self.hazards or (hazard == "float16_range" and self.precision == "float16")

    def supports(self, operator: str, dtype: str | None = None) -> bool:
        if self.operators is not None and operator not in self.operators:
            return False
        return dtype is None or (dtype in self.types and dtype not in self.refused_types.get(operator, ()))

    def __hash__(self) -> int:
        return hash(self.name)
