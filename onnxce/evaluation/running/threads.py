"""Running several batches at once on the CPU, each in a thread of its own."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from onnxce.runtime.providers import Provider

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Threads:
    """`count` threads share one session, which is to be started as `provider` says."""

    def __init__(self, provider: Provider, most: int) -> None:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = provider.threads or usable or 1
        self.count = min(cores, most) if provider.is_cpu else 1
        # The cores that no thread takes form the session's pool, in which the calling thread counts too.
        self.provider = replace(provider, threads=cores - self.count + 1) if self.count > 1 else provider
        self._threads = ThreadPoolExecutor(self.count)

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """In order, and with just one item read ahead of the threads."""
        if self.count == 1:
            yield from map(function, items)
            return
        running: deque[Future[_Result]] = deque()
        for item in items:
            running.append(self._threads.submit(function, item))
            if len(running) > self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
