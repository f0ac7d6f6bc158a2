"""Which columns of a table feed which inputs, and along which axis they have their examples."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnxce.data.collate import ROLES, roles_of, with_role
from onnxce.data.readers.images import is_image
from onnxce.data.spec import InputSpec, Signature, Specs
from onnxce.data.table import Table
from onnxce.errors import InputError, brief, match_name, repeated_in
from onnxce.findings import Findings, stop
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec, axis_first

_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")  # pandas' index, after a second tool has saved the table.
_TRIED_ROWS = 4  # The first may be empty.


def find_columns(table: Table, asked: Iterable[str], purpose: str) -> tuple[str, ...]:
    """Commas part several names, unless a column has them in its own."""
    known = defaultdict(list)
    for name in table.names:
        known[str(name).strip().casefold()].append(name)
    names = [part for each in asked for part in ([each] if each.strip().casefold() in known else each.split(","))]
    found = tuple(
        match_name(known.get(name.strip().casefold(), table.names), [name], purpose.format(name.strip()))
        for name in names
    )
    if repeated := repeated_in(found):
        raise InputError(f"{purpose.format(repeated[0])} is named twice")
    return found


def mask_column(table: Table) -> str | None:
    return next((name for name in table.names if ROLES.get(str(name).strip().lower()) == "mask"), None)


def infer_inputs(
    table: Table,
    models: Sequence[Signature],
    labels: Sequence[str],
    asked: Sequence[str],
    label_shape: tuple[int, ...],
    findings: Findings,
) -> InputSpec:
    """`asked` are the columns of `--column`, and `label_shape` is that of hard labels. Earlier models decide first."""
    chosen = find_columns(table, asked, "the column {!r} (see --column)")
    if clash := [name for name in chosen if name in labels]:
        raise InputError(f"the column {clash[0]!r} holds the labels, so it cannot be an input too")
    spec = InputSpec(spellings=models[0].spellings)
    for model in models:
        own = _inputs_of_one(table, model.inputs, labels, chosen, findings)
        columns, text = {**own.columns, **spec.columns}, spec.text or own.text
        # A lone input of integers may be pixels or counts, which are neither padded nor masked.
        roles = roles_of(model.inputs)
        tokens = with_role(roles, "tokens") or ""
        shape = table.column(columns[tokens][0]).stored.shape if tokens in columns else ()
        has_token_labels = len(shape) == 2 and shape == label_shape
        are_tokens = text or len(roles) > 1 or tokens.lower() == "input_ids" or has_token_labels
        spec = replace(
            spec,
            tensors={**model.inputs, **spec.tensors},
            columns=columns,
            text=text,
            are_words=holds_words(table, text),
            image=spec.image or own.image,
            roles={**roles, **spec.roles} if are_tokens else spec.roles,
            by_order=spec.by_order or own.by_order,
        )
    if spec.column_with("tokens") is not None and with_role(spec.roles, "mask") is None:
        return replace(spec, mask_column=mask_column(table))
    return spec


def _inputs_of_one(
    table: Table, specs: Specs, labels: Sequence[str], chosen: Sequence[str], findings: Findings
) -> InputSpec:
    """Inputs go by name. A model that needs just one takes the other columns, as its text or its matrix."""
    roles = roles_of(specs)
    takes_tokens = "tokens" in roles.values()
    needed = [name for name in specs if not takes_tokens or roles.get(name, "tokens") == "tokens"]
    spelt = defaultdict(list)
    for column in table.names:
        spelt[_spelling(column)].append(column)
    found = {name: _named(spelt[_spelling(name)], name) for name in specs if _spelling(name) in spelt}
    by_name = {name: (column,) for name, column in found.items()}
    taken = {*labels, *found.values(), *table.auxiliary}
    others = tuple(chosen or (each for each in table.names if each not in taken and not _INDEX.fullmatch(str(each))))
    if len(needed) == 1 and (image := _image_column(table, chosen or by_name.get(needed[0], others), specs[needed[0]])):
        return InputSpec(columns=by_name | {needed[0]: (image,)}, image=image)
    if len(needed) != 1 or (needed[0] in found and not chosen):
        if chosen:
            raise InputError(f"column {chosen[0]!r} was given, but the model's inputs {needed} go by name")
        for name in needed:
            if name not in found:
                match_name(table.names, [name], f"the model's input {name!r}")
        return InputSpec(columns=by_name)

    (name,) = needed
    if takes_tokens and (text := _text_columns(table, others, bool(chosen), specs[name])):
        if not chosen:
            findings.add("columns", "note", f"the text is the column {' and '.join(map(repr, text))}; --column chooses")
        return InputSpec(text=text)
    _require_fit(table, others, name, specs[name])
    if chosen:
        return InputSpec(columns=by_name | {name: others})
    findings.add("columns", "note", f"the input {name!r} is {brief(others[0] if len(others) == 1 else list(others))}")
    return InputSpec(columns=by_name | {name: others}, by_order=others if len(others) > 1 else ())


def _named(spelt_alike: Sequence[str], name: str) -> str:
    return spelt_alike[0] if len(spelt_alike) == 1 else match_name(spelt_alike, [name], f"the model's input {name!r}")


def _spelling(name: object) -> str:
    """Converters write `petal length (cm)` as `petal_length__cm_`."""
    return re.sub(r"\W", "_", str(name).strip().casefold())


def _image_column(table: Table, names: Sequence[str], tensor: TensorSpec) -> str | None:
    """Images come before their paths, since a data set may have both."""
    if tensor.is_text or (tensor.shape is not None and len(tensor.shape) != 4):
        return None
    columns = [each for each in map(table.column, names) if each.has_cells and len(each.stored.shape) == 1]
    tried = min([_TRIED_ROWS, *(each.stored.shape[0] for each in columns)])
    cells = {each.name: cell for each in columns if tried for cell in each.stored.rows(0, tried) if is_image(cell)}
    images = [name for name in cells if not isinstance(cells[name], str)] or list(cells)
    if len(images) > 1:
        raise InputError(f"the columns {brief(images)} all hold images; --column chooses")
    return images[0] if images else None


def _text_columns(table: Table, others: Sequence[str], are_chosen: bool, tensor: TensorSpec) -> tuple[str, ...]:
    """The column, or pair of columns, to tokenise; none if they may as well be numbers for the input itself."""
    named = [each for each in others if _spelling(each) == "text" and not are_chosen]
    names = named + [each for each in others if _spelling(each) == "text_pair"] if named else list(others)
    asking = [each for role in ("question", "context") for each in others if _spelling(each) == role]
    if len(asking) == 2 and not (named or are_chosen):
        names = named = asking
    width = fixed(tensor.shape[1]) if tensor.shape and len(tensor.shape) > 1 else None
    most = 2 if are_chosen or named else 1
    if not 0 < len(names) <= most or (width == len(names) and not named):
        return ()
    columns = list(map(table.column, names))
    is_text = all(each.has_cells and len(each.stored.shape) == 1 for each in columns)
    return tuple(names) if (is_text or holds_words(table, names)) and not table.is_folder else ()


def holds_words(table: Table, names: Sequence[str]) -> bool:
    """Whether this is one column, with a list of words in each row."""
    if len(names) != 1 or not (column := table.column(names[0])).has_cells or len(column.stored.shape) != 2:
        return False
    return 0 not in column.stored.shape and isinstance(column.stored.rows(0, 1)[0][0], str)


def _require_fit(table: Table, columns: Sequence[str], name: str, tensor: TensorSpec) -> None:
    """An input takes one array, or columns of single values whose number fits."""
    if len(columns) == 1 and len(table.column(columns[0]).stored.shape) > 1:
        return
    sizes = [None] if tensor.shape is None else [fixed(size) for size in tensor.shape[1:]]
    width = None if None in sizes else math.prod(filter(None, sizes))
    fits = len(columns) == width or (sizes == [None] and len(columns) > 1 and name.lower() != "input_ids")
    if not fits or any(len(table.column(each).stored.shape) != 1 for each in columns):
        takes = f", which takes {width:,} values" if width else ""
        has = f"beside the labels it has {len(columns):,} columns, {brief(list(columns[:20]))}"
        raise InputError(f"there is nothing for the model's input {name!r}{takes}; {has}; --column chooses")


def infer_axes(
    table: Table, model: Signature, inputs: InputSpec, labels: Sequence[str], as_model: bool | None, findings: Findings
) -> dict[str, int]:
    """The axis of the examples in each array, where the model does not take its batch first.

    `as_model` says whether arrays were saved as the model takes them, once a flag or earlier data has settled that.
    """
    axes = {name: axis for name, axis in model.batch_axes.items() if name in inputs.columns}
    if not axes:
        return {}
    name, axis = next(iter(axes.items()))
    given = table.column(inputs.columns[name][0]).stored.shape
    label_shape = table.column(labels[0]).stored.shape if labels else given[axis : axis + 1]
    if not label_shape:
        return {}
    label_axis = model.logits_batch_axis if len(label_shape) > model.logits_batch_axis else 0

    def fits(name: str, axis: int, examples: int) -> bool:
        column, tensor = table.column(inputs.columns[name][0]), inputs.tensors[name]
        shape = column.stored.shape
        if column.has_cells or column.stored.may_vary or len(shape) <= axis or shape[axis] != examples:
            return False
        return tensor._replace(shape=tensor.shape and (None, *tensor.shape[1:])).fits(axis_first(shape, axis))

    fits_as_model = all(fits(name, axis, label_shape[label_axis]) for name, axis in axes.items())
    taken = f"the model takes the batch of {name!r} on axis {axis}"
    if table.has_rows:
        as_model = False
    elif as_model and not fits_as_model:
        shapes = f"{name!r} has shape {given} and the labels {label_shape}"
        raise InputError(f"{shapes}, so the examples are not on axis {axis}")
    elif as_model is None and fits_as_model and labels and all(fits(name, 0, label_shape[0]) for name in axes):
        remedy = f"say where the data has its examples, with --batch-axis 0 or --batch-axis {axis}"
        stop("batch_axis", f"{taken}, and an array of shape {given} fits both ways; {remedy}")
    elif as_model is None:
        as_model = fits_as_model
    findings.add("batch_axis", "note", f"{taken}; the data's examples are read along axis {axis if as_model else 0}")
    found = {inputs.columns[name][0]: axis for name, axis in axes.items()} | dict.fromkeys(labels, label_axis)
    return found if as_model else dict.fromkeys(found, 0)
