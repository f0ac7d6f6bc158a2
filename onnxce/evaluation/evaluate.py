"""Loss, accuracy and calibration of a model on labelled data."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, from_keywords, whole_number
from onnxce.evaluation.data.classes import ClassesLike
from onnxce.evaluation.data.labels import LabelFormat
from onnxce.evaluation.data.layout import BatchAxes
from onnxce.evaluation.data.readers import sources_of
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.data.tables import TableFormat
from onnxce.evaluation.opening import Openable, Opener, open_one
from onnxce.evaluation.options import Options
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.conclusion import delivered
from onnxce.evaluation.running.run import run
from onnxce.evaluation.tasks.classification import Classification, StreamedClassification
from onnxce.evaluation.tasks.naming import classes_of, label_count
from onnxce.evaluation.tasks.task import Setup
from onnxce.files import PathLike
from onnxce.findings import collecting
from onnxce.loss import Loss, flag, require_loss

Data = PathLike | Sequence[PathLike] | Mapping[str, Any] | Iterable[Mapping[str, Any] | Sequence[Any]]

_MOST_OFFSET = 2**31


@collecting()
def evaluate(
    model: Openable,
    data: Data,
    loss: Loss | None = None,
    *,
    label: str | None = None,
    shift: bool | None = None,
    column: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    preprocessor: PathLike | None = None,
    classes: ClassesLike | None = None,
    label_offset: int = 0,
    upsample: bool = False,
    batch_axis: int | None = None,
    pad_id: int | None = None,
    **options: Any,
) -> Result:
    """Stream labelled data through a model, with the loss inside the graph.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: One or more files or folders; one batch; or an iterable of batches. A batch is a
            mapping of arrays, or a tuple of the model's inputs and then the labels.
        loss: By default the model's own, or else the mean cross-entropy.
        label: The labels' column, if it is not `label` or `labels`; or several, parted by commas.
        shift: Score each position against the next position's label. False says that it is not forgotten.
        column: The text to tokenise, or a pair; or the columns of the model's only input, in order.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        preprocessor: For images, a preprocessor_config.json or its folder; by default the one beside the model.
        classes: The classes in the model's order, or a file with one in each line; by default the model's own.
        label_offset: Added to every label that is not ignored.
        upsample: Enlarge segmentation logits to the size of the labels, bilinearly.
        batch_axis: The axis along which arrays have their examples, and the model too if it names none.
        pad_id: The token that rows of ids are padded with; by default the one that the model's files name.
        options: `provider`, `baseline`, `baseline_provider`, `batch_size`, `top_k`, `logits`, `baseline_logits`,
            `target`, `fuse`, `check`, `strict`, `save_rows`, `save_predictions`, `workers`, `scheduler`,
            `checkpoint` and `progress`; docs/reference.md explains them.
    """
    chosen = from_keywords(Options, options)
    reading = (label, shift, column, tokenizer, preprocessor, classes, label_offset, upsample, batch_axis, pad_id)
    results = evaluate_all(partial(open_one, model, chosen), data, chosen, loss, *reading)
    return delivered(results[-1], chosen.strict)


def evaluate_all(
    open_models: Opener,
    data: Data,
    options: Options,
    loss: Loss | None = None,
    label: str | None = None,
    shift: bool | None = None,
    column: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    preprocessor: PathLike | None = None,
    classes: ClassesLike | None = None,
    label_offset: int = 0,
    upsample: bool = False,
    batch_axis: int | None = None,
    pad_id: int | None = None,
) -> list[Result]:
    loss = _checked(Loss() if loss is None else loss)
    axis = None if batch_axis is None else whole_number("batch_axis", batch_axis, 0)
    models = open_models(loss, axis)
    setup = Setup(options, models, shift, flag("upsample", upsample), axis)
    loss = setup.scoring.loss
    if whole_number("label_offset", label_offset, -_MOST_OFFSET, _MOST_OFFSET) and loss.soft_label:
        raise InputError(f"label_offset {label_offset} moves class numbers, but the labels are soft")
    named = classes_of(setup, classes)
    are_of_labels = not loss.binary or (named and len(named.names) == 2 and not label_count(setup))
    side = SideFiles(setup.notes, tokenizer, preprocessor, pad_id)
    format = TableFormat(
        tuple(each.feeder.data_specs for each in setup.models),
        side,
        label,
        (column,) if isinstance(column, str) else tuple(column or ()),
        LabelFormat(
            loss.soft_label,
            loss.ignore_index,
            named if are_of_labels else None,
            label_offset,
            label_count(setup),
            named,
        ),
        bool(shift),
        loss.binary,
        BatchAxes(setup.model.batch_axes, setup.model.logits_batch_axis, None if axis is None else axis > 0),
        spellings=setup.model.spellings,
        is_static=setup.is_static,
    )

    is_one_batch = isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)
    items: Iterator[Any] = iter([data] if is_one_batch or isinstance(data, str | os.PathLike | Mapping) else data)
    first = next(items, None)
    if first is None:
        raise InputError("nothing was scored: no data was given")
    if isinstance(data, Mapping):
        return run(models, Classification(setup, format, [data]), options)
    if isinstance(first, str | os.PathLike):
        paths = [source for path in chain([first], items) for source in sources_of(Path(path))]
        return run(models, Classification(setup, format, paths), options)
    return run(models, StreamedClassification(setup, format, chain([first], items)), options)


def _checked(loss: Loss) -> Loss:
    require_loss(loss)
    if loss.reduction != "mean":
        raise InputError(f"an evaluation reports the mean, not reduction {loss.reduction!r}; save_rows gives each row")
    for name in loss.weight_inputs:
        raise InputError(f'an evaluation needs the class weights as numbers, not {name}="input"')
    return loss.changed(reduction="mean", keepdims=False)  # Labels are taken with and without the class axis.
