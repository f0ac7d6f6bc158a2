"""Arrays that were saved as a model takes them, with the batch on another axis than the first."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from onnxce.errors import InputError
from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.inputs import Plan
from onnxce.findings import Finding, stop
from onnxce.graph.batch_axis import axis_first
from onnxce.npy_files import with_axis_first


@dataclass(frozen=True)
class BatchAxes:
    """Where the model's file has the batch: in those inputs that do not have it first, and in the logits.

    `is_in_data` says whether the data has it there too, once `--batch-axis` or earlier data has settled that.
    """

    inputs: Mapping[str, int] = field(default_factory=dict)
    logits: int = 0
    is_in_data: bool | None = None

    def data_has_them(self, plan: Plan, label: Column) -> bool | None:
        """Adds to the plan what was taken."""
        axes, shape = self._of(plan), label.stored.shape
        if not axes or not shape:
            return None
        examples, (name, axis) = shape[self._of_label(label)], next(iter(axes.items()))
        as_model = all(_fits(plan, name, axis, examples) for name, axis in axes.items())
        as_rows = all(_fits(plan, name, 0, shape[0]) for name in axes)
        is_turned, given = as_model if self.is_in_data is None else self.is_in_data, plan.fed[name][0].stored.shape
        if is_turned and not as_model:
            raise InputError(
                f"{name!r} has shape {given} and the labels {shape}, so the examples are not on axis {axis}"
            )
        taken = f"the model takes the batch of {name!r} on axis {axis}"
        if self.is_in_data is None and as_model and as_rows:
            stop(
                "batch_axis",
                f"{taken}, and an array of shape {given} fits both ways; "
                f"say where the data has its examples, with --batch-axis 0 or --batch-axis {axis}",
            )
        read = f"{taken}; the data's examples are read along axis {axis * is_turned}"
        plan.findings.append(Finding("batch_axis", "note", read))
        return is_turned

    def rows_first(self, plan: Plan, labels: list[Column], resources: ExitStack | None) -> list[Column]:
        """Turn the plan's arrays, and return the labels turned alike."""

        def turned(column: Column, axis: int) -> Column:
            return column._replace(stored=with_axis_first(column.stored, axis, resources)) if axis else column

        plan.fed |= {name: [turned(plan.fed[name][0], axis)] for name, axis in self._of(plan).items()}
        return [turned(column, self._of_label(column)) for column in labels]

    def _of(self, plan: Plan) -> dict[str, int]:
        return {name: axis for name, axis in self.inputs.items() if name in plan.fed}

    def _of_label(self, label: Column) -> int:
        return self.logits if len(label.stored.shape) > self.logits else 0


def _fits(plan: Plan, name: str, axis: int, examples: int) -> bool:
    column, spec = plan.fed[name][0], plan.specs[name]
    shape = column.stored.shape
    if column.has_cells or column.stored.may_vary or len(shape) <= axis or shape[axis] != examples:
        return False
    return spec._replace(shape=spec.shape and (None, *spec.shape[1:])).fits(axis_first(shape, axis))
