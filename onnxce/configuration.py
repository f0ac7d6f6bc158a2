"""Everything that decides a loss graph, as given in Python, in a TOML file or in a graph's metadata."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from onnxce.dtypes import HALF_TYPES, LABEL_TYPES, input_type_name, largest, smallest, type_name, working_type
from onnxce.errors import InputError, blaming, brief, choose, positive_number, whole_number
from onnxce.files import PathLike, known_keys, read_toml
from onnxce.loss import Dimension, Loss, Shape, require_loss
from onnxce.targets import LOWERINGS, Target, TargetLike, is_built_in, load_target
from onnxce.targets.target import FIRST_OPSET

METADATA_KEY = "onnxce"
FORMAT_VERSION = 1

MAX_RANK = 16
MAX_CLASSES = 2**24
MAX_ELEMENTS = 2**38
_FLOAT16_GRAD_SCALE = 2**24  # It is applied in parts, so it may be beyond float16 itself.

LOSS_KEYS = tuple(field.name for field in fields(Loss))
EXPORT_KEYS = ("shape", "dtype", "label_dtype", "target", "lowering", "opset", "outputs", "name", "grad_scale")


@dataclass(frozen=True)
class Configuration:
    """A loss with the checked arguments of `export`. Make one with `Configuration.of`."""

    loss: Loss
    shape: Shape
    dtype: str
    label_dtype: str
    target: Target
    lowering: str
    opset: int
    outputs: tuple[str, ...]
    name: str | None
    grad_scale: float = 1.0

    @classmethod
    def of(
        cls,
        loss: Loss,
        shape: Sequence[Dimension] | str = ("batch", 1000),
        dtype: Any = "float32",
        label_dtype: Any = None,
        target: TargetLike = "onnx",
        lowering: str = "auto",
        opset: int | None = None,
        outputs: Sequence[str] | str = ("loss",),
        name: str | None = None,
        grad_scale: float = 1.0,
    ) -> Self:
        """Check `export`'s arguments, and fill in those left to their defaults."""
        require_loss(loss)
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise InputError(f"name must be text, not {brief(name)}")
        device, input_type = load_target(target), input_type_name(dtype)
        wanted, grad_scale = checked_outputs(loss, outputs), positive_number("grad_scale", grad_scale)
        if grad_scale != 1 and "grad" not in wanted:
            raise InputError(f"grad_scale {grad_scale:g} multiplies the output grad alone; add grad to the outputs")
        _check_factors(loss, grad_scale, "float16" if device.precision == "float16" else working_type(input_type))
        return cls(
            loss=loss,
            shape=_shape(loss, shape),
            dtype=input_type,
            label_dtype=_label_type(loss, input_type, label_dtype, device),
            target=device,
            lowering=choose("lowering", lowering, ("auto", *LOWERINGS)),
            opset=device.opset if opset is None else whole_number("opset", opset, FIRST_OPSET),
            outputs=wanted,
            name=name,
            grad_scale=grad_scale,
        )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Build from one flat mapping of the arguments of `Loss` and `export`."""
        loss, rest = split_settings(settings)
        if "shape" not in rest:
            raise InputError("no shape was given; set `shape` in the configuration, or use --shape batch,1000")
        return cls.of(loss, **rest)

    @property
    def axis(self) -> int:
        return self.loss.axis % len(self.shape)

    @property
    def classes(self) -> int | None:
        """The number of classes, unless it is symbolic."""
        size = self.shape[self.axis]
        return size if isinstance(size, int) else None

    @property
    def working_dtype(self) -> str:
        """The type that the graph computes in, which is also that of reduced outputs."""
        return working_type(self.dtype)

    @property
    def has_class_outputs(self) -> bool:
        """Whether an output has a value for every class."""
        return not {"loss", "total_weight"}.issuperset(self.outputs)

    def inputs(self) -> dict[str, tuple[str, Shape]]:
        """The type and shape of each input of the graph, in order."""
        inputs = {"input": (self.dtype, self.shape), "label": (self.label_dtype, self.loss.label_shape(self.shape))}
        return inputs | dict.fromkeys(self.loss.weight_inputs, (self.dtype, (self.shape[self.axis],)))

    def output(self, name: str) -> tuple[str, Shape]:
        """The type and shape of an output."""
        if name == "loss" and self.loss.reduction == "none":
            return self.dtype, self.loss.position_shape(self.shape)
        if name in ("loss", "total_weight"):
            return self.working_dtype, ()
        return self.dtype, self.shape

    def to_metadata(self, attached_to: str | None = None) -> str:
        """The JSON that a graph carries. A user's target goes in whole, so that the file stands alone."""
        record = {key: getattr(self, key) for key in EXPORT_KEYS} | {
            "format_version": FORMAT_VERSION,
            "loss": self.loss.record(),
            "target": self.target.name if is_built_in(self.target) else self.target.model_dump(),
            "attached_to": attached_to,
        }
        if self.grad_scale == 1:
            del record["grad_scale"]
        return json.dumps(record, sort_keys=True)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> tuple[Self | None, str | None]:
        """A graph's configuration, if onnxce made it, and the tensor that the loss was attached to."""
        if METADATA_KEY not in metadata:
            return None, None
        try:
            record = json.loads(metadata[METADATA_KEY])
            if (version := record["format_version"]) != FORMAT_VERSION:
                raise InputError(f"it has format version {version}, and this onnxce reads {FORMAT_VERSION}")
            if isinstance(record["target"], dict):
                record["target"] = Target.from_table(record["target"])
            if record["loss"].get("soft_label"):  # Stored graphs may have one, which never had an effect.
                record["loss"].pop("ignore_index", None)
            arguments = {key: ({"grad_scale": 1} | record)[key] for key in EXPORT_KEYS}
            return cls.of(Loss(**record["loss"]), **arguments), record["attached_to"]
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the graph's onnxce metadata cannot be read: {error}") from None


