"""Opening the models of a run, as a list with the baseline first, and what follows from that list."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from itertools import combinations
from typing import Any

from onnxce.data.batch import Batch
from onnxce.data.dataset import Dataset
from onnxce.data.model_folder import ModelFolder
from onnxce.data.spec import Signature
from onnxce.errors import flag_of
from onnxce.evaluation.options import Options, refuse_comparing_with_itself
from onnxce.findings import Finding, note, stop
from onnxce.graph.model_files import ModelLike
from onnxce.graph.own_options import own_options
from onnxce.loss import Loss, describe_options
from onnxce.models.folders import needs_encoder
from onnxce.models.model import Model, ModelFile, Role

Openable = ModelLike | ModelFile
Sources = Mapping[Role, Openable]

_BASELINE = Role(0, "the baseline", is_baseline=True, is_primary=False)


def one_model(source: Openable, options: Options) -> Sources:
    """With its baseline, if the options name one."""
    has_baseline = options.baseline is not None or options.baseline_provider is not None
    if has_baseline and options.baseline is None and options.other_provider is None:
        refuse_comparing_with_itself(options.providers[0])
    sources = {Role(int(has_baseline), "the model", is_baseline=False, is_primary=True): source}
    return sources if options.baseline is None else sources | {_BASELINE: options.baseline}


def with_candidates(baseline: Openable, candidates: Mapping[str, Openable]) -> Sources:
    """`candidates` go by what messages are to call them."""
    roles = (Role(index, name, is_baseline=False, is_primary=False) for index, name in enumerate(candidates, 1))
    return {role: candidates[role.name] for role in roles} | {_BASELINE._replace(is_primary=True): baseline}


def open_models(
    sources: Sources, options: Options, loss: Loss, batch_axis: int | None = None, with_encoder: bool = False
) -> list[Model]:
    """`with_encoder` joins a decoder's file to the encoder beside it."""
    files = {}
    for role, source in sources.items():
        with role.blamed():
            files[role] = source if isinstance(source, ModelFile) else ModelFile(source)
            if with_encoder and files[role].path and needs_encoder(files[role].parsed):
                files[role] = ModelFile(str(files[role].path), with_encoder=True)
    loss = _with_own_options(files, options, loss)
    models = []
    for role, file in files.items():
        provider = options.all_providers[-1 if role.is_baseline else 0]
        with role.blamed():
            models.append(Model(file, role, provider, loss, _logits_name(role, options), batch_axis, options.length))
    return sorted(models, key=lambda model: model.index)


def _logits_name(role: Role, options: Options) -> str | None:
    return (options.baseline_logits or options.logits) if role.is_baseline else options.logits


def _with_own_options(files: Mapping[Role, ModelFile], options: Options, loss: Loss) -> Loss:
    """All models are held to one loss, so those that have one of their own must agree on it."""
    agreed: dict[str, Any] | None = None
    for role, file in files.items():
        with role.blamed():
            own = own_options(file.parsed, _logits_name(role, options), loss, role.logits_flag, role.name)
        if own is None:
            continue
        if agreed is None:
            agreed = own
            if own:
                note("own_loss", f"the options of {role.name}'s own loss are kept: {describe_options(own)}", role.index)
        for key in own | agreed:
            if own.get(key) != agreed.get(key):
                stop("own_loss", f"the models' own losses differ in their {key}; choose with {flag_of(key)}")
    return loss.with_defaults(**agreed or {})


def primary_first(models: Sequence[Model]) -> list[Model]:
    """Each model once, beginning with the one that says how the data is read."""
    return sorted((model for model in models if not model.is_copy), key=lambda model: not model.role.is_primary)


def settled(models: Sequence[Model], first_batch: Callable[[], Batch | None], batch_size: int) -> list[Model]:
    """The models, with what their graphs leave open answered by the data's first batch."""
    batch = first_batch() if any(model.needs_a_batch for model in models) else None
    if batch is None:
        return list(models)
    is_beside_float = any(model.feeder.takes_floats for model in models)
    copies = []
    for model in primary_first(models):
        with model.role.blamed():
            copies.append(model.settled(batch, is_beside_float, batch_size))
    return sorted(copies, key=lambda model: model.index)


def signatures_of(models: Sequence[Model]) -> list[Signature]:
    return [model.signature for model in primary_first(models)]


def folder_of(models: Sequence[Model]) -> ModelFolder:
    """Where a tokenizer and its like are sought. In a comparison, a candidate's serve if the baseline has none."""
    primary, *others = primary_first(models)
    return primary.signature.folder.joined(each.signature.folder for each in others if primary.role.is_baseline)


def with_baseline(models: Sequence[Model], options: Options) -> list[Model]:
    """Without a baseline, `baseline_provider` runs the model itself as one."""
    if options.other_provider is None or options.baseline is not None:
        return list(models)
    baseline = copy(models[0])
    baseline.role = _BASELINE
    baseline.provider = options.other_provider
    baseline.is_copy = True
    return [baseline, *models]


def unlike_models(models: Sequence[Model], data: Dataset) -> Iterator[Finding]:
    given = data.spec.labels.names
    yield from _other_classes(models, are_given=given is not None and given.origin == "--classes")
    for model in models:
        others = () if model.role.is_sole_subject else data.assets.others_beside(model.signature.folder)
        for kind, theirs, ours in others:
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
