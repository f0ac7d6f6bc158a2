"""What a language model is scored on: which reader a file gets, and which of its columns are taken."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxce.errors import InputError, blaming, match_name
from onnxce.evaluation.data import texts
from onnxce.evaluation.data.batches import name_of
from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.delimited import DELIMITED_SUFFIXES, read_prose
from onnxce.evaluation.data.readers import READERS, is_table, read_arrays
from onnxce.evaluation.data.rows import suffix_of
from onnxce.evaluation.data.sequences import ROLES
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.data.token_ids import add_ids
from onnxce.evaluation.data.tokens import Tokens
from onnxce.npy_files import Openers, StoredArray, open_mapping, open_npy

Given = Path | Mapping[str, Any] | StoredArray

_TEXT, _IDS = "text", "input_ids"
_NOT_TEXT = (".onnx", ".json", ".gz", ".zip", ".pdf", ".xlsx", ".arrow")


def has_columns(source: Given) -> bool:
    if isinstance(source, Path):
        return source.is_dir() or is_table(source) or source.suffix.lower() in READERS
    return isinstance(source, Mapping)


def is_delimited(source: Given) -> bool:
    return isinstance(source, Path) and suffix_of(source) in DELIMITED_SUFFIXES


@dataclass(frozen=True)
class Corpus:
    """With `documents` or a `prompt`, each row of text is a sequence. Windows will begin with `bos`, if it is given."""

    side: SideFiles
    column: str | None = None
    prompt: str | None = None
    documents: bool = False
    bos: int | None = None

    def tokens_of(self, source: Given, spool: IO[bytes]) -> Tokens:
        tokens = Tokens(spool, self.bos)
        if self.prompt is not None and not has_columns(source):
            raise InputError(f"prompt {self.prompt!r} names a column, but {name_of(source)} is not a table")
        if isinstance(source, Path) and not has_columns(source) and source.suffix.lower() != ".npy":
            if (suffix := source.suffix.lower()) in _NOT_TEXT:
                raise InputError(f"{source}: expected plain text, .npy or {', '.join(READERS)}, not a {suffix} file")
            texts.add_text(tokens, texts.plain_text(source), self.side.tokenizer)
            if self.documents:
                tokens.findings.add("one_document", "note", "a text file is one document; a table has one in each row")
            return tokens
        with blaming(name_of(source)), ExitStack() as resources:
            if isinstance(source, Mapping):
                self._add_table(tokens, open_mapping(source))
            elif isinstance(source, StoredArray) or not has_columns(source):
                ids = open_npy(source) if isinstance(source, Path) else source
                add_ids(tokens, Column(_IDS, ids), None, self.side)
            elif is_delimited(source):
                self._add_table(tokens, read_prose(source, resources, self.column or _TEXT))
            else:
                self._add_table(tokens, read_arrays(source, resources))
        return tokens

    def _add_table(self, tokens: Tokens, openers: Openers) -> None:
        def column(name: str, flag: str) -> Column:
            found = match_name(openers, [name], f"the column {name!r} (see {flag})")
            return Column(found, openers[found]())

        names = {str(name).strip().lower(): name for name in openers}
        scored = column(self.column or (_IDS if _IDS in names and _TEXT not in names else _TEXT), "--column")
        if not scored.has_cells or len(scored.stored.shape) > 1 or scored.name.strip().lower() == _IDS:
            if self.prompt is not None:
                raise InputError(f"a prompt needs one text in each row, but {scored.name!r} holds numbers or lists")
            mask = next((column(name, "--column") for name in names if ROLES.get(name) == "mask"), None)
            add_ids(tokens, scored, mask, self.side)
            if "labels" in names:
                tokens.findings.add("labels", "note", "the labels are not read; `eval --shift` scores just those")
        elif self.prompt is not None:
            if (prompts := column(self.prompt, "--prompt")).name == scored.name:
                raise InputError(f"the column {scored.name!r} cannot be both the prompt and the text; see --column")
            opening = self.side.opening_id if self.bos is None else None
            texts.add_prompted(tokens, prompts, scored, self.side.tokenizer, opening)
        else:
            (texts.add_documents if self.documents else texts.add_joined)(tokens, scored, self.side.tokenizer)
