"""Some rows of a table's columns, made into a batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxce.dtypes import Array, convert
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.data.classes import Classes
from onnxce.evaluation.data.columns import Column, Values, number, side_by_side, text
from onnxce.evaluation.data.images import ImageFiles
from onnxce.evaluation.data.inputs import Plan
from onnxce.evaluation.data.labels import refuse_other_count
from onnxce.evaluation.data.padding import is_additive, mask_without_pad, trimmed_mask
from onnxce.evaluation.data.sequences import lengths_of, padded, positions_of
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.graph.builder import fixed
from onnxce.graph.classical import Spellings

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class TableBatch(Batch):
    """`lengths` are those of the inputs before they were padded. `classes` are given if the labels rest on them.

    `padding_is_meant` says that the user or the model's files stand for the padding, where it cannot be left out.
    """

    lengths: dict[str, Array] = field(default_factory=dict)
    label_lengths: Array | None = None
    padding_is_meant: bool = False
    classes: Classes | None = None

    def check_inputs(self, classes: int) -> None:
        if self.classes is not None:
            refuse_other_count(self.classes, classes)

    def losses_to_save(self, losses: Array, counts: Array) -> Array:
        if self.label_lengths is None or self.label_lengths.min() == losses.shape[1]:
            return losses
        return np.asarray(losses[np.arange(losses.shape[1]) < self.label_lengths[:, None]])

    def padding(self) -> Array:
        """How much was added to each example."""
        added = (self.arrays[name].shape[1] - each for name, each in self.lengths.items())
        return sum(added, np.zeros(len(self.rows), np.int64))

    def unpadded(self, examples: Array) -> Batch:
        """Some examples of one length, without the padding that the others called for."""
        some, first = self.only(examples), examples[0]
        cut = {name: some.arrays[name][:, : lengths[first]] for name, lengths in self.lengths.items()}
        label = some.label if self.label_lengths is None else some.label[:, : self.label_lengths[first]]
        tokens = cut.get(self.with_role("tokens") or "")
        mask = some.mask if some.mask is None or tokens is None else some.mask[:, : tokens.shape[1]]
        return replace(some, arrays=some.arrays | cut, label=label, mask=mask)


class Assembly:
    """Reads, tokenises and pads. An input in `lengths` is padded to that in every batch, as a static target needs.

    `labels_tokens` says that each token has a label, and `is_causal` that it is the next token.
    `keeps_ends` says that a pad token which closes a row is text.
    """

    def __init__(
        self,
        plan: Plan,
        side: SideFiles,
        lengths: Mapping[str, int],
        spellings: Spellings,
        labels_tokens: bool,
        is_causal: bool,
    ) -> None:
        self._plan, self._side, self._tokens = plan, side, plan.with_role("tokens")
        self.keeps_ends = False
        self._spellings, self._labels_tokens, self._is_causal = spellings, labels_tokens, is_causal
        shapes = [plan.specs[name].shape or () for name in plan.roles]
        model_length = next(filter(None, (fixed(shape[1]) for shape in shapes if len(shape) > 1)), None)
        self._lengths = dict(lengths) | (dict.fromkeys(plan.roles, model_length) if model_length else {})
        self.has_fixed_length, self.most_tokens = bool(self._lengths), None
        # Without a mask, a model of one length can only have been trained on its pad token.
        self._pads_as_trained = bool(model_length) and plan.with_role("mask") is None
        if plan.text:
            self._tokenizer = side.tokenizer  # First, since the files beside it may state the limit.
            self.most_tokens = model_length or side.most_tokens
        self.padded_inputs = [name for name in plan.specs if self._is_padded(name)]

    def _is_padded(self, name: str) -> bool:
        plan, shape = self._plan, self._plan.specs[name].shape
        if name not in plan.fed:
            return bool(plan.text) or self._is_padded(str(self._tokens))
        has_free_length = shape is None or (len(shape) > 1 and not fixed(shape[1]))
        return plan.fed[name][0].stored.may_vary and (has_free_length or name in plan.roles)

    def inputs(self, start: int, stop: int) -> TableBatch:
        """Without labels as yet."""
        plan = self._plan
        batch = TableBatch({}, np.empty(0), np.arange(start, stop), roles=plan.roles)
        values = {name: self._read(name, columns, batch) for name, columns in plan.fed.items()}
        if plan.text:
            tokenised, truncated = self._tokenised(batch)
            values, batch = tokenised | values, replace(batch, truncated=truncated)
        for name, rows in values.items():
            batch.arrays[name] = self._padded(name, rows, batch) if name in self.padded_inputs else np.asarray(rows)
        if self._tokens is not None and batch.padding().any():
            batch = self._with_padding_as_meant(batch)
        return batch if self._tokens is None else self._completed(self._tokens, batch)

    def _with_padding_as_meant(self, batch: TableBatch) -> TableBatch:
        side = self._side
        if not (side.pad_id_is_given or (self._pads_as_trained and side.pad_id is not None)):
            return batch
        if self.has_fixed_length:
            length = batch.arrays[str(self._tokens)].shape[1]
            taken = f"rows are padded on the right with {side.pad_id}, to {length} tokens"
            batch.findings.add("fixed_length", "note", taken)
        return replace(batch, padding_is_meant=True)

    def _read(self, name: str, columns: list[Column], batch: TableBatch) -> Values:
        spec, column, start, stop = self._plan.specs[name], columns[0], int(batch.rows[0]), int(batch.rows[-1]) + 1
        if isinstance(column.stored, ImageFiles):
            batch.shown["image"] = files = column.stored.rows(start, stop).tolist()
            return self._side.preprocessor.pixels([column.stored.folder / file for file in files], spec)
        if len(column.stored.shape) > 1:
            values = column.for_input(start, stop, spec)
            return values if name in self.padded_inputs else column.regular(values, start)
        matrix = side_by_side(columns, start, stop, spec)
        if spaced := self._spellings.get(name):
            matrix = np.frompyfunc(lambda cell: spaced.get(cell, cell), 1, 1)(matrix)
        if spec.is_text and len(self._plan.columns) == 1:
            batch.shown["text"] = [str(each)[:_SHOWN_CHARACTERS] for each in matrix[:, 0]]
        if spec.shape is None:
            return matrix if len(columns) > 1 else matrix[:, 0]
        sizes = [fixed(size) or 1 for size in spec.shape[1:]]
        return matrix.reshape(len(matrix), *sizes) if math.prod(sizes) == len(columns) else matrix

    def _tokenised(self, batch: TableBatch) -> tuple[dict[str, Values], int]:
        """The ids and types of each text, and how many were cut."""
        start, stop, columns = int(batch.rows[0]), int(batch.rows[-1]) + 1, self._plan.text
        parts = (column.regular(column.read(start, stop, text, object), start) for column in columns)
        texts = list(zip(*parts, strict=True))
        batch.shown["text"] = [" | ".join(part[:_SHOWN_CHARACTERS] for part in each) for each in texts]
        encoded = []
        for row, each in enumerate(texts, start):
            try:
                encoded.append(self._tokenizer.example(each, self.most_tokens))
            except InputError as error:
                raise columns[0].error(row, each[0], error) from None
        by_role = {"tokens": [each.ids for each in encoded], "zeros": [each.types for each in encoded]}
        values: dict[str, Values] = {name: by_role[role] for name, role in self._plan.roles.items() if role in by_role}
        return values, sum(each.is_cut for each in encoded)

    def _padded(self, name: str, rows: Values, batch: TableBatch) -> Array:
        batch.lengths[name] = lengths = lengths_of(rows)
        length = self._lengths.get(name) or int(lengths.max())
        if lengths.max() > length:
            column, example = self._plan.fed[name][0], int(np.argmax(lengths > length))
            where = column.stored.where(int(batch.rows[example]))
            raise InputError(
                f"column {column.name!r} has {lengths[example]} values at {where}; the model takes {length}"
            )
        if lengths.min() == length:
            return np.asarray(rows)
        filler = (self._side.pad_id or 0) if self._plan.roles.get(name) == "tokens" else 0
        return padded(rows, length, filler)

    def _completed(self, tokens: str, batch: TableBatch) -> TableBatch:
        """With the inputs that the data lacks, and with its mask."""
        plan, arrays, ids, lengths = self._plan, batch.arrays, batch.arrays[tokens], batch.lengths.get(tokens)
        for name in (name for name in plan.roles if name in plan.fed and name in batch.lengths):
            require_lengths(plan.fed[name][0], batch.lengths[name], lengths, batch.rows)
        missing = [name for name in plan.made if name not in arrays]
        if missing and ids.ndim != 2:
            raise InputError(f"{missing[0]!r} cannot be made for {tokens!r} of shape {ids.shape}")
        mask = self._mask(tokens, batch, any(plan.roles[name] != "zeros" for name in missing))
        for name in missing:
            role = plan.roles[name]
            if mask is None or role in ("zeros", "tokens"):
                arrays[name] = ids if role == "tokens" else np.zeros_like(ids)
            else:
                arrays[name] = mask.astype(np.int64) if role == "mask" else positions_of(mask, self._side)
            if lengths is not None:
                batch.lengths[name] = lengths
        return replace(batch, mask=mask if mask is not None and mask.shape == ids.shape else None)

    def _mask(self, tokens: str, batch: TableBatch, is_needed: bool) -> Array | None:
        """Where the tokens are not padding."""
        plan, ids, lengths, start = self._plan, batch.arrays[tokens], batch.lengths.get(tokens), int(batch.rows[0])
        if plan.text and lengths is not None:
            return np.asarray(np.arange(ids.shape[1]) < lengths[:, None])
        given = batch.arrays.get(plan.with_role("mask") or "")
        if plan.spare_mask is not None and ids.ndim == 2:
            rows = plan.spare_mask.read(start, start + len(ids), number, np.float64)
            require_lengths(
                plan.spare_mask, lengths_of(rows), lengths_of(ids) if lengths is None else lengths, batch.rows
            )
            keeps_zeros = is_additive(list(rows))
            given = padded([(row == 0) == keeps_zeros for row in rows], ids.shape[1], 0)
        mask = None if given is None else (given == 0) == is_additive([given])
        if ids.ndim != 2 or not (is_needed or self._labels_tokens) or (mask is not None and mask.shape != ids.shape):
            return mask
        if mask is None:
            mask = np.arange(ids.shape[1]) < (lengths_of(ids) if lengths is None else lengths)[:, None]
        ids, side = convert(tokens, ids, "int64", start), self._side
        if given is not None and not (self._is_causal or side.pad_id_is_given):
            return mask
        if self._labels_tokens:
            return trimmed_mask(ids, mask, side, batch.findings, given is not None, self.keeps_ends)
        return mask_without_pad(ids, mask, side)


def require_lengths(column: Column, found: Array, wanted: Array | None, rows: Array) -> None:
    """Padding would hide that they differ."""
    if wanted is not None and (found != wanted).any():
        example = int(np.argmax(found != wanted))
        raise InputError(
            f"column {column.name!r} has {found[example]} values at {column.stored.where(int(rows[example]))}, "
            f"where the input has {wanted[example]}; it needs one for each token"
        )
