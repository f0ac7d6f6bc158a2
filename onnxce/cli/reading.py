"""The flags that say how labelled data and text are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from onnxce.cli.options import Flags, RowLossFlags, Shift, text
from onnxce.errors import InputError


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
    preprocessor: Annotated[Path | None, text("A preprocessor_config.json (default: the model's).", "FILE")] = None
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
    prompt: Annotated[str | None, text("Read this column before each row's text, unscored.", "COLUMN")] = None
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
