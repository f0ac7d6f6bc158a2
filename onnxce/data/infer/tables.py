"""The spec of each table of labelled data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.collate import shifted, with_role
from onnxce.data.examples import Examples
from onnxce.data.infer.inputs import infer_axes, infer_inputs
from onnxce.data.infer.labels import (
    infer_classes,
    label_columns,
    labels_in,
    labels_of_models,
    span_columns,
    uses_names,
    with_reduced_labels,
)
from onnxce.data.padding import SAMPLE_ROWS, ends_are_text, is_additive, unnamed_padding
from onnxce.data.spec import DataSpec, InputSpec, LabelSpec, PaddingSpec, Signature, TableOptions, TableSpec, fixed_size
from onnxce.data.table import OpenTables, Table, name_of, number
from onnxce.errors import InputError, blaming
from onnxce.findings import Finding, Findings, report, stop
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss

MAX_EXAMPLE_BYTES = 2**31
BATCH_BYTES = 2**23

_USUAL_BATCH, _BATCH_LABELS = 256, 2**12
_SEQUENCES_A_BATCH = 16  # More would mostly add padding.
_CELL_BYTES = 32  # Of a Python object, or of its text and its number.
_SCANNED_ROWS = 256
_ENOUGH_LABELS = 4  # To tell the next tokens from the same ones.


@dataclass(frozen=True)
class TableInference:
    """The first of the `models` says how data is read. Labels that are not needed may be missing."""

    models: Sequence[Signature]
    options: TableOptions
    loss: Loss
    assets: Assets
    is_static: bool
    checks: bool
    needs_labels: bool = True

    def of_all(self, sources: Sequence[Path | Table], tables: OpenTables, is_whole: bool = True) -> DataSpec:
        """`is_whole` says that no more data follows."""
        labels, specs = labels_of_models(self.models, self.options, self.loss), list[TableSpec]()

        def each_table() -> Iterator[Examples]:
            for source, spec in zip(sources, specs, strict=True):
                yield Examples(tables.open(source), spec, self.assets)

        for source in sources:
            table, findings = tables.open(source), Findings()
            with blaming(source) if isinstance(source, Path) else nullcontext():
                specs.append(self._layout(table, labels, specs, findings))
            report(*findings)
        if self.needs_labels:
            logits, axis = self.models[0].logits or (), self.loss.axis
            count = fixed(logits[axis]) if -len(logits) <= axis < len(logits) else None
            labels = infer_classes(labels, each_table, count)
            are_masks = len(specs[0].labels.shape) > 2 and not (self.loss.soft_label or self.loss.binary)
            if are_masks and (settings := self.assets.reduces_labels):
                labels = with_reduced_labels(labels, each_table(), count, settings)
        lengths: dict[str, int] = {}
        for place, source in enumerate(sources):
            table = tables.open(source)
            with blaming(name_of(source)):
                specs[place] = self._conventions(table, specs[place], labels)
                examples = Examples(table, specs[place], self.assets)
                if self.checks and self._may_hide_padding(examples.spec):
                    report(*_unnamed_padding(examples))
                if self.is_static and is_whole:
                    for name, length in _lengths(examples):
                        lengths[name] = max(lengths.get(name, 0), length)
        self.assets.refuse_unused()
        for place, spec in enumerate(specs):
            specs[place] = replace(spec, padding=replace(spec.padding, lengths={**lengths, **spec.padding.lengths}))
        return DataSpec(
            settings=self._settings(specs),
            labels=specs[0].labels,
            batch_size=min(map(_usual_batch_size, specs)),
            upsample=self.options.upsample,
            tables=specs,
        )

    def of_further(self, table: Table, spec: DataSpec) -> TableSpec:
        """Of an iterable's later batch, which is read as its first was."""
        layout = self._layout(table, spec.labels, spec.tables, Findings())
        return self._conventions(table, layout, spec.labels, spec.tables[0].padding.mask_is_additive)

    def _layout(self, table: Table, labels: LabelSpec, earlier: Sequence[TableSpec], findings: Findings) -> TableSpec:
        """What follows from the names and shapes of the columns. What was taken in `earlier` tables holds here too."""
        if labels.are_spans:
            names = span_columns(table, self.options.label)
        else:
            names = label_columns(table, self.options.label, self.needs_labels)
        is_hard = bool(names) and not (self.loss.soft_label or self.loss.binary or labels.are_spans)
        asked = self.options.columns or next((spec.inputs.by_order for spec in earlier if spec.inputs.by_order), ())
        label_shape = table.column(names[0]).stored.shape if is_hard else ()
        inputs = infer_inputs(table, self.models, names, asked, label_shape, findings)
        axes = infer_axes(table, self.models[0], inputs, names, self._is_saved_as_model(earlier), findings)
        columns = [table.column(name, axes.get(name, 0)) for name in (*names, *inputs.all_columns)]
        first = columns[0]
        for name, array in (*columns[1:], first):
            if not array.shape or array.shape[:1] != first.stored.shape[:1]:
                found = f"{name!r} has shape {array.shape} and {first.name!r} has shape {first.stored.shape}"
                fits_another_axis = set(first.stored.shape[:1]) & set(array.shape)
                hint = ", unless --batch-axis gives another axis" if fits_another_axis else ""
                raise InputError(f"{found}; each needs one row for each example{hint}")
        widths = [_CELL_BYTES if each.has_cells else each.stored.dtype.itemsize for each in columns]
        example_bytes = sum(math.prod(each.stored.shape[1:]) * size for each, size in zip(columns, widths, strict=True))
        if example_bytes > MAX_EXAMPLE_BYTES:
            raise InputError(f"one example takes {example_bytes:,} bytes; the limit is {MAX_EXAMPLE_BYTES:,}")
        if names:
            labels = labels_in(columns[: len(names)], labels)
        if labels.are_spans and not (inputs.roles if len(names) == 2 else len(inputs.text) == 2):
            needs = "rows of tokens" if len(names) == 2 else "the question and the context as text; see --column"
            raise InputError(f"the labels {', '.join(map(repr, names))} of a span need {needs}")
        if labels.are_spans and not inputs.text:
            self._require_types(inputs)
        if labels.shift and (labels.is_soft or len(labels.shape) != 2):
            raise InputError(f"--shift needs hard labels of shape (examples, positions), not {labels.shape}")
        has_decoder = any(name.lower().startswith("decoder") for name in inputs.tensors)  # The labels are then its own.
        are_per_token = is_hard and len(labels.shape) == 2 and bool(inputs.roles) and not has_decoder
        tokens = next((each.stored.shape for each in columns if each.name == inputs.column_with("tokens")), None)
        labels = replace(labels, are_per_token=are_per_token, are_aligned=are_per_token and tokens == labels.shape)
        if not self.needs_labels:
            labels = replace(labels, columns=())
        padding = self._padding(table, inputs, labels)
        axes = {} if table.has_rows else axes
        return TableSpec(first.stored.shape[0], inputs, labels, padding, axes, example_bytes)

    def _require_types(self, inputs: InputSpec) -> None:
        """A question and its context are a pair, so zeros will do only if the tokenizer gives a pair those."""
        for name in (name for name in inputs.made if inputs.roles[name] == "zeros"):
            if (tokenizer := self.assets.tokenizer_if_any) is None or tokenizer.example(["a", "a"], None).types.any():
                found = f"the model tells the question from the context by {name!r}"
                raise InputError(f"{found}, which the data lacks; add that column, or give the two as text")

    def _is_saved_as_model(self, earlier: Sequence[TableSpec]) -> bool | None:
        if self.options.batch_axis is not None:
            return self.options.batch_axis > 0
        return next((any(spec.axes.values()) for spec in earlier if spec.axes), None)

    def _padding(self, table: Table, inputs: InputSpec, labels: LabelSpec) -> PaddingSpec:
        assets, takes_mask = self.assets, "mask" in inputs.roles.values()

        def is_padded(name: str) -> bool:
            if name not in inputs.columns:
                return bool(inputs.text) or is_padded(str(with_role(inputs.roles, "tokens")))
            shape = inputs.tensors[name].shape
            has_free_length = shape is None or (len(shape) > 1 and not fixed(shape[1]))
            return table.column(inputs.columns[name][0]).stored.may_vary and (has_free_length or name in inputs.roles)

        padded = tuple(filter(is_padded, inputs.tensors))
        length = fixed_size({name: inputs.tensors[name] for name in inputs.roles}, 1)
        shows_pad = inputs.roles and padded and (self.is_static or length or not takes_mask)
        if assets.pad_id_is_given and not (shows_pad or _seeks_padding(inputs, labels)):
            raise InputError(f"pad_id {assets.pad_id} was given, but there is no mask to make from token ids")
        max_tokens = assets.max_tokens_of_text(length) if inputs.text else None
        if not labels.shift and any(inputs.roles[name] == "positions" for name in inputs.made):
            assets.require_first_position()
        # Without a mask, a model of one length can only have been trained on its pad token.
        is_as_trained = bool(padded and length) and not takes_mask and assets.pad_id is not None
        lengths = dict.fromkeys(inputs.roles, length) if length else {}
        # At any other length, padding is left out wherever it matters.
        is_left = (
            bool(length and inputs.text)
            and not (labels.are_per_token or labels.are_spans)
            and assets.tokenizer.backend.padding_side == "left"
        )
        return PaddingSpec(padded, lengths, max_tokens, is_left, assets.pad_id_is_given or is_as_trained or is_left)

    def _conventions(self, table: Table, spec: TableSpec, labels: LabelSpec, additive: bool | None = None) -> TableSpec:
        """What only the values of the first rows can tell."""
        classes = labels.classes
        of_all = {key: getattr(labels, key) for key in ("classes", "are_names", "offset", "also_ignored")}
        spec = replace(spec, labels=replace(spec.labels, **of_all))
        if not spec.length:
            return spec
        examples = Examples(table, spec, self.assets)
        if spec.labels.columns and classes is not None and not self.loss.binary:
            needs_classes = classes.origin == "--classes" or labels.by_value or uses_names(examples)
            spec = replace(spec, labels=replace(spec.labels, needs_classes=needs_classes))
        if spec.is_images:
            spec = replace(spec, example_bytes=sum(each.nbytes for each in examples.inputs(0, 1).inputs.values()))
        spec = replace(spec, padding=self._saved_padding(examples, additive))
        if spec.labels.columns and spec.labels.are_per_token:
            spec = replace(spec, labels=_with_relation_to_tokens(Examples(table, spec, self.assets)))
        return spec

    def _saved_padding(self, examples: Examples, additive: bool | None) -> PaddingSpec:
        spec, padding = examples.spec, examples.spec.padding
        stop, tokens = min(spec.length, SAMPLE_ROWS), spec.inputs.column_with("tokens")
        mask = spec.inputs.mask_column or spec.inputs.column_with("mask")
        if tokens is not None and mask is not None:
            read, starts = examples.column(mask).read, range(0, spec.length, SAMPLE_ROWS)
            masks = (row for at in starts for row in read(at, min(at + SAMPLE_ROWS, spec.length), number, float))
            padding = replace(padding, mask_is_additive=is_additive(masks, additive))
        if tokens is not None and spec.labels.are_aligned and self.assets.pad_is_a_token_too:
            rows = examples.column(tokens).for_input(0, stop, TensorSpec(np.dtype("int64"), None))
            labels = examples.labels.as_written(0, stop) if spec.labels.columns else []
            are_ignored = [row == spec.labels.ignore_index for row in labels]
            padding = replace(padding, keeps_ends=ends_are_text(list(rows), self.assets, are_ignored))
        return padding

    def _may_hide_padding(self, spec: TableSpec) -> bool:
        """Whether it has rows of ids, of which nothing says where they are padded."""
        inputs = spec.inputs
        is_marked = inputs.mask_column or inputs.column_with("mask") or self.assets.pad_id_is_given
        has_ids = spec.length > 0 and inputs.column_with("tokens") is not None
        return has_ids and not is_marked and _seeks_padding(inputs, spec.labels)

    def _settings(self, specs: Sequence[TableSpec]) -> dict[str, object]:
        options, assets = self.options, self.assets
        settings: dict[str, object] = {
            "inputs": list(dict.fromkeys(name for model in self.models for name in model.inputs_and_labels)),
            "label": options.label,
            "shift": bool(options.shift),
            "ignore_index": self.loss.ignore_index,
            "column": options.columns or None,
            "label_offset": options.label_offset or None,
            "upsample": options.upsample or None,
            "batch_axis": options.batch_axis,
            "pad_id": options.pad_id,
        }
        for spec in specs:
            labels = spec.labels
            if labels.names and (labels.by_value or labels.are_cells or labels.are_gathered):
                settings["classes"] = labels.names.lines or labels.names.names
            if labels.places and labels.places != tuple(range(len(labels.places))):
                settings["order of classes"] = labels.places
            if spec.padding.is_left:
                settings["padding side"] = "left"
            if labels.are_aligned:
                settings["pad token"] = assets.pad_id
            if spec.inputs.made:
                settings["tokens"] = spec.padding.max_tokens, assets.pad_id, assets.first_position
        return settings


