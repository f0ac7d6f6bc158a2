"""How many examples go in a batch and in a shard, and how many batches run at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxce.data.dataset import Dataset
from onnxce.data.infer.tables import BATCH_BYTES, labels_per_example
from onnxce.data.spec import DataSpec, TableSpec
from onnxce.errors import InputError
from onnxce.evaluation.opening import primary_first
from onnxce.evaluation.options import Options
from onnxce.findings import note
from onnxce.models.model import Model

_GROWN_LABELS = 2**14  # For a small model, where the cost of each batch in Python would otherwise show.
_BATCHES_A_SHARD = _WINDOWS_A_SHARD = 8
_LEAST_TOKENS_A_THREAD = 512


class Threading(NamedTuple):
    """On the CPU, up to this many `threads` may each run so many `examples` at a time."""

    threads: int
    examples: int


def can_regroup(models: Sequence[Model], options: Options) -> bool:
    """Whether examples give the same figures, and need no other graph, in batches of any size."""
    return not options.is_static and not any(model.fixed_batch_size or model.mixes_examples for model in models)


def required_batch_size(models: Sequence[Model], options: Options) -> int | None:
    """The user's, or else 1 if the figures would depend on it."""
    if options.batch_size is not None or any(model.fixed_batch_size for model in models):
        return options.batch_size
    return 1 if any(model.mixes_examples for model in models) else None


def choose_batch_size(models: Sequence[Model], options: Options, suitable: int) -> int:
    fixed_sizes = [model.fixed_batch_size for model in models]
    size = fixed_or_asked(fixed_sizes, required_batch_size(models, options)) or suitable
    for model in primary_first(models):
        if model.mixes_examples:
            taken = f"its figures are those of batches of {size}" if size > 1 else "each example runs alone"
            found = f"{model.name} is quantised anew for each batch"
            note("per_batch", f"{found}, so {taken}; see --batch-size", model.index)
    return size


def fixed_or_asked(fixed_sizes: Sequence[int | None], asked: int | None) -> int | None:
    fixed = min(filter(None, fixed_sizes), default=None)
    if fixed is not None and asked not in (None, fixed):
        raise InputError(f"the model has a fixed batch size of {fixed}, so batch_size cannot be {asked}")
    return fixed or asked


def suitable_batch_size(models: Sequence[Model], data: Dataset, options: Options) -> int:
    if not data.spec.tables:
        return data.spec.batch_size
    size = data.spec.batch_size
    if can_regroup(models, options) and all(model.is_small and model.width for model in models):
        width = sum(model.width or 0 for model in models)
        size = max(size, min(_grown_batch_size(table, width) for table in data.spec.tables))
    if data.stream is not None:
        return size
    # No more than the data has, since a static target would otherwise run mostly padding.
    return min(size, max(source.length for source in data.sources) or 1)


def _grown_batch_size(table: TableSpec, width: int) -> int:
    if table.inputs.text or table.is_images:  # They are prepared one by one, which a larger batch makes no quicker.
        return 1
    return min(BATCH_BYTES // (max(table.example_bytes, 1) + 4 * width), _GROWN_LABELS // labels_per_example(table))


def shard_size(spec: DataSpec, batch_size: int) -> int:
    return batch_size * (_BATCHES_A_SHARD if spec.windows is None else math.ceil(_WINDOWS_A_SHARD / batch_size))


def threading_for(models: Sequence[Model], data: Dataset, options: Options, batch_size: int) -> Threading:
    if (windows := data.spec.windows) is not None:
        # Many of a transformer's operators use one core, and one window's attention fits in the cache. So a window
        # on each core is quicker than a batch across all of them, and takes a fraction of the memory.
        examples = math.ceil(_LEAST_TOKENS_A_THREAD / (windows.usual_length or windows.context))
        if can_regroup(models, options) and options.is_on_cpu and examples <= batch_size:
            return Threading(batch_size // examples, examples)
    elif options.batch_size is None and all(model.is_small for model in models) and (data.length or 0) > batch_size:
        # Reading and tallying cost as much as a small model. A batch size that the user chose may be all that fits.
        return Threading(2, batch_size)
    return Threading(1, batch_size)
