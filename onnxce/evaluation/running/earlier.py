"""Checkpoints of the releases that did not record how they scored, nor their findings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from onnxce.checks.padding import UNPADDED
from onnxce.data.dataset import Dataset
from onnxce.evaluation.opening import primary_first
from onnxce.evaluation.options import Options
from onnxce.evaluation.running.state import CHECKS, State
from onnxce.findings import Finding
from onnxce.metrics.intervals import moments_of_positions
from onnxce.models.model import Model
from onnxce.models.own_answers import OWN_LABEL
from onnxce.runtime.weights import PLAIN_WEIGHTS

EARLIER = "earlier_release"
# Notes that say that a batch was put right, as those releases did not.
MENDED = (OWN_LABEL, UNPADDED)


def is_earlier(stored: Mapping[str, Any]) -> bool:
    return CHECKS not in stored["state"]


def migrated(state: Mapping[str, Any], is_paired: bool) -> dict[str, Any]:
    """Its warnings are dropped, since the checks run again. Only the baseline's infinite loss could escape them."""
    findings = [Finding(EARLIER, "unverified", "the checkpoint is from an earlier onnxce")]
    if message := state.get("findings", {}).get("baseline_loss"):
        findings.append(Finding("infinite_loss", "warning", message, 0))
    checks = {"findings": [each._asdict() for each in findings], "coverage": {}, "extremes": {}}
    sums = dict(state["totals"]["sums"])
    if "unit_moments" not in sums and "loss_loss" in sums and sums.get("count") == sums.get("examples"):
        sums |= moments_of_positions(sums, is_paired)
    return {**state, "totals": {**state["totals"], "sums": sums}, CHECKS: checks}


def faults(models: Sequence[Model], options: Options, is_first_release: bool) -> Iterator[str]:
    """How it scored these models, where that was wrong. The first release is known by its lack of `rows_crc32`."""
    loss = models[0].loss
    for model in primary_first(models):
        was_settled = model.is_classical and not is_first_release and not loss.binary
        if model.input_kind != loss.input_kind and not (model.activation or was_settled):
            yield f"it took {model.name}'s {model.input_kind} as logits"
        if model.factor is not None:
            yield f"it took {model.name}'s raw scores as logits"
        if model.displaced is not None:
            yield f"it scored {model.displaced!r}, which {model.name}'s own loss does not read"
        if model.feeder.quantised:
            yield f"it did not quantise the data of {model.feeder.quantised[0]!r}"
        if is_first_release:
            yield from _faults_of_first_release(options, model)


def _faults_of_first_release(options: Options, model: Model) -> Iterator[str]:
    if model.signature.batch_axes:
        yield f"it took axis 0 for {model.name}'s batch"
    if model.activation and (model.has_float16 or not options.is_on_cpu):  # Else that is as good as its logits.
        yield f"it scored the result of {model.name}'s own {model.activation}, which float16 and devices spoil"
    weights = model.loss.weight
    is_narrow = options.providers[0].target.precision == "float16"
    if is_narrow and isinstance(weights, tuple) and not PLAIN_WEIGHTS[0] <= max(map(abs, weights)) <= PLAIN_WEIGHTS[1]:
        yield "it lost class weights this far from 1 in float16"


def recount(data: Dataset, state: State) -> int | None:
    if not any(table.labels.are_per_token for table in data.spec.tables):
        return None
    shards = islice(data.shards(state.shard_size), state.shards)
    return sum(int(batch.valid.sum()) for shard in shards for batch in shard.batches(state.batch_size, data.tables))
