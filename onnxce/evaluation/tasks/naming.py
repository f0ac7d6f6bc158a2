"""Which classes an evaluation has, and their names in its result."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from onnxce.errors import InputError
from onnxce.evaluation.data.classes import Classes, ClassesLike
from onnxce.evaluation.data.tables import Table, TableFormat
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.result import Result
from onnxce.evaluation.tasks.task import Setup
from onnxce.findings import note, stop
from onnxce.graph.builder import fixed

# For each key of a record that holds a class's number, the key of its name.
_NAME_KEYS = {
    "class": "name",
    "label": "label_name",
    "prediction": "prediction_name",
    "baseline_prediction": "baseline_prediction_name",
}


def classes_of(setup: Setup, given: ClassesLike | None) -> Classes | None:
    """A quantised copy often lies apart from its original's files, so the baseline's classes serve too."""
    if given is not None:
        classes = Classes.given(given)
        wanted = label_count(setup) or 2
        if setup.scoring.loss.binary and len(classes.names) != wanted:
            raise InputError(f"with --binary, this model needs {wanted} names in --classes, not {len(classes.names)}")
        return classes
    return next(filter(None, map(stated_classes, setup.models)), None)


def stated_classes(model: Model) -> Classes | None:
    return Classes.stated(model.class_labels, "the model") if model.class_labels else Classes.beside(model.notes)


def label_count(setup: Setup) -> int | None:
    """Of a model that answers several yes-or-no questions about each example."""
    shape = setup.model.declared_logits or ()
    count = fixed(shape[1]) if setup.scoring.loss.binary and len(shape) == 2 else None
    return None if count == 1 else count


def are_many_labels(setup: Setup, shape: tuple[int, ...]) -> bool:
    """Of binary labels, for a model that does not declare their number. A size that its input has too is a length."""
    model, width = setup.model, [*(setup.model.declared_logits or ()), None, None][1]
    free = [
        size
        for spec in model.feeder.data_specs.values()
        for size in (spec.shape or (None, None))[1:]
        if not fixed(size)
    ]
    return len(shape) == 2 and shape[1] > 1 and (not free or (width is not None and width not in free))


def by_value_or_by_place(format: TableFormat, tables: Callable[[TableFormat], Iterable[Table]]) -> TableFormat:
    """Labels are the values that the model has for its classes, unless they can only be those classes' places."""
    labels, classes = format.labels, format.labels.classes
    if classes is not None and classes.origin != "the model" and not (labels.soft_label or labels.offset):
        _refuse_numbers_as_names(classes, tables(format))
    if classes is None or not labels.by_value or labels.offset or classes.origin != "the model":
        return format
    values, places = [int(name) for name in classes.names], range(len(classes.names))
    if all(table.labels.fit(values) for table in tables(format)):
        return format
    if not all(table.labels.fit(places) for table in tables(format)):
        return format
    note("classes", f"the labels are not {classes}, so they are taken as their places, from 0")
    return replace(format, labels=replace(labels, classes=replace(classes, are_values=False)))


def _refuse_numbers_as_names(classes: Classes, tables: Iterable[Table]) -> None:
    """In id2label, a number is the class's place; but whoever saved the data may have meant its name."""
    numbered = Classes.stated(classes.names, classes.origin) if classes.has_numbers_as_names else None
    if numbered is None or not numbered.are_values:
        return
    values = [int(name) for name in numbered.names]
    if all(table.labels.fit(values) and not table.labels.has_used_names for table in tables):
        places = ",".join(map(str, range(min(len(values), 3)))) + ",…" * (len(values) > 3)
        stop("classes", f"the labels may be names or places among {classes}; list those in --classes, or give {places}")


def name_classes(result: Result) -> None:
    """Beside each class's number."""
    names, labels = result.get("classes"), result.get("per_label")
    for record in (*result.get("worst_rows", ()), *result.get("disagreements", ())) if labels else ():
        record["position_name"] = result["per_label"][record["position"][0]]["name"]
    for key in ("per_class", "confusion", "worst_rows", "disagreements") if names else ():
        for record in (each for each in result.get(key) or () if isinstance(each, dict)):
            record |= {
                named: str(result["classes"][record[number]])
                for number, named in _NAME_KEYS.items()
                if number in record
            }
