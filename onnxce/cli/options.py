"""Flags that several commands share. A command takes a whole group as one argument."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Argument, Option

from onnxce.errors import InputError, brief

if TYPE_CHECKING:
    from onnxce.runtime.providers import Provider

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Output = Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")]

Model = Annotated[Path, Argument(help="An .onnx model.")]
ReportFile = Annotated[Path | None, Option(help="Also write a self-contained HTML page.", metavar="FILE.html")]
Logits = Annotated[str | None, Option(help="The tensor that holds the class scores.", metavar="NAME")]
Shift = Annotated[bool | None, Option(help="Score each position against the next one's label.", show_default=False)]
NoCheck = Annotated[bool, Option("--no-check", help="Write a graph that is known to be wrong on its target.")]
NoFuse = Annotated[bool, Option("--no-fuse", help="Keep the model's last layer apart from the loss.")]
ForProvider = Annotated[str | None, Option("--provider", help="Use this provider's own target.", metavar="NAME")]


def text(help: str, metavar: str = "NAME") -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


Dims = Annotated[list[str] | None, text("Fix a symbolic dimension; repeatable.", "NAME=SIZE")]
Length = Annotated[int | None, text("Pad and cut texts to this many tokens, as they are deployed.", "N")]
TargetName = Annotated[str | None, text("A target's name or a profile's path; see `onnxce targets`.")]


class Flags:
    title: ClassVar[str] = "Options"

    def given(self) -> dict[str, Any]:
        """The flags that the user typed."""
        return {key: value for key, value in vars(self).items() if value is not getattr(type(self), key)}


@dataclass
class RowLossFlags(Flags):
    title = "The loss"
    input_kind: Annotated[str | None, text("logits, probs or log_probs (default: the model's, or logits).")] = None
    axis: Annotated[int | None, text("The class axis (default -1).", "N")] = None
    soft_label: Annotated[bool | None, text("Labels are distributions, not class numbers.")] = None
    weight: Annotated[str | None, text("Class weights, as in 1,2,0.5; or 'input', or 'none'.", "LIST")] = None
    ignore_index: Annotated[int | None, text("The label that does not count (default -100).", "N")] = None
    label_smoothing: Annotated[float | None, text("From 0 (default) to 1.", "X")] = None
    convention: Annotated[str | None, text("How weights meet soft labels: paddle (default) or torch.")] = None
    binary: Annotated[bool | None, text("Every element is a yes or no of its own, as after a sigmoid.")] = None
    pos_weight: Annotated[str | None, text("With --binary, weights of label 1; given like --weight.", "LIST")] = None
    temperature: Annotated[float | None, text("What the logits are divided by first (default 1).", "X")] = None

    def given(self) -> dict[str, Any]:
        flags = super().given()
        for key, flag in ("weight", "--weight"), ("pos_weight", "--pos-weight"):
            word = flags.get(key, "input").strip().lower()
            if word == "none":
                flags[key] = None
            elif word != "input":
                try:
                    flags[key] = [float(item) for item in flags[key].strip("[]() ").split(",")]
                except ValueError:
                    raise InputError(f"{flag} takes numbers with commas, or 'input', not {brief(flags[key])}") from None
        return flags


@dataclass
class LossFlags(RowLossFlags):
    keepdims: Annotated[bool | None, text("Labels and the unreduced loss keep the class axis.")] = None
    reduction: Annotated[str | None, text("mean (default), sum or none.")] = None


@dataclass
class GraphFlags(Flags):
    title = "The graph"
    label_dtype: Annotated[str | None, text("int32 or int64 (default: int32 for 16-bit inputs).")] = None
    target: TargetName = None
    lowering: Annotated[str | None, text("auto (default), sce, nll or primitive.")] = None
    outputs: Annotated[str | None, text("Of loss (default), total_weight, softmax, log_prob, grad.", "LIST")] = None
    name: Annotated[str | None, text("A prefix for the names of nodes and inner values.")] = None
    grad_scale: Annotated[float | None, text("Multiplies grad, so that its small values survive float16.", "X")] = None


@dataclass
class InputFlags(Flags):
    title = "The graph"
    shape: Annotated[str | None, text("The input's shape, as in batch,1000.", "LIST")] = None
    dtype: Annotated[str | None, text("float16, bfloat16, float32 (default) or float64.")] = None
    opset: Annotated[int | None, text("11 or later (default: the target's).", "N")] = None


@dataclass
class ProviderFlags(Flags):
    title = "Device"
    provider: Annotated[str | None, text("Where to run (default cpu); see `onnxce providers`.")] = None
    provider_option: Annotated[list[str] | None, text("An option of the provider; repeatable.", "KEY=VALUE")] = None
    provider_library: Annotated[Path | None, text("A vendor's plugin library.", "PATH")] = None
    allow_fallback: Annotated[bool, Option("--allow-fallback", help="Let the CPU take other nodes.")] = False

    def choose(self, name: str | None = None) -> "Provider":
        from onnxce.runtime.providers import Provider

        if self.provider_library is not None and self.provider is None:
            raise InputError("--provider-library needs --provider, the name of the provider that it brings")
        options = key_values("--provider-option", self.provider_option)
        return Provider(name or self.provider or "cpu", options, self.provider_library, self.allow_fallback)

    def other(self, name: str) -> "Provider":
        """A second provider. The options and the library are the first one's alone."""
        from onnxce.runtime.providers import Provider

        return Provider(name, allow_fallback=self.allow_fallback)


