"""The data of a repair: batches at the deployed shape, of which some are kept from the search."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxce.data.batch import Batch
from onnxce.data.collate import mask_of
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.feeding import Fed, Feeding
from onnxce.findings import Findings, note, report
from onnxce.models.missing import first_missing_value

MAX_BYTES = 2**29
_MOST_HELD_OUT = 8


@dataclass(frozen=True, eq=False)
class Sample:
    """One batch, from the example `start` on. `digests` tell its examples from others."""

    inputs: dict[str, Array]
    size: int
    mask: Array | None
    start: int
    digests: Sequence[bytes]
    missing: str | None = None

    def refuse_missing_value(self) -> None:
        """For a batch on which a model gives NaN."""
        if self.missing:
            raise InputError(f"{self.missing}: a missing value, for which the model gives NaN")


@dataclass
class Examples:
    search: list[Sample]
    held_out: list[Sample]

    @property
    def unseen(self) -> int:
        """How many different examples are held out that the search does not have too."""
        seen = {digest for sample in self.search for digest in sample.digests}
        return len({digest for sample in self.held_out for digest in sample.digests} - seen)

    def give_to_search(self, sample: Sample) -> None:
        self.held_out.remove(sample)
        self.search.append(sample)


def read_examples(source: Feeding, on_batch: Callable[[], None]) -> Examples:
    """A quarter of the batches are held out, from all over the data. With two, one is left if the other fails."""
    size, length = source.batch_size, source.dataset.length
    if not source.required and length is not None:
        size = max(min(size, length // 4), 1)
    samples, made = list[Sample](), list[Sample]()
    for sample, _, batch in read_samples(source, size, on_batch, is_static=True):
        if not samples and (cut := _padded(batch)) is not None:
            fed = source.fed(cut)
            made.append(Sample(fed.inputs[0], size, fed.mask, sample.start, ()))
        samples.append(sample)
    count = min(max(len(samples) // 4, 2), len(samples) - 1, _MOST_HELD_OUT)
    held_out = [samples[(2 * place + 1) * len(samples) // (2 * count)] for place in range(count)]
    examples = Examples([*made, *(sample for sample in samples if sample not in held_out)], held_out)
    if not examples.unseen:
        found = f"the data has {len({each for sample in samples for each in sample.digests})} different examples"
        needed = f"at a batch size of {size}, a repair needs at least {2 * size}"
        raise InputError(f"{found}; {needed}: a batch to search with, and one of others to confirm with")
    return examples


def read_samples(
    source: Feeding, size: int, on_batch: Callable[[], None], is_static: bool, most: float = math.inf
) -> Iterator[tuple[Sample, Fed, Batch]]:
    """Of at most so many batches, each filled up to the size. A sample has the inputs of the source's last model."""
    if is_static and not source.required:
        note("batch_size", f"the model is repaired for batches of {size:,}; give --batch-size if you deploy another")
    findings, shapes = Findings(), dict[str, tuple[int, ...]]()
    for start, batch in _batches(source, size, most):
        on_batch()
        findings.merge(batch.findings)
        fed = source.fed(filled := batch.filled(size))
        for name, array in fed.inputs[-1].items():
            if array.shape != shapes.setdefault(name, array.shape) and is_static:
                found = (
                    f"{name!r} has shape {shapes[name]} in the first batch, and {array.shape} from example {start:,} on"
                )
                raise InputError(f"{found}; a model is repaired for one shape, so see --length")
        digests = [_digest(batch, at) for at in range(len(batch))]
        yield Sample(fed.inputs[-1], size, fed.mask, start, digests, first_missing_value(batch)), fed, filled
    report(*findings)


def _digest(batch: Batch, example: int) -> bytes:
    """Without its padding, which may differ from batch to batch."""
    rows, mask = (np.asarray(array[example]) for array in batch.inputs.values()), batch.mask
    kept = (row[mask[example]] if mask is not None and row.shape == mask.shape[1:] else row for row in rows)
    return hashlib.sha256(
        b"".join(str(row.tolist()).encode() if row.dtype == object else row.tobytes() for row in kept)
    ).digest()


def _padded(batch: Batch) -> Batch | None:
    """With rows of different lengths, if it has none. Running text would leave a model's mask untried."""
    name = batch.with_role("mask")
    if name is None or batch.mask is None or not batch.mask.all() or not (batch.inputs[name] == 1).all():
        return None
    size, length = batch.mask.shape
    mask = mask_of(np.maximum(length * np.arange(size, 0, -1) // (size + 1), 1), length)
    return replace(batch, inputs={**batch.inputs, name: mask.astype(batch.inputs[name].dtype)}, mask=mask)


def _batches(source: Feeding, size: int, most: float) -> Iterator[tuple[int, Batch]]:
    """All of them, or as many as fit in memory: evenly spaced, or else an iterable's first."""
    data = source.dataset
    if (first := data.batch(0, size)) is None:
        return
    most = min(max(MAX_BYTES // max(sum(array.nbytes for array in first.filled(size).inputs.values()), 1), 2), most)
    step = max(sum(math.ceil(each.length / size) for each in data.sources) / most, 1) if data.length else 1
    start = taken = 0
    for shard in (each for each in data.shards(size) if each.number % step < 1):
        start = shard.examples.start + sum(each.length for each in data.sources[: shard.file])
        for batch in shard.batches(size, data.tables):
            if (taken := taken + 1) > most:
                break
            yield start, batch
            start += len(batch)
        if taken > most:
            break
    if step > 1 or taken > most:
        note("sampled", f"the data is more than a repair needs or can hold, so it takes {min(taken, most):,} batches")
