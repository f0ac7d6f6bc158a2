"""Running a batch's windows side by side on the CPU.

Many of a transformer's operators use one core, and one window's attention fits in the cache. So a
window on each core is quicker than a batch across all of them, and takes a fraction of the memory.
"""

import math
import os
from dataclasses import replace
from typing import NamedTuple

from onnxce.runtime.providers import Provider

_LEAST_TOKENS_A_LANE = 512


class Lanes(NamedTuple):
    """`threads` each run `examples` at a time, on one session that is started as `provider` says."""

    threads: int
    examples: int
    provider: Provider


def plan_lanes(provider: Provider, batch_size: int, context: int | None, can_split: bool) -> Lanes:
    """`context` is None for data other than text. `can_split` says that examples do not affect each other."""
    if provider.short_name != "cpu" or context is None or not can_split:
        return Lanes(1, batch_size, provider)
    examples = math.ceil(_LEAST_TOKENS_A_LANE / context)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = provider.threads or usable or 1
    count = min(cores, batch_size // examples)
    if count < 1:
        return Lanes(1, batch_size, provider)
    # The cores that no lane takes form the session's pool, in which the calling thread counts too.
    return Lanes(count, examples, replace(provider, threads=cores - count + 1))