def key_values(flag: str, items: list[str] | None) -> dict[str, str]:
    pairs = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{flag} takes KEY=VALUE, not {brief(item)}")
        pairs[key.strip()] = value.strip()
    return pairs


def sizes_of(dims: list[str] | None) -> dict[str, int]:
    sizes = key_values("--dim", dims)
    if not all(size.isdecimal() for size in sizes.values()):
        raise InputError(f"--dim takes NAME=SIZE with a whole number, not {dims}")
    return {name: int(size) for name, size in sizes.items()}


def gather_settings(config: Path | None, *groups: Flags) -> dict[str, Any]:
    """The settings of a configuration file, overridden by flags."""
    from onnxce.configuration import read_settings

    settings = {} if config is None else read_settings(config)
    for group in groups:
        settings |= group.given()
    return settings


def target_flag(provider: str | None, target: str | None) -> dict[str, Any]:
    """For commands that run nothing, where `--provider` is only another way to name the target."""
    from onnxce.runtime.providers import target_for

    if provider is not None and target is not None:
        raise InputError(f"--provider {provider} and --target {target} both name the target; give one of them")
    return {} if provider is None else {"target": target_for(provider)}


@dataclass
class ReadingFlags(Flags):
    title = "Reading the data"
    column: Annotated[list[str] | None, text("The column of text or ids; for a classifier, several as in a,b.")] = None
    tokenizer: Annotated[str | None, text("A tokenizer.json or a hub name (default: beside the model).")] = None
    pad_id: Annotated[int | None, text("The token that ids are padded with (default: the model's).", "N")] = None


@dataclass
class LabelledFlags(Flags):
    title = "Labelled data"
    label: Annotated[str | None, text("The labels' column, if not `label` or `labels`.")] = None
    classes: Annotated[str | None, text("The classes in the model's order: a,b,c or a file.", "LIST")] = None
    label_offset: Annotated[int | None, text("Add this to every label that is not ignored.", "N")] = None
    preprocessor: Annotated[str | None, text("A preprocessor_config.json or a hub name.", "FILE")] = None
    batch_axis: Annotated[int | None, text("The axis along which the examples lie, if unclear.", "N")] = None
    shift: Shift = None


@dataclass
class ScoredLabelFlags(LabelledFlags):
    upsample: Annotated[bool, Option("--upsample", help="Enlarge segmentation logits to the mask.")] = False

    def keywords(self, reading: ReadingFlags, loss: RowLossFlags) -> dict[str, Any]:
        from onnxce.loss import Loss

        return self.given() | reading.given() | {"loss": Loss(**loss.given())}


@dataclass
class TextFlags(Flags):
    title = "Windows of text"
    context: Annotated[int | None, text("Tokens in a window (default 512, or the model's length).", "N")] = None
    stride: Annotated[int | None, text("Tokens between windows (default: half the context).", "N")] = None
    documents: Annotated[bool, Option("--documents", help="Score each row alone, in place of joining them.")] = False
    prompt: Annotated[str | None, text("A column read before each row's text, or by an encoder.", "COLUMN")] = None
    masked: Annotated[bool, Option("--masked", help="Hide each token in turn, for a model such as BERT.")] = False
    bos: Annotated[bool | None, text("Begin each sequence with the BOS token (default: as the tokenizer does).")] = None
    bos_id: Annotated[int | None, text("Begin each sequence with this token.", "N")] = None
    bos_each_window: Annotated[bool | None, text("Begin every window with it (default: the same).")] = None

    def keywords(self, reading: ReadingFlags | None = None) -> dict[str, Any]:
        if self.bos is False and self.bos_id is not None:
            raise InputError(f"--no-bos and --bos-id {self.bos_id} contradict each other")
        keywords = self.given() | (reading.given() if reading else {})
        keywords["bos"] = keywords.pop("bos_id", self.bos)
        if columns := keywords.get("column"):
            if len(columns) > 1:
                raise InputError(f"a language model reads one column, not {columns}; see --prompt")
            keywords["column"] = columns[0]
        return keywords
