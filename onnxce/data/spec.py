"""What the user and the models ask of the data, and the frozen specs that `infer` makes of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxce.data.classes import Classes, ClassesLike
from onnxce.data.collate import has_position_rows, roles_of, with_role
from onnxce.data.model_folder import ModelFolder
from onnxce.errors import InputError, whole_number
from onnxce.files import PathLike
from onnxce.graph.builder import fixed
from onnxce.graph.classical import Spellings
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss, Shape, flag

Specs = Mapping[str, TensorSpec]

MAX_LENGTH = 2**21

_MAX_OFFSET = 2**31


def fixed_size(inputs: Specs, axis: int) -> int | None:
    """The size that a model insists on along an axis of these inputs."""
    shapes = (
        spec.shape[::2] if has_position_rows(name, spec) else spec.shape for name, spec in inputs.items() if spec.shape
    )
    sizes = (shape[axis] for shape in shapes if len(shape) > axis)
    return next(filter(None, map(fixed, sizes)), None)


@dataclass(frozen=True)
class Signature:
    """What one model says of its data. Shapes have the batch first."""

    inputs: Specs
    inputs_and_labels: tuple[str, ...]  # With the label inputs of a loss of its own.
    logits: Shape | None
    batch_axes: Mapping[str, int]  # Of the inputs whose batch is not first in the model's file.
    logits_batch_axis: int
    classes: Classes | None  # Those that its own file names.
    spellings: Spellings  # The categories that it knows with spaces around them.
    folder: ModelFolder
    most_tokens: int | None = None  # That its cache holds, if that has a set number of slots.
    has_spans: bool = False  # Whether it scores the start and the end of an answer.

    @property
    def stated_classes(self) -> Classes | None:
        return self.classes or Classes.beside(self.folder)

    def at_length(self, length: int) -> "Signature":
        """As if the model took rows of just this many tokens."""
        given, roles = f"length {whole_number('length', length, 2, MAX_LENGTH)} was given", roles_of(self.inputs)
        most = self.most_tokens or self.folder.size("context_length", "max_position_embeddings", "n_positions")
        if most is not None and length > most:
            raise InputError(f"{given}, but the model has {most} positions")
        if "tokens" not in roles.values():
            raise InputError(f"{given}, but the model takes no tokens; its inputs are {list(self.inputs)}")
        inputs = dict(self.inputs)
        for name, spec in ((name, inputs[name]) for name in roles):
            *outer, own = spec.shape or (None, None)
            if len(outer) != 1 + has_position_rows(name, spec) or fixed(own) not in (None, length):
                raise InputError(f"{given}, but the model's input {name!r} has shape {spec.shape}")
            inputs[name] = spec._replace(shape=(*outer, length))
        return replace(self, inputs=inputs)


@dataclass(frozen=True)
class TableOptions:
    """The keywords of `evaluate` that say how its data is read."""

    label: str | None = None
    shift: bool | None = None
    column: str | Sequence[str] | None = None
    tokenizer: PathLike | None = None
    preprocessor: PathLike | None = None
    classes: ClassesLike | None = None
    label_offset: int | None = None
    upsample: bool = False
    batch_axis: int | None = None
    pad_id: int | None = None

    def __post_init__(self) -> None:
        flag("upsample", self.upsample)
        if self.label_offset is not None:
            whole_number("label_offset", self.label_offset, -_MAX_OFFSET, _MAX_OFFSET)
        if self.batch_axis is not None:
            whole_number("batch_axis", self.batch_axis, 0)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column or ())


@dataclass(frozen=True)
class TextOptions:
    """The keywords of `perplexity` that say how its data is read."""

    tokenizer: PathLike | None = None
    context: int | None = None
    stride: int | None = None
    bos: bool | int | None = None
    column: str | None = None
    documents: bool = False
    prompt: str | None = None
    bos_each_window: bool | None = None
    pad_id: int | None = None
    masked: bool = False

    def __post_init__(self) -> None:
        flag("documents", self.documents)
        flag("masked", self.masked)


@dataclass(frozen=True)
class InputSpec:
    """Which columns feed which of the `tensors` that the models take. The others follow from the tokens."""

    tensors: Specs = field(default_factory=dict)
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    text: tuple[str, ...] = ()  # The column, or the pair, that is tokenised.
    are_words: bool = False  # Whether that column has a list of words in each row.
    image: str | None = None  # The column that holds images, or their paths.
    roles: Mapping[str, str] = field(default_factory=dict)
    mask_column: str | None = None  # Where no model takes a mask, the data's still says what is padding.
    by_order: tuple[str, ...] = ()  # The columns that feed a matrix by their order alone.
    spellings: Spellings = field(default_factory=dict)

    @property
    def made(self) -> list[str]:
        return [name for name in self.tensors if name not in self.columns]

    @property
    def all_columns(self) -> list[str]:
        return [*(column for columns in self.columns.values() for column in columns), *self.text]

    def column_with(self, role: str) -> str | None:
        name = with_role(self.roles, role)
        return self.columns[name][0] if name is not None and name in self.columns else None


@dataclass(frozen=True)
class LabelSpec:
    columns: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    is_soft: bool = False
    are_cells: bool = False  # Whether they may be names, as in a text file.
    ignore_index: int = Loss.ignore_index
    offset: int = 0  # Added to each label that counts, before any class is found by its value.
    offset_is_given: bool = False  # Even as 0, it says that the numbers are not to be matched by name.
    also_ignored: tuple[int, ...] = ()
    classes: Classes | None = None
    places: tuple[int, ...] = ()  # The model's class for each of the data's own, or -1, if they go by name.
    are_names: bool = False  # Whether a CSV file's numbers are names too, since other labels are.
    needs_classes: bool = False  # Whether the labels rest on `classes`, so that the model must have as many.
    # Of a model that answers `count` yes-or-no questions about each example:
    count: int | None = None
    names: Classes | None = None
    are_sets: bool = False  # Whether a row lists what applies, and has no answer for each.
    # Of rows of tokens:
    are_per_token: bool = False
    are_aligned: bool = False  # Whether they were saved in the shape of the ids.
    shift: bool = False
    are_next_tokens: bool = False
    repeat_input: bool = False
    are_spans: bool = False  # Whether they are an answer's first token and its last, or SQuAD's answers in one column.

    @property
    def by_value(self) -> bool:
        return self.classes is not None and self.classes.are_values and not self.is_soft

    @property
    def are_renumbered(self) -> bool:
        return self.by_value or bool(self.offset)

    @property
    def are_gathered(self) -> bool:
        return self.are_sets or len(self.columns) > 1

    @property
    def predict_next(self) -> bool:
        return self.are_per_token and (self.shift or self.are_next_tokens)


@dataclass(frozen=True)
class PaddingSpec:
    inputs: tuple[str, ...] = ()  # Those that are padded, by default to the longest row of each batch.
    lengths: Mapping[str, int] = field(default_factory=dict)  # Of those that are always padded to one length.
    max_tokens: int | None = None  # Where texts are cut.
    is_left: bool = False  # Whether texts of a fixed length are padded at their start.
    is_meant: bool = False  # Whether the user or the model's files stand for the pad token.
    mask_is_additive: bool = False  # Whether the data's mask keeps a token with 0.
    keeps_ends: bool = False  # Whether a pad token that closes a row is text.


@dataclass(frozen=True)
class TableSpec:
    """How one table is read."""

    length: int
    inputs: InputSpec
    labels: LabelSpec
    padding: PaddingSpec
    axes: Mapping[str, int]  # Of the columns that do not have their examples on the first axis.
    example_bytes: int

    @property
    def is_images(self) -> bool:
        return self.inputs.image is not None


@dataclass(frozen=True)
class TextSpec:
    """Which column of one table a language model is scored on."""

    column: str
    prompt: str | None = None
    are_documents: bool = False  # Whether each row of text is a sequence of its own.
    are_ids: bool = False
    are_chats: bool = False
    tools: str | None = None  # The column of the tools that a chat may call.
    mask: str | None = None
    padding: PaddingSpec = field(default_factory=PaddingSpec)


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder-decoder model takes of each prompt. Features have one input, and no `roles`."""

    inputs: Specs
    roles: Mapping[str, str]
    most_tokens: int | None = None
    padded_length: int | None = None
    pad_id: int = 0


@dataclass(frozen=True)
class WindowSpec:
    """Windows start every `stride` tokens, up to the first that reaches the end of its sequence."""

    roles: Mapping[str, str]
    context: int
    stride: int
    padded_length: int | None
    first_position: int
    bos: int | None = None
    bos_each_window: bool = False
    has_prompts: bool = False
    usual_length: int | None = None  # The windows' mean, where sequences differ in length.
    are_documents: bool = False
    encoder: EncoderSpec | None = None

    @property
    def span(self) -> int:
        """After a prompt, the last token is scored without being read, as in lm-evaluation-harness."""
        return self.context + self.has_prompts


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """What a run needs to know of all its data."""

    settings: Mapping[str, Any]  # All that decides the figures. A checkpoint stores it.
    labels: LabelSpec
    batch_size: int  # The one that suits the data, whatever the model.
    unit: str = "example"  # What the data has independent samples of.
    upsample: bool = False
    tables: Sequence[TableSpec] = ()
    windows: WindowSpec | None = None
    totals: Mapping[str, Any] = field(default_factory=dict)  # Of a text: its tokens, bytes and so on.