def _seeks_padding(inputs: InputSpec, labels: LabelSpec) -> bool:
    """Whether a mask, positions or the labels that count follow from where saved ids are padded."""
    makes_more_than_types = any(inputs.roles[name] != "zeros" for name in inputs.made)
    return bool(inputs.roles) and not inputs.text and (labels.are_aligned or labels.are_spans or makes_more_than_types)


def _with_relation_to_tokens(examples: Examples) -> LabelSpec:
    """Whether the labels are the tokens, or the next ones, by the first rows that have enough of them."""
    spec = examples.spec.labels
    for start in range(0, examples.spec.length, SAMPLE_ROWS):
        batch = examples.labelled(examples.inputs(start, min(start + SAMPLE_ROWS, examples.spec.length)))
        if batch.mask is None or batch.mask.shape != batch.labels.shape:
            return spec
        has_label = batch.mask & batch.valid
        is_same = (batch.labels == batch.tokens)[has_label]
        is_next = (batch.labels == shifted(batch.tokens))[has_label & shifted(batch.mask)]
        if len(is_next) >= _ENOUGH_LABELS:
            are_next = bool(is_next.all() and not is_same.all())
            if are_next and spec.shift:
                stop("shift", "the labels are the next tokens already, so leave out --shift")
            repeat_input = bool(is_same.all() and not (spec.shift or is_next.all()))
            return replace(spec, are_next_tokens=are_next, repeat_input=repeat_input)
    return spec


