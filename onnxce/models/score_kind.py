"""Whether a model gives logits, probabilities or margins, where neither the user nor its last node says.

`eval` runs it on the first batch to tell, and `attach` on inputs that are made up.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxce.divergence import NEARLY_ALL, is_one
from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError, ProviderError, brief
from onnxce.findings import Finding, stop
from onnxce.graph.activations import tail_of
from onnxce.graph.builder import fixed
from onnxce.graph.classical import ClassLabels, class_labels, is_classical, own_label
from onnxce.graph.host import forget_shapes, origin
from onnxce.graph.scores import ScoredTensor
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss
from onnxce.runtime.pipeline import ModelAlone
from onnxce.runtime.providers import Provider

_MADE_UP_SIZES = (4, 64)  # A convolution may need the larger.
_SAME_SUM = 1e-4
_ROUNDING = 1e-5  # A forest's 1 - p may fall below 0 by this much.


def needs_a_run(model: ir.Model, scores: ScoredTensor, loss: Loss) -> bool:
    if scores.is_certain or loss.input_kind != "logits":
        return False
    if class_labels(model) is not None:  # A converter gives margins under the same name, and in another form.
        return scores.given.is_graph_output()
    return "input_kind" not in loss.stated and not tail_of(model, scores.given).is_linear


def made_up_inputs(specs: Mapping[str, TensorSpec]) -> Iterator[dict[str, Array]]:
    random = np.random.default_rng(0)

    def made_up(spec: TensorSpec, size: int) -> Array:
        shape = [fixed(each) or size for each in spec.shape or (None, None)]
        if is_float(spec.dtype):
            return random.normal(size=shape).astype(spec.dtype)
        return np.full(shape, "" if spec.is_text else 1, spec.dtype)

    return ({name: made_up(spec, size) for name, spec in specs.items()} for size in _MADE_UP_SIZES)


def settled_by_a_run(
    copy: ir.Model, scores: ScoredTensor, loss: Loss, attempts: Iterable[Mapping[str, Array]], provider: Provider
) -> ScoredTensor:
    """`scores` are those of `copy`, which is edited. The first of the `attempts` that runs decides."""
    squashes, classes = tail_of(copy, scores.given).squashes, class_labels(copy)
    label = own_label(copy, scores.given) if classes else None
    is_linear = origin(copy, scores.given, ["LinearClassifier"]) is not None
    values, answers = _first_outputs(copy, scores.given, label, attempts, provider)
    if values is None:
        if classes is not None:  # They nearly always are, and an evaluation checks their sums.
            return scores._replace(input_kind="probs")
        if squashes:
            stop("input_kind", f"{scores.name!r} may hold logits or probabilities; say which with --input-kind")
        return scores
    is_within_one = bool((np.abs(values - 0.5) <= 0.5 + _ROUNDING).all())
    if loss.binary:  # A few logits may lie from 0 to 1 by chance.
        are_probabilities = is_within_one and (squashes or is_classical(copy))
    else:
        has_classes = -values.ndim <= loss.axis < values.ndim and values.shape[loss.axis] > 1
        sums = values.sum(loss.axis) if has_classes else np.zeros(1)
        # Made-up inputs may give negative numbers where the data would not.
        are_probabilities = (is_within_one or squashes) and is_one(sums).mean() >= NEARLY_ALL
        is_constant = sums.size > 1 and np.ptp(sums) < _SAME_SUM * sums.max()
        if squashes and is_constant and values.min() >= 0 and not are_probabilities and "input_kind" not in loss.stated:
            found = f"every row of {scores.name!r} sums to {sums.max():.4g}, so it holds scaled probabilities"
            stop("input_kind", f"{found}; name an earlier tensor with --logits, or give --input-kind")
    if are_probabilities and "input_kind" in loss.stated:
        stop("input_kind", f"{scores.name!r} holds probabilities, not logits; leave out --input-kind")
    if are_probabilities:
        return scores._replace(input_kind="probs")
    scores = scores._replace(is_certain=not is_within_one)
    if classes is None:
        return scores
    scores = scores._replace(are_margins="input_kind" not in loss.stated)
    if len(classes) != 2 or values.ndim != 2 or loss.binary:
        return scores
    if values.shape[1] == 1:
        return scores._replace(factor=(-0.5, 0.5))
    if answers is not None and (places_of(answers, classes) == values.argmin(1)).mean() > 0.5:
        return scores._replace(factor=(-1, -1))  # As SVC's are.
    if is_linear and scores.are_margins:  # Only a logistic regression has its log-odds written as (-z, z).
        return scores._replace(factor=(0.5, 0.5), are_margins=False)
    return scores


def _first_outputs(
    copy: ir.Model, scores: ir.Value, label: ir.Value | None, attempts: Iterable[Mapping[str, Array]], where: Provider
) -> tuple[Array | None, Array | None]:
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(filter(None, [label]))
    if where.is_cpu:
        forget_shapes(copy)
    try:
        model = ModelAlone(copy, scores, where)
    except ProviderError:
        return None, None
    for inputs in attempts:
        try:
            outputs = model.outputs(inputs, [str(label.name)] if label else [])
        except ProviderError:
            continue
        values = outputs[model.logits].astype(np.float64)
        if not np.isnan(values).any():
            return values, outputs[str(label.name)] if label else None
    return None, None


def places_of(answers: Array, classes: ClassLabels | None) -> Array:
    """Of a model's own label output, among the columns of its scores."""
    if classes is None:
        return answers.ravel().astype(np.int64)
    places = {name: place for place, name in enumerate(classes)}
    try:
        return np.array([places[each] for each in answers.ravel().tolist()], np.int64)
    except KeyError as error:
        raise InputError(f"the model's label output has {error}, which is not among {brief(classes)}") from None


def what_the_run_showed(scores: ScoredTensor, model_name: str = "the model") -> Iterator[Finding]:
    if scores.input_kind == "probs":
        yield Finding("input_kind", "note", f"{model_name} gives probabilities, and they are scored as such")
    elif scores.are_margins:
        found = f"{model_name} gives margins or raw scores, not probabilities, so it has no loss, calibration or KL"
        remedy = "export an estimator that has probabilities, or use --input-kind logits if their softmax is meant"
        yield Finding("margins", "note", f"{found}; {remedy}")
    elif scores.factor == (0.5, 0.5):
        taken = f"{model_name}'s raw scores (-z, z) are taken as a logistic model's log-odds z"
        yield Finding("input_kind", "note", taken)
