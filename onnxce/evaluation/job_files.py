"""The files that a job reads and writes, and the fingerprint by which a checkpoint knows the job."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxce.errors import InputError
from onnxce.evaluation.checkpoint import digest_files
from onnxce.evaluation.job import Job
from onnxce.evaluation.options import Options
from onnxce.evaluation.saved_rows import spool_path
from onnxce.evaluation.tables import files_of
from onnxce.evaluation.windows import WindowFormat
from onnxce.files import check_outputs
from onnxce.graph.model_files import ModelLike, files_of_model


def require_files(options: Options, *things: object) -> None:
    """Only files can be sent to workers, or recognised again after an interruption."""
    needed = options.is_spread or options.checkpoint is not None
    if needed and any(not isinstance(thing, str | Path | None) for thing in things):
        raise InputError("workers and checkpoints need the model and the data as files, not as objects in memory")


def input_files(models: Sequence[ModelLike | None], sources: Sequence[Any]) -> list[Path]:
    files = [file for model in models if model is not None for file in files_of_model(model)]
    return files + [file for source in sources if isinstance(source, Path) for file in files_of(source)]


def check_output_files(job: Job, options: Options, sources: Sequence[Any]) -> None:
    outputs = [options.save_rows, options.checkpoint]
    if options.save_rows is not None and Path(options.save_rows).suffix.lower() != ".npy":
        raise InputError(f"rows are saved as a NumPy array, so the name must end in .npy, not {options.save_rows}")
    if options.save_rows is not None and options.checkpoint is not None:
        outputs.append(spool_path(Path(options.checkpoint)))
    if any(outputs):
        check_outputs(outputs, [*input_files([job.model, job.baseline], sources), *_tokenizer_files(job)])


def _tokenizer_files(job: Job) -> list[Path]:
    return [job.format.tokenizer] if isinstance(job.format, WindowFormat) and job.format.tokenizer else []


def fingerprint(job: Job, sources: Sequence[Path], shard_size: int) -> dict[str, Any]:
    """All that decides the totals. Workers, devices and paths do not."""
    provider, scoring = job.providers[0], job.scoring
    loss = asdict(scoring.loss)
    loss["weight"] = loss["weight"] and hashlib.sha256(repr(loss["weight"]).encode()).hexdigest()
    format = {key: value for key, value in asdict(job.format).items() if key != "tokenizer"}
    return {
        "model": digest_files(input_files([job.model], [])),
        "baseline": digest_files(input_files([job.baseline], [])),
        "data": [digest_files(files_of(source)) for source in sources],
        "array names": [[file.name for file in files_of(source)] for source in sources if source.is_dir()],
        "tokenizer": digest_files(_tokenizer_files(job)),
        "provider": [
            provider.short_name,
            {str(k): str(v) for k, v in provider.options.items()},
            provider.allow_fallback,
        ],
        "target": scoring.target.model_dump(exclude={"description", "evidence"}, exclude_defaults=True),
        "logits": [scoring.logits, scoring.baseline_logits],
        "fuse": scoring.fuse,
        "top_k": scoring.top_k,
        "batch_size": job.batch_size,
        "shard size": shard_size,
        "save_rows": job.keep_rows,
        **loss,
        **format,
    }
