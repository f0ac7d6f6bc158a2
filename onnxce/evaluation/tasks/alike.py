"""Whether the models want the same data. It is prepared once, so one that wants another would get wrong figures."""

from collections.abc import Iterator
from itertools import combinations

from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.tasks.naming import stated_classes
from onnxce.evaluation.tasks.task import Setup
from onnxce.findings import Finding, report


def require_alike(setup: Setup, side: SideFiles, has_given_classes: bool = False) -> None:
    """Classes that the user gave stand for all models, so those may then have names of their own."""
    report(*_other_classes(setup, has_given_classes), *_other_side_files(setup, side))


def _other_classes(setup: Setup, has_given_classes: bool) -> Iterator[Finding]:
    stated = {model: stated_classes(model) for model in sorted(setup.models, key=lambda model: model.index)}
    named = {whose: classes for whose, classes in stated.items() if classes and not classes.are_placeholders}
    for (earlier, ours), (model, theirs) in combinations(named.items(), 2):
        first, whose = earlier.name, model.name
        one, other = ([each.spellings(place) for place in range(len(each.names))] for each in (ours, theirs))
        odd = [pair for pair in zip(one, other, strict=False) if pair[0].isdisjoint(pair[1])]
        is_reordered = any(not spelt.isdisjoint(set().union(*other)) for spelt, _ in odd)
        are_of_one_type = type(ours.names[0]) is type(theirs.names[0])  # Numbers say nothing against names.
        if is_reordered:
            message = f"{whose} has its classes in another order than {first}, and cannot be compared: {theirs}; {ours}"
        elif odd and are_of_one_type and not has_given_classes:
            message = f"{whose} has other classes than {first}: {theirs}; {ours}; if they are the same, give --classes"
        else:
            continue
        yield Finding("other_classes", "wrong", message, model.index)


def _other_side_files(setup: Setup, side: SideFiles) -> Iterator[Finding]:
    for model in setup.models:
        whose = model.name
        for kind, theirs, ours in side.others_beside(model.notes) if not model.role.is_sole_subject else ():
            message = f"{whose} has another {kind}, {theirs}, than {ours}; name the one for all models with --{kind}"
            yield Finding(f"other_{kind}", "wrong", message, model.index)
