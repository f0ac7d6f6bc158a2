"""Arrays that were saved as a model takes them, with the batch on another axis than the first."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.inputs import Plan
from onnxce.graph.batch_axis import axis_first
from onnxce.npy_files import with_axis_first


@dataclass(frozen=True)
class BatchAxes:
    """Where the model's file has the batch: in those inputs that do not have it first, and in the logits."""

    inputs: Mapping[str, int] = field(default_factory=dict)
    logits: int = 0

    def rows_first(self, plan: Plan, labels: list[Column], resources: ExitStack | None) -> list[Column]:
        """If the arrays fit the model's own layout, turn the plan's, and return the labels turned alike."""
        axes = {name: axis for name, axis in self.inputs.items() if name in plan.fed}
        label = labels[0].stored
        if not axes or not label.shape:
            return labels
        label_axis = self.logits if len(label.shape) > self.logits else 0
        is_turned = all(_fits(plan, name, axis, label.shape[label_axis]) for name, axis in axes.items())
        name, axis = next(iter(axes.items()))
        plan.notes.append(
            f"the model takes the batch of {name!r} on axis {axis}; "
            f"the data's examples are read along axis {axis if is_turned else 0}"
        )
        if not is_turned:
            return labels

        def turned(column: Column, axis: int) -> Column:
            return column._replace(stored=with_axis_first(column.stored, axis, resources)) if axis else column

        plan.fed |= {name: [turned(plan.fed[name][0], axis)] for name, axis in axes.items()}
        return [turned(column, label_axis) for column in labels]


def _fits(plan: Plan, name: str, axis: int, examples: int) -> bool:
    column, spec = plan.fed[name][0], plan.specs[name]
    shape = column.stored.shape
    if column.has_cells or column.stored.may_vary or len(shape) <= axis or shape[axis] != examples:
        return False
    return spec._replace(shape=spec.shape and (None, *spec.shape[1:])).fits(axis_first(shape, axis))
