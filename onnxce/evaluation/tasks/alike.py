"""Whether the models want the same data. It is prepared once, so one that wants another would get wrong figures."""

from collections.abc import Iterator
from itertools import combinations

from onnxce.errors import InputError, warn
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.model.model_file import MODEL
from onnxce.evaluation.options import Setup
from onnxce.evaluation.tasks.naming import stated_classes


def require_alike(setup: Setup, side: SideFiles) -> None:
    """A verdict must not rest on such figures, so `compare` refuses what an evaluation warns of."""
    for message in (*_classes_in_another_order(setup), *_other_side_files(setup, side)):
        if setup.candidates is not None:
            raise InputError(message)
        warn(message)


def _classes_in_another_order(setup: Setup) -> Iterator[str]:
    """Other names altogether may be the same classes, as LABEL_0 may be."""
    stated = {whose: classes for whose, model in reversed(setup.named.items()) if (classes := stated_classes(model))}
    for (first, ours), (whose, theirs) in combinations(stated.items(), 2):
        one, other = ([str(name).casefold() for name in each.names] for each in (ours, theirs))
        if one != other and sorted(one) == sorted(other):
            yield f"{whose} has its classes in another order than {first}, and cannot be compared: {theirs}; {ours}"


def _other_side_files(setup: Setup, side: SideFiles) -> Iterator[str]:
    for whose, model in setup.named.items():
        for kind, theirs, ours in side.others_beside(model.notes) if whose != MODEL else ():
            yield f"{whose} has another {kind}, {theirs}, than {ours}; name the one for all models with --{kind}"
