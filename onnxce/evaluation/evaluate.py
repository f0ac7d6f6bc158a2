"""Loss, accuracy and calibration of a model on labelled data."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, from_keywords
from onnxce.evaluation.data.tables import TableFormat
from onnxce.evaluation.model.model_file import ModelFile
from onnxce.evaluation.options import Options, Setup
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.run import run
from onnxce.evaluation.tasks.classification import Classification, StreamedClassification
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike
from onnxce.loss import Loss, require_loss

Data = PathLike | Sequence[PathLike] | Mapping[str, Any] | Iterable[Mapping[str, Any] | Sequence[Any]]


def evaluate(
    model: ModelLike | ModelFile,
    data: Data,
    loss: Loss | None = None,
    *,
    label: str | None = None,
    shift: bool = False,
    **options: Any,
) -> Result:
    """Stream labelled data through a model, with the loss inside the graph.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: One or more files or folders; one batch; or an iterable of batches. A batch is a
            mapping of arrays, or a tuple of the model's inputs and then the labels.
        loss: By default, the mean cross-entropy of logits.
        label: The name of the labels' array, if it is not `label` or `labels`.
        shift: Score each position against the next position's label.
        options: `provider`, `baseline`, `baseline_provider`, `batch_size`, `top_k`, `logits`, `baseline_logits`,
            `target`, `fuse`, `check`, `strict`, `save_rows`, `workers`, `scheduler`, `checkpoint` and `progress`;
            docs/evaluation.md explains them.
    """
    chosen, loss = from_keywords(Options, options), _checked(Loss() if loss is None else loss)
    setup = Setup(chosen, model, loss, shift)
    format = TableFormat(setup.input_names(), label, shift, loss.soft_label, loss.ignore_index)

    is_one_batch = isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)
    items: Iterator[Any] = iter([data] if is_one_batch or isinstance(data, str | os.PathLike | Mapping) else data)
    first = next(items, None)
    if first is None:
        raise InputError("nothing was scored: no data was given")
    if isinstance(data, Mapping):
        return run(Classification(setup, format, [data]))
    if isinstance(first, str | os.PathLike):
        return run(Classification(setup, format, [Path(path) for path in chain([first], items)]))
    return run(StreamedClassification(setup, format, chain([first], items)))


def _checked(loss: Loss) -> Loss:
    require_loss(loss)
    if loss.reduction != "mean":
        raise InputError(f"an evaluation reports the mean, not reduction {loss.reduction!r}; save_rows gives each row")
    for name in loss.weight_inputs:
        raise InputError(f'an evaluation needs the class weights as numbers, not {name}="input"')
    return replace(loss, keepdims=False)  # Labels are taken with and without the class axis.
