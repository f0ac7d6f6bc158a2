"""Whether the models want the same data. It is prepared once, so one that wants another would get wrong figures."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from onnxce.data.dataset import Dataset
from onnxce.findings import Finding
from onnxce.models.model import Model


def unlike_models(models: Sequence[Model], data: Dataset) -> Iterator[Finding]:
    given = data.spec.labels.names
    yield from _other_classes(models, are_given=given is not None and given.origin == "--classes")
    for model in models:
        for kind, theirs, ours in (
            () if model.role.is_sole_subject else data.assets.others_beside(model.signature.folder)
        ):
            found = f"{model.name} has another {kind}, {theirs}, than {ours}"
            yield model.finding(f"other_{kind}", "wrong", f"{found}; name the one for all models with --{kind}")


def _other_classes(models: Sequence[Model], are_given: bool) -> Iterator[Finding]:
    """Classes that the user gave stand for all models, so those may then have names of their own."""
    stated = {model: model.signature.stated_classes for model in models}
    named = {model: classes for model, classes in stated.items() if classes and not classes.are_placeholders}
    for (first, ours), (model, theirs) in combinations(named.items(), 2):
        one, other = ([each.spellings(place) for place in range(len(each.names))] for each in (ours, theirs))
        odd = [own for own, its in zip(one, other, strict=False) if own.isdisjoint(its)]
        if not set().union(*odd).isdisjoint(set().union(*other)):
            found = f"{model.name} has its classes in another order than {first.name}, and cannot be compared"
            yield model.finding("other_classes", "wrong", f"{found}: {theirs}; {ours}")
        elif odd and ours.are_names == theirs.are_names and not are_given:  # Numbers say nothing against names.
            found = f"{model.name} has other classes than {first.name}: {theirs}; {ours}"
            yield model.finding("other_classes", "wrong", f"{found}; if they are the same, give --classes")
