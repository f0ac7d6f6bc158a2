"""Which columns of a table feed which inputs of a model."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxce.errors import InputError, brief, match_name
from onnxce.evaluation.data.batches import with_role
from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.images import ImageFiles
from onnxce.evaluation.data.sequences import ROLES, roles_of
from onnxce.findings import Finding
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec

Specs = Mapping[str, TensorSpec]

_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")  # What pandas adds when it saves a table.


@dataclass
class Plan:
    """`fed` has the columns of each input that is read, and `text` those that are tokenised.

    The other inputs follow from the tokens by their `roles`. `findings` say what was taken where no name settled it.
    `in_order` are the columns that feed a matrix by their order alone.
    `spare_mask` is the data's mask where the model takes none; it still says which labels are padding.
    """

    specs: dict[str, TensorSpec] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    fed: dict[str, list[Column]] = field(default_factory=dict)
    text: list[Column] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    in_order: tuple[str, ...] = ()
    spare_mask: Column | None = None

    @property
    def made(self) -> list[str]:
        return [name for name in self.specs if name not in self.fed]

    @property
    def columns(self) -> list[Column]:
        return [*(column for columns in self.fed.values() for column in columns), *self.text]

    def with_role(self, role: str) -> str | None:
        return with_role(self.roles, role)


def split_names(asked: Iterable[str], available: Sequence[str], purpose: str) -> list[str]:
    """Commas part several names, unless a column has them in its own."""
    known = {str(name).strip().casefold() for name in available}
    names = [part for each in asked for part in ([each] if each.strip().casefold() in known else each.split(","))]
    found = [match_name(available, [name], purpose.format(name.strip())) for name in names]
    if repeated := [name for name, count in Counter(found).items() if count > 1]:
        raise InputError(f"{purpose.format(repeated[0])} is named twice")
    return found


def plan_inputs(
    models: Sequence[Specs],
    available: Sequence[str],
    labels: Sequence[str],
    asked: Sequence[str],
    open: Callable[[str], Column],
    label_shape: tuple[int, ...],
) -> Plan:
    """`available` are all the columns, and `asked` those of `--column`. `label_shape` is that of hard labels."""
    plan, chosen = Plan(), split_names(asked, available, "the column {!r} (see --column)")
    if clash := [name for name in chosen if name in labels]:
        raise InputError(f"the column {clash[0]!r} holds the labels, so it cannot be an input too")
    for specs in models:
        _add(plan, specs, available, labels, chosen, open)
        # A lone input of integers may be pixels or counts, which are neither padded nor masked.
        roles = roles_of(specs)
        tokens = with_role(roles, "tokens") or ""
        is_labelled = len(label_shape) == 2 and tokens in plan.fed and plan.fed[tokens][0].stored.shape == label_shape
        if plan.text or len(roles) > 1 or tokens.lower() == "input_ids" or is_labelled:
            plan.roles = roles | plan.roles
    if plan.with_role("tokens") in plan.fed and plan.with_role("mask") is None:
        masks = (name for name in available if ROLES.get(str(name).strip().lower()) == "mask")
        plan.spare_mask = next(map(open, masks), None)
    return plan


def _add(
    plan: Plan,
    specs: Specs,
    available: Sequence[str],
    labels: Sequence[str],
    chosen: Sequence[str],
    open: Callable[[str], Column],
) -> None:
    roles = roles_of(specs)
    tokens = with_role(roles, "tokens")
    needed = [name for name in specs if tokens is None or roles.get(name, "tokens") == "tokens"]
    found = {name: column for name in specs if (column := _named(available, name)) is not None}
    if len(needed) == 1 and (chosen or needed[0] not in found):
        (name,), taken = needed, {*labels, *found.values()}
        others = chosen or [each for each in available if each not in taken and not _INDEX.fullmatch(str(each))]
        if tokens is not None and (text := _text(others, bool(chosen), specs[name], open)):
            plan.text, found = plan.text or text, {}
            taken_as_text = " and ".join(repr(column.name) for column in text)
            if not chosen:
                plan.findings.append(
                    Finding("columns", "note", f"the text is the column {taken_as_text}; --column chooses")
                )
        else:
            found.pop(name, None)
            plan.fed.setdefault(name, _lone(name, specs[name], others, open))
            if not (chosen or isinstance(plan.fed[name][0].stored, ImageFiles)):
                taken_as_input = brief(others[0] if len(others) == 1 else list(others))
                plan.findings.append(Finding("columns", "note", f"the input {name!r} is {taken_as_input}"))
                plan.in_order = tuple(others) if len(others) > 1 else ()
    elif chosen:
        raise InputError(f"column {chosen[0]!r} was given, but the model's inputs {needed} go by name")
    else:
        for name in (name for name in needed if name not in found):
            match_name(available, [name], f"the model's input {name!r}")
    plan.fed = {name: [open(column)] for name, column in found.items()} | plan.fed
    plan.specs = dict(specs) | plan.specs


def _named(available: Sequence[str], name: str) -> str | None:
    """Converters write `petal length (cm)` as `petal_length__cm_`."""
    spelt = [each for each in available if _spelling(each) == _spelling(name)]
    return spelt[0] if len(spelt) == 1 else match_name(spelt, [name], f"the model's input {name!r}") if spelt else None


def _spelling(name: object) -> str:
    return re.sub(r"\W", "_", str(name).strip().casefold())


def _text(others: Sequence[str], are_chosen: bool, spec: TensorSpec, open: Callable[[str], Column]) -> list[Column]:
    """The column, or pair of columns, to tokenise; none if they may as well be numbers for the input itself."""
    named = [each for each in others if _spelling(each) == "text" and not are_chosen]
    names = named + [each for each in others if _spelling(each) == "text_pair"] if named else list(others)
    width = fixed(spec.shape[1]) if spec.shape and len(spec.shape) > 1 else None
    if not 0 < len(names) <= 1 + bool(are_chosen or named) or (width == len(names) and not named):
        return []
    columns = list(map(open, names))
    is_text = all(each.has_cells and len(each.stored.shape) == 1 for each in columns)
    return columns if is_text and not isinstance(columns[0].stored, ImageFiles) else []


def _lone(name: str, spec: TensorSpec, others: Sequence[str], open: Callable[[str], Column]) -> list[Column]:
    """One array, or columns of single values whose number fits."""
    sizes = [None] if spec.shape is None else [fixed(size) for size in spec.shape[1:]]
    width = None if None in sizes else math.prod(filter(None, sizes))
    if len(others) == 1 and (len(open(others[0]).stored.shape) > 1 or isinstance(open(others[0]).stored, ImageFiles)):
        return [open(others[0])]
    fits = len(others) == width or (sizes == [None] and len(others) > 1 and name.lower() != "input_ids")
    if fits and all(len(open(each).stored.shape) == 1 for each in others):
        return list(map(open, others))
    raise InputError(
        f"there is nothing for the model's input {name!r}"
        + (f", which takes {width:,} values; " if width else "; ")
        + f"beside the labels it has {len(others):,} columns, {brief(list(others[:20]))}; --column chooses"
    )
