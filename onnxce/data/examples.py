"""Reading some rows of a table as a batch. All choices are the spec's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.collate import lengths_of, mask_of, pad, shifted, token_inputs, with_role
from onnxce.data.labels import Labels
from onnxce.data.padding import kept_by_mask, mask_without_pad, trimmed_mask
from onnxce.data.readers.images import name_in, upright
from onnxce.data.spans import on_first_tokens, with_answers, with_positions
from onnxce.data.spec import TableSpec
from onnxce.data.table import Column, Table, Values, as_matrix, number, text
from onnxce.dtypes import Array, convert
from onnxce.errors import InputError, blaming, brief
from onnxce.findings import Finding, Findings
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec

_SHOWN_CHARACTERS = 300


class Examples:
    def __init__(self, table: Table, spec: TableSpec, assets: Assets) -> None:
        self.spec, self._table, self._assets = spec, table, assets
        for name in spec.inputs.all_columns:  # A text file's rows are read for all of its open columns at once.
            self.column(name)
        self.labels = Labels(spec.labels, list(map(self.column, spec.labels.columns)))

    def column(self, name: str) -> Column:
        return self._table.column(name, self.spec.axes.get(name, 0))

    def batch(self, start: int, stop: int) -> Batch:
        batch = self.inputs(start, stop)
        if not self.spec.labels.columns:
            return batch
        if self.spec.labels.are_spans:
            return self._with_spans(batch, start, stop)
        batch = self.labelled(batch)
        if self.spec.labels.are_per_token and batch.mask is not None and batch.mask.shape == batch.labels.shape:
            return self._without_padding(batch, batch.mask)
        if self.spec.labels.shift:
            return replace(batch, labels=shifted(batch.labels), valid=shifted(batch.valid))
        return batch

    def inputs(self, start: int, stop: int) -> Batch:
        """The rows read, tokenised and padded, with no labels as yet."""
        spec, size = self.spec, stop - start
        values = {name: self._read(name, start, stop) for name in spec.inputs.columns}
        shown, truncated = self._shown(start, stop), 0
        if spec.inputs.text:
            tokenised, truncated = self._tokenised(start, stop)
            values = tokenised | values
        lengths = {name: lengths_of(values[name]) for name in values if name in spec.padding.inputs}
        padded = {name: self._padded(name, values[name], lengths[name], start) for name in lengths}
        inputs = {name: np.asarray(rows) for name, rows in (values | padded).items()}
        batch = Batch(inputs, np.zeros(size), np.ones(size, bool), np.arange(start, stop), lengths=lengths)
        batch = replace(batch, roles=spec.inputs.roles, shown=shown, truncated=truncated)
        batch = replace(batch, first_missing=self._first_missing(inputs, start))
        return batch if batch.with_role("tokens") is None else self._with_token_inputs(batch)

    def _read(self, name: str, start: int, stop: int) -> Values:
        tensor = self.spec.inputs.tensors[name]
        columns = list(map(self.column, self.spec.inputs.columns[name]))
        first = columns[0]
        if first.name == self.spec.inputs.image:
            return self._pixels(first, tensor, start, stop)
        if len(first.stored.shape) > 1:
            values = first.for_input(start, stop, tensor)
            return values if name in self.spec.padding.inputs else first.regular(values, start)
        matrix = as_matrix(columns, start, stop, tensor)
        if spellings := self.spec.inputs.spellings.get(name):
            matrix = np.frompyfunc(lambda cell: spellings.get(cell, cell), 1, 1)(matrix)
        if tensor.shape is None:
            return matrix if len(columns) > 1 else matrix[:, 0]
        sizes = [fixed(size) or 1 for size in tensor.shape[1:]]
        return matrix.reshape(len(matrix), *sizes) if math.prod(sizes) == len(columns) else matrix

    def _pixels(self, column: Column, tensor: TensorSpec, start: int, stop: int) -> Array:
        """With the channels where the model has them."""
        shape, preprocessor, prepared = tensor.shape or (), self._assets.preprocessor, list[Array]()
        channels = 3 if len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3) else 1
        mode = "L" if shape[channels : channels + 1] == (1,) else "RGB"
        for row, cell in enumerate(column.stored.rows(start, stop), start):
            with blaming(column.stored.where(row)):
                prepared.append(preprocessor.pixels(upright(cell, self._table.folder, mode)))
                if prepared[-1].shape != prepared[0].shape:
                    shapes = f"it the shape {prepared[-1].shape}, and {column.stored.where(start)} {prepared[0].shape}"
                    raise InputError(f"{preprocessor.path} gives {shapes}; use --batch-size 1, or settings that crop")
        return np.moveaxis(np.stack(prepared), 1, channels)

    def _first_missing(self, inputs: dict[str, Array], start: int) -> tuple[int, str] | None:
        for name, names in self.spec.inputs.columns.items():
            values, first = inputs[name], self.column(names[0])
            is_of_cells = (first.has_cells or len(first.stored.shape) == 1) and first.name != self.spec.inputs.image
            if is_of_cells and values.dtype.kind == "f" and (is_missing := np.isnan(values)).any():
                example, place = divmod(int(is_missing.argmax()), values[0].size)
                column, row = self.column(names[place % len(names)]), start + example
                cell = column.stored.rows(start, start + len(values)).tolist()[example] if first.has_cells else math.nan
                return row, f"column {column.name!r} has {brief(cell)} at {column.stored.where(row)}"
        return None

    def _shown(self, start: int, stop: int) -> dict[str, Array]:
        """What a report shows of each example."""
        inputs, columns = self.spec.inputs, self.spec.inputs.all_columns
        if inputs.image is not None:
            cells = enumerate(self.column(inputs.image).stored.rows(start, stop), start)
            return {"image": np.array([name_in(cell) or f"row {row}" for row, cell in cells], object)}
        is_one_text = len(columns) == 1 and len(self.column(columns[0]).stored.shape) == 1
        if not (inputs.text or (is_one_text and any(tensor.is_text for tensor in inputs.tensors.values()))):
            return {}
        texts = self._texts(inputs.text or tuple(columns), start, stop)
        return {"text": np.array([" | ".join(part[:_SHOWN_CHARACTERS] for part in each) for each in texts], object)}

    def _texts(self, names: tuple[str, ...], start: int, stop: int) -> list[tuple[str, ...]]:
        if self.spec.inputs.are_words:
            return [(self._assets.tokenizer.spaced(words),) for words in self._words(start, stop)]
        parts = (column.regular(column.read(start, stop, text, object), start) for column in map(self.column, names))
        return list(zip(*parts, strict=True))

    def _tokenised(self, start: int, stop: int) -> tuple[dict[str, Values], int]:
        """The ids and types of each text, and how many texts were cut."""
        inputs, encoded = self.spec.inputs, []
        for row, texts in enumerate(self._texts(inputs.text, start, stop), start):
            try:
                encoded.append(self._assets.tokenizer.example(texts, self.spec.padding.max_tokens))
            except InputError as error:
                raise self.column(inputs.text[0]).error(row, texts[0], error) from None
        by_role = {"tokens": [each.ids for each in encoded], "zeros": [each.types for each in encoded]}
        values: dict[str, Values] = {name: by_role[role] for name, role in inputs.roles.items() if role in by_role}
        return values, sum(each.is_cut for each in encoded)

    def _padded(self, name: str, rows: Values, lengths: Array, start: int) -> Array:
        length = self.spec.padding.lengths.get(name) or int(lengths.max())
        if lengths.max() > length:
            column = self.column(self.spec.inputs.columns[name][0])
            raise _other_length(column, lengths, lengths > length, start, f"; the model takes {length}")
        if lengths.min() == length:
            return np.asarray(rows)
        is_tokens = self.spec.inputs.roles.get(name) == "tokens"
        return pad(rows, length, (self._assets.pad_id or 0) if is_tokens else 0, self.spec.padding.is_left)

    def _with_token_inputs(self, batch: Batch) -> Batch:
        """With the batch's mask, and the inputs that follow from the tokens."""
        inputs, padding, findings = self.spec.inputs, self.spec.padding, Findings()
        name, ids = str(batch.with_role("tokens")), batch.tokens
        is_meant = padding.is_meant and bool(batch.added_padding().any())
        if is_meant and padding.lengths:
            side = "left" if padding.is_left else "right"
            taken = f"rows are padded on the {side} with {self._assets.pad_id or 0}, to {ids.shape[1]} tokens"
            findings.add("fixed_length", "note", taken)
        for other in inputs.roles:
            if name in batch.lengths and other in batch.lengths and other in inputs.columns:
                column = self.column(inputs.columns[other][0])
                _require_lengths(column, batch.lengths[other], batch.lengths[name], batch)
        missing = {other: inputs.roles[other] for other in inputs.made if other not in batch.inputs}
        if missing and ids.ndim != 2:
            raise InputError(f"{next(iter(missing))!r} cannot be made for {name!r} of shape {ids.shape}")
        needs_mask = self.spec.labels.are_spans or any(role != "zeros" for role in missing.values())
        mask = self._mask(batch, findings, needs_mask)
        if mask is not None and mask.shape != ids.shape:
            mask = None
        if missing:
            kept = np.ones(ids.shape, bool) if mask is None else mask
            first_position = self._assets.first_position if "positions" in missing.values() else 0
            made = token_inputs(missing, ids, kept, first_position)
            lengths = dict.fromkeys(missing, batch.lengths[name]) if name in batch.lengths else {}
            batch = replace(batch, inputs={**batch.inputs, **made}, lengths={**batch.lengths, **lengths})
        return replace(batch, mask=mask, findings=findings, padding_is_meant=is_meant)

    def _mask(self, batch: Batch, findings: Findings, is_needed: bool) -> Array | None:
        """Where the tokens are not padding."""
        spec, assets = self.spec, self._assets
        name, ids = str(batch.with_role("tokens")), batch.tokens
        if ids.ndim != 2:
            return None
        lengths = batch.lengths.get(name, lengths_of(ids))
        if spec.inputs.text:
            return mask_of(lengths, ids.shape[1])[:, :: -1 if spec.padding.is_left else 1]
        given = self._given_mask(batch, lengths)
        if not (is_needed or spec.labels.are_aligned) or (given is not None and given.shape != ids.shape):
            return given
        if given is not None and not (spec.labels.shift or assets.pad_id_is_given):
            return given
        mask = mask_of(lengths, ids.shape[1]) if given is None else given
        ids = convert(name, ids, "int64", int(batch.rows[0]))
        if spec.labels.are_aligned:
            return trimmed_mask(ids, mask, assets, findings, given is not None, spec.padding.keeps_ends)
        return mask_without_pad(ids, mask, assets)

    def _given_mask(self, batch: Batch, lengths: Array) -> Array | None:
        inputs, is_additive = self.spec.inputs, self.spec.padding.mask_is_additive
        if inputs.mask_column is not None:
            column, start = self.column(inputs.mask_column), int(batch.rows[0])
            rows = column.read(start, start + len(batch), number, np.float64)
            _require_lengths(column, lengths_of(rows), lengths, batch)
            return pad([kept_by_mask(row, is_additive) for row in rows], batch.tokens.shape[1], 0)
        name = with_role(inputs.roles, "mask")
        return kept_by_mask(batch.inputs[name], is_additive) if name is not None and name in batch.inputs else None

    def labelled(self, batch: Batch) -> Batch:
        """With its labels as they were saved, padded like the input that they go with."""
        spec, column, start = self.spec.labels, self.labels.columns[0], int(batch.rows[0])
        values = self.labels.as_written(start, start + len(batch))
        lengths = None
        if self.spec.inputs.are_words and spec.are_per_token:
            firsts = list(self._first_tokens(start, start + len(batch)))
            _require_lengths(column, lengths_of(values), lengths_of(firsts), batch, "word")
            batch, values = on_first_tokens(batch, firsts, values, spec.ignore_index)
            lengths = batch.lengths[str(batch.with_role("tokens"))]
        elif batch.lengths and column.stored.may_vary and not (spec.is_soft or spec.are_gathered):
            own = lengths_of(values)
            if name := next((name for name, theirs in batch.lengths.items() if (theirs == own).all()), None):
                values, lengths = pad(values, batch.inputs[name].shape[1], spec.ignore_index), own
            elif (own != spec.shape[1]).any():
                _require_lengths(column, own, next(iter(batch.lengths.values())), batch)
        labels = np.asarray(values) if lengths is not None or spec.are_gathered else column.regular(values, start)
        valid = batch.valid if spec.is_soft else labels != spec.ignore_index
        for label in spec.also_ignored:
            valid &= labels != label
        labels = self.labels.renumbered(labels, valid, start)
        return replace(batch, labels=labels, valid=valid, label_lengths=lengths, label_spec=spec)

    def _words(self, start: int, stop: int) -> Values:
        column = self.column(self.spec.inputs.text[0])
        for row, cell in enumerate(column.stored.rows(start, stop).tolist(), start):
            if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
                raise column.error(row, cell, "not a list of one word or more")
        return column.read(start, stop, text, object)

    def _first_tokens(self, start: int, stop: int) -> Iterator[Array]:
        for row, words in enumerate(self._words(start, stop), start):
            try:
                yield self._assets.tokenizer.first_tokens(list(words), self.spec.padding.max_tokens)
            except InputError as error:
                raise self.column(self.spec.inputs.text[0]).error(row, list(words), error) from None

    def _with_spans(self, batch: Batch, start: int, stop: int) -> Batch:
        spec, columns = self.spec, self.labels.columns
        batch = replace(batch, label_spec=spec.labels)
        if len(columns) == 1:
            offsets = partial(self._assets.tokenizer.offsets, most=spec.padding.max_tokens)
            return with_answers(batch, columns[0], self._texts(spec.inputs.text, start, stop), offsets)
        return with_positions(batch, columns, spec.padding.max_tokens)

    def _without_padding(self, batch: Batch, is_token: Array) -> Batch:
        """Labels do not count at the padding, nor where they stand for it."""
        spec, labels, valid = self.spec.labels, batch.labels, batch.valid
        counts = is_token
        if spec.shift:
            labels, valid, counts = shifted(labels), shifted(valid), is_token & shifted(is_token)
        elif spec.are_next_tokens:  # The last label stands for a token beyond the row.
            lengths = batch.lengths.get(str(batch.with_role("tokens")), lengths_of(labels))
            is_last = np.arange(labels.shape[1]) == lengths[:, None] - 1
            pad_id = None if self.spec.padding.keeps_ends else self._assets.pad_id
            counts = is_token & (shifted(is_token) | (is_last & (labels != pad_id)))
        findings = list(batch.findings)
        if (valid & ~counts).any():
            mask = batch.with_role("mask")
            is_zero = mask is not None and not batch.inputs[mask][~is_token].any()
            where = f"where {mask} is 0" if is_zero else "at padding"
            findings.append(Finding("masked", "note", f"labels do not count {where}"))
        return replace(batch, labels=labels, valid=valid & counts, findings=findings)


def _require_lengths(column: Column, found: Array, wanted: Array, batch: Batch, unit: str = "token") -> None:
    """Padding would hide that they differ."""
    if (differs := found != wanted).any():
        why = f", where the input has {wanted[differs.argmax()]}; it needs one for each {unit}"
        raise _other_length(column, found, differs, int(batch.rows[0]), why)


def _other_length(column: Column, lengths: Array, is_wrong: Array, start: int, why: str) -> InputError:
    example = int(is_wrong.argmax())
    where = column.stored.where(start + example)
    return InputError(f"column {column.name!r} has {lengths[example]} values at {where}{why}")
