"""The examples that a search measures, and those that are kept from it to confirm its result."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.feeding import Feeding
from onnxce.findings import note
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.repairing.examples import Sample, read_samples

_MOST_EXAMPLES, _MOST_TOKENS, _LEAST_TOKENS = 1024, 2**14, 512
# A few close calls make most of a classifier's KL, and fewer examples would often miss them all.
_LEAST_EXAMPLES, _LEAST_WINDOWS = 32, 4
_BATCH_SIZE, _SEARCH_SHARE, _PLENTY = 8, 0.4, 16

# For each, the baseline's inputs, and a mask of the examples or tokens that count.
Batches = dict[Sample, tuple[Mapping[str, Array], Array]]


@dataclass
class Splits:
    """Each of the `folds` confirms one mix."""

    batches: Batches
    search: list[Sample]
    folds: list[list[Sample]]
    least: int
    most: int
    unit: str

    def count(self, samples: list[Sample]) -> int:
        return sum(int(self.batches[sample][1].any(1).sum()) for sample in samples)


def read_splits(source: Feeding, is_static: bool, on_batch: Callable[[], None]) -> Splits:
    """The source's first model is the baseline. An example that comes again counts only once."""
    windows, size = source.dataset.spec.windows, source.required or min(source.batch_size, _BATCH_SIZE)
    if not source.required and any(node.op_type in PER_BATCH_QUANTISERS for node in source.models[-1].graph):
        size = 1
        note("per_batch", "the model is quantised anew for each batch, so each example runs alone; see --batch-size")
    least, most = _LEAST_EXAMPLES, _MOST_EXAMPLES
    if windows is not None:
        if windows.stride < windows.context:
            found = f"with a stride of {windows.stride}, the windows that confirm would share text with the search's"
            raise InputError(f"{found}; leave out --stride")
        length = windows.usual_length or windows.context
        least = min(max(math.ceil(_LEAST_TOKENS / length), _LEAST_WINDOWS), least)
        most = min(max(_MOST_TOKENS // length, 4 * least), most)
    splits, seen = Splits({}, [], [], least, most, "windows" if windows else "examples"), set[bytes]()
    for sample, fed, batch in read_samples(source, size, on_batch, is_static, max(math.ceil(most / size), 4)):
        is_new = np.zeros((sample.size, 1), bool)
        for place, digest in enumerate(sample.digests):
            is_new[place] = digest not in seen
            seen.add(digest)
        valid = is_new & (batch.valid if windows else True if sample.mask is None else sample.mask)
        if valid.any():
            splits.batches[sample] = fed.inputs[0], valid
    left = random.Random(0).sample(list(splits.batches), len(splits.batches))  # The file may be sorted.
    total = splits.count(left)

    def take(count: float) -> list[Sample]:
        """Never so many that fewer than `least` are left."""
        taken, examples, spare = list[Sample](), 0, splits.count(left) - least
        while left and examples < count and (examples := examples + splits.count(left[-1:])) <= spare:
            taken.append(left.pop())
        return taken

    splits.search = take(max(min(_SEARCH_SHARE * total, most / 4), least))
    if splits.count(splits.search) < max(least - size + 1, 1) or total < 2 * least:
        needed = 2 * size * math.ceil(least / size)
        found = f"the data has {total:,} different {splits.unit}"
        remedy = f"; give {needed * length:,} tokens, or a smaller --context" if windows else ""
        raise InputError(f"{found}, and at least {needed:,} are needed to search and then to confirm{remedy}")
    # The first fold gets most, since a fold that misses the few worst examples looks better than it is.
    unseen, spares = splits.count(left), list[list[Sample]]()
    for enough in 2 * least, _PLENTY * least:
        if unseen >= enough and splits.count(left) >= 2 * max(least, size):
            spares.append(take(max(unseen / 4, least)))
    splits.folds = [left, *(fold for fold in spares if splits.count(fold) >= least)]
    return splits
