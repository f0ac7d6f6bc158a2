"""How a checkpoint knows its job."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxce.data.dataset import Dataset, Source
from onnxce.errors import flag_of
from onnxce.evaluation.opening import primary_first
from onnxce.evaluation.options import Options
from onnxce.loss import WEIGHTS, Loss
from onnxce.models.model import Model
from onnxce.runtime.providers import Provider
from onnxce.targets import is_built_in

SCORING = "way of scoring"
# Entries that no flag sets: they follow from how the files are read and the models scored.
_IMPLIED = (SCORING, "first token", "kind of file", "tokens", "pad token", "first_position", "padded_length")
_WITH_A_VALUE = (
    *("axis", "batch_axis", "batch_size", "context", "convention", "ignore_index", "input_kind", "label"),
    *("label_offset", "label_smoothing", "length", "pad_id", "prompt", "stride", "temperature", "top_k"),
)
_SWITCHES = ("binary", "bos_each_window", "shift", "soft_label")


def fingerprint(models: Sequence[Model], data: Dataset, options: Options) -> dict[str, Any]:
    """All that decides the figures, but for the sizes of batch and shard. Workers, devices and paths do not."""
    primary, target = primary_first(models)[0], options.loaded_target
    digests = [digest(model.file.snapshot.files) for model in models]
    loss = primary.loss.record()
    for name, values in primary.loss.weight_lists.items():
        loss[name] = hashlib.sha256(repr(values).encode()).hexdigest()
    profile = target.model_dump(exclude={"description", "evidence"}, exclude_defaults=True)
    entries = {
        "model": digests[primary.index],
        "baseline": digests[0] if len(models) > 1 else None,
        "candidates": digests[1:] if primary.role.is_baseline else None,
        "data": [digest(source.snapshot.files) for source in data.sources],
        "array names": [_names_in(source) for source in data.sources if source.is_folder],
        "tokenizer": digest(data.assets.used.files),
        "tokenizer setting": data.assets.tokenizer_amendment,
        "provider": _settings(options.providers[0]),
        "baseline_provider": options.other_provider and _settings(options.other_provider),
        "target": target.name if is_built_in(target) else profile,  # A built-in one may change between releases.
        "logits": [options.logits, options.baseline_logits or options.logits],
        SCORING: [_scoring_of(model) for model in primary_first(models)],
        "fuse": options.fuse,
        "length": options.length,
        "top_k": options.top_k,
        "save_rows": options.save_rows is not None,
        "save_predictions": options.save_predictions is not None,
        **loss,
        **data.spec.settings,
    }
    return dict(json.loads(json.dumps(entries)))


def _scoring_of(model: Model) -> dict[str, Any]:
    """What onnxce took, where no flag said."""
    taken = ("logits_name", "input_kind", "factor", "gives_margins", "own_label")
    of_inputs = {"batch_axes": model.signature.batch_axes, "quantised": model.feeder.quantised}
    of_cache = {"frequencies": model.cache.frequencies.tolist()} if model.cache.frequencies.size else {}
    return {key: getattr(model, key) for key in taken} | of_inputs | of_cache


def _names_in(folder: Source) -> list[str] | str:
    """They say what its files are: which arrays, or images of which classes."""
    if folder.images:
        return hashlib.sha256(json.dumps(folder.images).encode()).hexdigest()
    return [Path(file).name for file in folder.snapshot.files]


def _settings(provider: Provider) -> list[Any]:
    return [provider.short_name, provider.text_options, provider.allow_fallback]


def flags_to_resume(changed: Sequence[str], stored: Mapping[str, Any]) -> list[str] | None:
    """Those that give the stored job back, or None if its files differ."""
    flags = []
    for key in changed:
        value = stored.get(key, getattr(Loss, key, None))
        if key == "bos":
            flags.append("--no-bos" if value is None else f"--bos-id {value}")
        elif key in _SWITCHES:
            flags.append(flag_of(key if value else f"no_{key}"))
        elif key in WEIGHTS and value is None:
            flags.append(f"{flag_of(key)} none")
        elif key in _WITH_A_VALUE and value is not None:
            flags.append(f"{flag_of(key)} {shlex.quote(str(value))}")
        elif key not in _IMPLIED and key != "pad_id":
            return None
    return [flag for flag in flags if flag != "--no-bos-each-window" or "--no-bos" not in flags]


def digest(files: Iterable[str]) -> str:
    """Of contents and order, not of paths, so that a job can move to another machine."""
    combined = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()