def _unnamed_padding(examples: Examples) -> Iterator[Finding]:
    """In the first rows and the last, since they may be sorted by length."""
    length = examples.spec.length
    for start in sorted({0, max(length - SAMPLE_ROWS, 0)}):
        batch = examples.batch(start, min(start + SAMPLE_ROWS, length))
        if batch.mask is None:
            return
        rows = [row[is_token] for row, is_token in zip(batch.tokens, batch.mask, strict=True)]
        # Labels that are ignored at the rows' ends mark the padding themselves.
        is_marked = batch.valid.shape == batch.tokens.shape and not batch.valid[:, -2:].any(axis=1).all()
        yield from unnamed_padding(rows, at_ends=not is_marked)


def _lengths(examples: Examples) -> Iterator[tuple[str, int]]:
    """For each stretch of rows, the longest of each input that is padded."""
    length = examples.spec.length if examples.spec.padding.inputs else 0
    for start in range(0, length, _SCANNED_ROWS):
        batch = examples.inputs(start, min(start + _SCANNED_ROWS, length))
        yield from ((name, int(lengths.max())) for name, lengths in batch.lengths.items())


def labels_per_example(spec: TableSpec) -> int:
    return 1 if spec.labels.is_soft else max(math.prod(spec.labels.shape[1:]), 1)


def _usual_batch_size(spec: TableSpec) -> int:
    most = _SEQUENCES_A_BATCH if spec.inputs.roles and spec.padding.inputs else _USUAL_BATCH
    return max(min(most, BATCH_BYTES // max(spec.example_bytes, 1), _BATCH_LABELS // labels_per_example(spec)), 1)
