"""Loss, accuracy and calibration of a model on labelled data."""

from collections.abc import Sequence
from typing import Any

from onnxce.checks.behaviour import ALONE, BATCH_AXIS, CAUSALITY, CLASS_AXIS, FORGOTTEN_SHIFT, PIXELS
from onnxce.checks.cache import CACHE
from onnxce.checks.check import Check
from onnxce.checks.padding import FIXED_PADDING, OWN_PADDING
from onnxce.data.assets import Assets
from onnxce.data.classes import ClassesLike
from onnxce.data.infer.tables import TableInference
from onnxce.data.labelled import LabelledData, open_labelled
from onnxce.data.spec import DataSpec, TableOptions
from onnxce.errors import InputError, from_keywords
from onnxce.evaluation.opening import Openable, Sources, folder_of, one_model, open_models, primary_first, signatures_of
from onnxce.evaluation.options import Options
from onnxce.evaluation.run import delivered, run
from onnxce.files import PathLike
from onnxce.findings import collecting
from onnxce.graph.builder import fixed
from onnxce.loss import Loss, require_loss
from onnxce.metrics import usual_metrics
from onnxce.metrics.accuracy import ClassNames, PerClass, PerLabel, Spans
from onnxce.metrics.confusion import Auroc, Confusion
from onnxce.metrics.metric import Metric
from onnxce.metrics.plausibility import AgainstChance, Truncation
from onnxce.models.model import Model
from onnxce.results import Result


@collecting()
def evaluate(
    model: Openable,
    data: LabelledData,
    loss: Loss | None = None,
    *,
    label: str | None = None,
    shift: bool | None = None,
    column: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    preprocessor: PathLike | None = None,
    classes: ClassesLike | None = None,
    label_offset: int | None = None,
    upsample: bool = False,
    batch_axis: int | None = None,
    pad_id: int | None = None,
    **options: Any,
) -> Result:
    """Stream labelled data through a model, with the loss inside the graph.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: One or more files or folders; a data frame or a Dataset; one batch; or an iterable of batches.
            A batch is a mapping of arrays, or a tuple of the model's inputs and then the labels.
        loss: By default the model's own, or else the mean cross-entropy.
        label: The labels' column, if it is not `label` or `labels`; or several, parted by commas.
        shift: Score each position against the next position's label. False says that it is not forgotten.
        column: The text to tokenise, or a pair; or the columns of the model's only input, in order.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        preprocessor: For images, a preprocessor_config.json, its folder or a hub name; by default the model's.
        classes: The classes in the model's order, a mapping with their ids, or a file; by default the model's own.
        label_offset: Added to every label that is not ignored. Even as 0, it says that numbers do not go by name.
        upsample: Enlarge segmentation logits to the size of the labels, bilinearly.
        batch_axis: The axis along which arrays have their examples, and the model too if it names none.
        pad_id: The token that rows of ids are padded with; by default the one that the model's files name.
        options: `provider`, `baseline`, `baseline_provider`, `batch_size`, `length`, `top_k`, `logits`,
            `baseline_logits`, `target`, `fuse`, `check`, `strict`, `save_rows`, `save_predictions`, `workers`,
            `scheduler`, `checkpoint` and `progress`; docs/reference.md explains them.
    """
    chosen = from_keywords(Options, options)
    reading = TableOptions(
        label, shift, column, tokenizer, preprocessor, classes, label_offset, upsample, batch_axis, pad_id
    )
    results = evaluate_all(one_model(model, chosen), data, loss, reading, chosen)
    return delivered(results[-1], chosen.strict)


def evaluate_all(
    sources: Sources, data: LabelledData, loss: Loss | None, reading: TableOptions, options: Options
) -> list[Result]:
    models = open_models(sources, options, _checked(Loss() if loss is None else loss), reading.batch_axis)
    primary = primary_first(models)[0]
    assets = Assets(folder_of(models), reading.tokenizer, reading.preprocessor, reading.pad_id)
    inference = TableInference(signatures_of(models), reading, primary.loss, assets, options.is_static, options.check)
    with open_labelled(data, inference, is_remote=options.scheduler is not None) as dataset:
        metrics = usual_metrics(dataset.spec.unit, options.top_k, options.check)
        metrics += _metrics(primary, dataset.spec, options.check)
        return run(models, dataset, metrics, _checks(primary.loss, reading), options)


def _checked(loss: Loss) -> Loss:
    require_loss(loss)
    if loss.reduction != "mean":
        raise InputError(f"an evaluation reports the mean, not reduction {loss.reduction!r}; save_rows gives each row")
    for name in loss.weight_inputs:
        raise InputError(f'an evaluation needs the class weights as numbers, not {name}="input"')
    return loss.changed(reduction="mean", keepdims=False)  # Labels are taken with and without the class axis.


def _metrics(model: Model, spec: DataSpec, checks_labels: bool) -> list[Metric]:
    labels, loss = spec.labels, model.loss
    metrics = [PerClass(labels.classes.names if labels.classes else ()), Confusion(), Auroc()]
    metrics = [Spans()] if labels.are_spans else metrics
    if labels.count or (loss.binary and any(_are_many_labels(model, table.labels.shape) for table in spec.tables)):
        metrics.append(PerLabel(labels.names.names if labels.names else ()))
    if max_tokens := next(filter(None, (table.padding.max_tokens for table in spec.tables)), None):
        metrics.append(Truncation(max_tokens))
    if checks_labels:
        metrics.append(AgainstChance(labels.offset))
    in_rows = (table for table in spec.tables if not any(table.axes.values()))
    return [*metrics, ClassNames(tuple(dict.fromkeys(name for table in in_rows for name in table.inputs.all_columns)))]


def _are_many_labels(model: Model, shape: tuple[int, ...]) -> bool:
    """Of binary labels, for a model that does not declare their number. A size that its input has too is a length."""
    logits = model.declared_logits or ()
    width = logits[1] if len(logits) > 1 else None
    sizes = (size for spec in model.signature.inputs.values() for size in (spec.shape or (None, None))[1:])
    free = [size for size in sizes if not fixed(size)]
    return len(shape) == 2 and shape[1] > 1 and (not free or (width is not None and width not in free))


def _checks(loss: Loss, reading: TableOptions) -> list[Check]:
    """What the user has stated is not checked."""
    checks = [ALONE, FIXED_PADDING, OWN_PADDING, PIXELS, CACHE, CAUSALITY]
    if reading.shift is None:
        checks.append(FORGOTTEN_SHIFT)
    if reading.batch_axis is None:
        checks.append(BATCH_AXIS)
    if "axis" not in loss.stated and not loss.binary:
        checks.append(CLASS_AXIS)
    return checks
