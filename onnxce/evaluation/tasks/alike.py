"""Whether the models want the same data. It is prepared once, so one that wants another would get wrong figures."""

from collections.abc import Iterator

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
    order = sorted(setup.named, key=lambda whose: setup.named[whose] is not setup.model)
    stated = {
        whose: classes for whose in order if len(setup.models) > 1 and (classes := stated_classes(setup.named[whose]))
    }
    names = {whose: [str(name).casefold() for name in classes.names] for whose, classes in stated.items()}
    for first, whose in ((next(iter(names)), whose) for whose in names):
        if names[whose] != names[first] and sorted(names[whose]) == sorted(names[first]):
            yield (
                f"{whose} has its classes in another order than {first}, so they cannot be compared: "
                f"{stated[whose]}, and {stated[first]}"
            )


def _other_side_files(setup: Setup, side: SideFiles) -> Iterator[str]:
    for whose, model in setup.named.items():
        for kind, theirs, ours in side.others_beside(model.notes) if whose != MODEL else ():
            yield f"{whose} has another {kind}, {theirs}, than {ours}; name the one for all models with --{kind}"
