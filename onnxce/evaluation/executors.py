"""Spreading shards over local processes or a Dask cluster, through one `concurrent.futures.Executor` path."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from onnxce.errors import InputError, OnnxceError, blaming, import_extra
from onnxce.evaluation.job import Job, Shard, ShardResult, Worker
from onnxce.runtime.providers import find_backend

_CONNECT_SECONDS, _NO_WORKER_SECONDS = 5, 30
_SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.
_Result = TypeVar("_Result")


@dataclass
class _ThisProcess:
    """What a worker process keeps between shards."""

    slot: int = 0
    worker: Worker | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_this_process = _ThisProcess()


def run_shard(job: Job, shard: Shard) -> ShardResult:
    """The task that an executor runs. It depends on its arguments alone, so it can be run again anywhere."""
    here = _this_process
    with here.lock, blaming(f"worker {os.getpid()} on {socket.gethostname()}"):
        if here.worker is None or here.worker.job.key != job.key:
            if here.worker is not None:
                here.worker.close()
            here.worker = None
            provider = replace(job.providers[here.slot % len(job.providers)], spin=False)
            find_backend(provider)
            here.worker = Worker(job, provider)
        if (length := len(here.worker.examples(shard))) != shard.length:
            raise InputError(f"its copy of {shard.source} has {length:,} examples, not {shard.length:,}")
        return here.worker.run(shard)


class Pool(NamedTuple):
    """`require_workers` is called while waiting, and raises if there is nobody left to wait for."""

    executor: Executor
    size: int
    require_workers: Callable[[], None] = lambda: None


def results_in_order(pool: Pool, job: Job, shards: Iterable[Shard]) -> Iterator[ShardResult]:
    waiting = iter(shards)
    running: deque[Future[ShardResult]] = deque()
    try:
        while True:
            for shard in islice(waiting, pool.size * _SHARDS_AHEAD - len(running)):
                running.append(pool.executor.submit(run_shard, job, shard))
            if not running:
                return
            while not wait([running[0]], _CONNECT_SECONDS).done:
                pool.require_workers()
            yield running.popleft().result()
    except OnnxceError:
        raise
    except (BrokenExecutor, CancelledError) as error:
        raise OnnxceError(f"a worker or the scheduler went away, perhaps for lack of memory: {error}") from None
    except Exception as error:  # Such as a worker without onnxce, or one that a shard keeps killing.
        raise OnnxceError(f"a worker could not run its shard: {type(error).__name__}: {error}") from None


class _ProcessPool(ProcessPoolExecutor):
    """Holds Ctrl-C back from new workers, which would die with a traceback if it came during their imports."""

    def submit(self, task: Callable[..., _Result], /, *arguments: Any, **keywords: Any) -> Future[_Result]:
        if sys.platform == "win32":
            return super().submit(task, *arguments, **keywords)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Workers start here, and inherit it.
        try:
            return super().submit(task, *arguments, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def local_processes(workers: int) -> Iterator[Pool]:
    context = multiprocessing.get_context("spawn")  # Device runtimes do not survive a fork.
    lifeline, held_end = context.Pipe(duplex=False)
    slots = context.SimpleQueue()
    for slot in range(workers):
        slots.put(slot)
    executor = _ProcessPool(workers, context, _start_process, (lifeline, slots))
    try:
        yield Pool(executor, workers)
    finally:
        held_end.close()
        executor.shutdown(cancel_futures=True)


def _start_process(lifeline: Connection, slots: Any) -> None:
    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()  # Ends when the parent closes the pipe or dies, however it dies.
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _this_process.slot = slots.get()


@contextmanager
def dask_cluster(address: str) -> Iterator[Pool]:
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None

    def require_workers() -> None:
        try:
            client.wait_for_workers(1, timeout=_NO_WORKER_SECONDS)
        except TimeoutError:
            raise InputError(f"the Dask cluster at {address!r} has had no workers for {_NO_WORKER_SECONDS} s") from None

    with client:
        require_workers()
        # Tasks, not actors: the scheduler runs a lost worker's tasks again.
        yield Pool(client.get_executor(pure=False), sum(client.nthreads().values()), require_workers)