def read_settings(path: PathLike) -> dict[str, Any]:
    """Read a configuration file into one flat mapping, which flags can then override."""
    table = read_toml(path)
    with blaming(path):
        for key in table:
            if key.lower() in LOSS_KEYS:
                raise InputError(f"the key {key!r} belongs under [loss]")
        settings = known_keys("key", table, (*EXPORT_KEYS, "loss"))
        loss = settings.pop("loss", {})
        for key in loss if isinstance(loss, dict) else ():
            if key.lower() in EXPORT_KEYS:
                raise InputError(f"the key {key!r} belongs at the top of the file, before [loss]")
        settings |= known_keys("[loss] key", loss, LOSS_KEYS)
        if "target" in settings:
            settings["target"] = load_target(settings["target"], Path(path).parent)
    return settings


def split_settings(settings: Mapping[str, Any]) -> tuple[Loss, dict[str, Any]]:
    """The loss that flat settings describe, and the settings left over."""
    loss = Loss(**{key: value for key, value in settings.items() if key in LOSS_KEYS})
    return loss, {key: value for key, value in settings.items() if key not in LOSS_KEYS}


def split_list(what: str, value: object) -> list[Any]:
    """The items of a sequence, or of text such as `"batch, 1000"`."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip().strip("()[]").split(",")]
    if isinstance(value, Mapping) or not hasattr(value, "__iter__"):
        raise InputError(f"{what} must be a list, not {brief(value)}")
    return list(value)


def _shape(loss: Loss, given: object) -> Shape:
    dimensions = [_dimension(item) for item in split_list("shape", given)]
    if len(dimensions) > MAX_RANK:
        raise InputError(f"the shape has rank {len(dimensions)}, above the limit of {MAX_RANK}")
    axis = loss.class_axis(dimensions)
    for length in loss.weight_lengths.values():
        dimensions[axis] = length  # Built-in weights settle a symbolic class count.
        loss.class_axis(dimensions)
    shape = tuple(f"dim_{index}" if size is None else size for index, size in enumerate(dimensions))
    elements = math.prod(size or 1 for size in shape if isinstance(size, int))
    if elements > MAX_ELEMENTS:
        raise InputError(f"the shape {shape} has {elements:,} elements, above the limit of {MAX_ELEMENTS:,}")
    if isinstance(shape[axis], int) and not loss.binary:
        whole_number("the number of classes", shape[axis], most=MAX_CLASSES)
    return shape


def _dimension(item: object) -> Dimension:
    if isinstance(item, str):
        text = item.strip()
        if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
            item = int(text)
        elif re.search(r"[^\W\d]", text) and not re.fullmatch(r"[-+]?[\d.][\w.+]*", text):  # Such as "2*height".
            return text
        else:
            raise InputError(f"a dimension must be a size or a name such as 'batch', not {brief(item)}")
    if item is None:
        return None
    size = whole_number("a dimension", item)
    if size < 0:
        raise InputError(f"a dimension cannot be {size}; give a name such as 'batch' for a symbolic one")
    return size


def _label_type(loss: Loss, dtype: str, given: object, target: Target) -> str:
    if loss.soft_label:
        if given is not None and type_name("label_dtype", given, (dtype, *LABEL_TYPES)) != dtype:
            raise InputError(f"soft labels have the input's type, {dtype}, so label_dtype cannot be {given}")
        return dtype
    if given is not None:
        return type_name("label_dtype", given, LABEL_TYPES)
    preferred = LABEL_TYPES if dtype in HALF_TYPES else LABEL_TYPES[::-1]
    return next((name for name in preferred if name in target.types), preferred[0])


def _check_factors(loss: Loss, grad_scale: float, held: str) -> None:
    """Refuse a number that the graph could not hold as a constant."""
    for name, values in loss.weight_lists.items():
        if (heaviest := max(map(abs, values))) > largest(held):
            raise InputError(f"the {name} {heaviest} is too large for {held}")
    if not smallest(held) <= 1 / loss.temperature <= largest(held):
        raise InputError(f"the temperature {loss.temperature:g} is too far from 1 for {held}")
    if not smallest(held) <= grad_scale / loss.temperature <= max(largest(held), _FLOAT16_GRAD_SCALE):
        raise InputError(f"the grad_scale {grad_scale:g} is too far from 1 for {held}")


def checked_outputs(loss: Loss, given: object) -> tuple[str, ...]:
    what = "output of a binary loss" if loss.binary else "output"
    outputs = tuple(choose(what, name, loss.outputs) for name in split_list("outputs", given))
    if not outputs or len(set(outputs)) != len(outputs):
        raise InputError(f"outputs must name one or more outputs, each once, not {brief(given)}")
    return outputs
