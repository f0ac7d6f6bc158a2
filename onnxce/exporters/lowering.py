"""The one lowering, behind `export`, `attach` and evaluation: values go in, and checked values come out."""

from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.errors import UnsupportedError
from onnxce.exporters import quick
from onnxce.exporters.losses.binary import Elements
from onnxce.exporters.losses.categorical import Extras, Positions
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.limits import check_configuration, check_inputs, check_nodes
from onnxce.exporters.ops.totals import Totals, mean, totals_of
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.softmax import distribution_of, lowering_of
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.builder import declare, fixed, shape_of
from onnxce.graph.head import Head
from onnxce.graph.host import shielded

_WITHOUT_LABEL = ("softmax", "log_prob")


class Lowered(NamedTuple):
    """Each value is the output of a new node, and free to be named. Those in `units` are yet to be multiplied."""

    values: dict[str, ir.Value]
    units: dict[str, float]


def settled(config: Configuration, head: Head | None = None, sizes_hint: str | None = None) -> Configuration:
    """The checked configuration, with its lowering chosen."""
    check_configuration(config, sizes_hint)
    chosen = "primitive" if head and config.lowering == "auto" else lowering_of(config)
    return replace(config, lowering=chosen)


def lower(
    op: Ops,
    config: Configuration,
    scores: ir.Value,
    label: ir.Value | None = None,
    weight: ir.Value | None = None,
    pos_weight: ir.Value | None = None,
    *,
    head: Head | None = None,
    extras: Extras | None = None,
) -> Lowered:
    """Add the nodes for `config.outputs` wherever `op` stands, and hold all that `op` added to the target's profile.

    With a `head`, `scores` are its hidden states. With `extras`, the values are instead each position's
    `loss`, `share` and measurements, in the order of the positions.
    """
    check_configuration(config)
    config, units = replace(config, lowering=lowering_of(config)), {}

    def positions_of(op: Ops, label: ir.Value) -> Positions | Elements:
        if config.loss.binary:
            return Elements(op, config, scores, label, {"weight": weight, "pos_weight": pos_weight}, extras)
        return Positions(op, config, scores, label, weight, head, extras)

    if label is None:
        if others := [name for name in config.outputs if name not in _WITHOUT_LABEL]:
            raise UnsupportedError(f"the output {others[0]!r} needs a label")
        layout = Layout(op, config, scores)
        predicted = distribution_of(op, config, layout.enter(scores), layout.axis)
        values = {name: layout.leave(_of_distribution(name, predicted)) for name in config.outputs}
    elif extras is not None:
        positions = positions_of(op, label)
        values = {"loss": positions.loss, "share": positions.share, **positions.extras}
        units = {"loss": positions.loss_unit, "share": positions.share_unit}
    else:

        def usual(op: Ops) -> list[ir.Value]:
            positions = positions_of(op, label)
            totals = totals_of(op, positions)
            return [_output(op, name, positions, totals) for name in config.outputs]

        is_quick = head is None and quick.suits(op, config)
        results = quick.quick_or(op, config, scores, label, weight, usual) if is_quick else usual(op)
        values = dict(zip(config.outputs, results, strict=True))

    finished: dict[str, ir.Value] = {}
    for name, value in values.items():
        if not extras:
            value = op.cast(value, config.output(name)[0])
        if value in finished.values() or not op.made(value):
            value = op.Identity(value, name=name)
        finished[name] = value if extras else declare(value, *config.output(name))
    op.drop_unused(keep=finished.values())
    check_nodes(config.target, op.added)
    return Lowered(finished, units)


def _output(op: Ops, name: str, positions: Positions | Elements, totals: Totals) -> ir.Value:
    reduction, layout = positions.config.loss.reduction, positions.layout
    if name in _WITHOUT_LABEL:
        assert isinstance(positions, Positions)
        return layout.leave(_of_distribution(name, positions.distribution))
    dtype = positions.config.output(name)[0]
    source = positions.scores if isinstance(positions, Elements) else None
    if name == "grad":
        return layout.leave(op.fit_for(dtype, positions.gradient(totals), source))
    if name == "loss" and reduction == "none":
        return layout.leave_positions(op.fit_for(dtype, positions.loss, source))
    total = totals.weight if name == "total_weight" else mean(totals) if reduction == "mean" else totals.loss()
    if name == "loss":
        total = positions.full_size(total)
    return totals.op.Squeeze(total, axes=[0, 1], name="scalar")


def _of_distribution(name: str, predicted: Distribution) -> ir.Value:
    return predicted.softmax if name == "softmax" else predicted.minus_infinity_if_unbounded(predicted.log_prob)


def add_label_inputs(op: Ops, config: Configuration) -> dict[str, Any]:
    """Add `label`, and the weights that the loss takes at run time."""
    return {name: op.input(name, *spec) for name, spec in config.inputs().items() if name != "input"}


def add_outputs(op: Ops, lowered: Lowered) -> None:
    for name, value in lowered.values.items():
        op.output(value, name)
    check_inputs(op.target, op.graph)


def scores_of(op: Ops, config: Configuration, model: ir.Model, logits: ir.Value, head: Head | None) -> ir.Value:
    """What the lowering reads from a model: the head's input, or the logits, held to their number of classes."""
    if head is not None:
        return head.hidden
    scores = shielded(op, model, logits)
    if config.classes is None or all(map(fixed, shape_of(logits))):
        return scores
    return op.with_size(scores, config.axis, config.classes)
