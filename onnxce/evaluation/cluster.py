"""Spreading shards over a Dask cluster."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from itertools import islice

from onnxce.errors import InputError, OnnxceError, import_extra
from onnxce.evaluation.job import Job, ScoreShards, ShardResult, Task
from onnxce.evaluation.worker import SHARDS_AHEAD, Worker, blaming_this_process

_CONNECT_SECONDS, _NO_WORKER_SECONDS = 5, 30
_PATIENCE = "distributed.scheduler.no-workers-timeout"  # For a cluster that queues for its machines.
# A client that is killed cannot say that its job has ended.
_IDLE_SECONDS = 300


@contextmanager
def cluster(address: str, job: Job) -> Iterator[ScoreShards]:
    """The workers' sessions are freed with the context."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None

    setting = import_extra("dask", "dask").config.get(_PATIENCE, None)
    patience = import_extra("dask.utils", "dask").parse_timedelta(setting) or _NO_WORKER_SECONDS

    def require_workers() -> None:
        try:
            client.wait_for_workers(1, timeout=patience)
        except TimeoutError:
            found = f"the Dask cluster at {address!r} has had no workers for {patience:g} s"
            raise InputError(f"{found}; Dask's setting {_PATIENCE} gives it longer") from None

    def in_order(tasks: Iterator[Task]) -> Iterator[ShardResult]:
        # Tasks, not actors: the scheduler runs a lost worker's tasks again.
        executor = client.get_executor(pure=False)
        running: deque[Future[ShardResult]] = deque()
        while True:
            # An adaptive cluster starts workers only for tasks that wait, so there are always some more.
            ahead = SHARDS_AHEAD * (sum(client.nthreads().values()) + 1)
            room = max(ahead - len(running), 0)
            running.extend(executor.submit(_run_shard, job, task) for task in islice(tasks, room))
            if not running:
                return
            while not wait([running[0]], _CONNECT_SECONDS).done:
                require_workers()
            yield running.popleft().result()

    def results(tasks: Iterable[Task]) -> Iterator[ShardResult]:
        try:
            yield from in_order(iter(tasks))
        except OnnxceError:
            raise
        except CancelledError as error:
            raise OnnxceError(f"a worker or the scheduler went away, perhaps for lack of memory: {error}") from None
        except Exception as error:  # Such as a worker without onnxce, or one that a shard keeps killing.
            raise OnnxceError(f"a worker could not run its shard: {type(error).__name__}: {error}") from None

    with client:
        try:
            yield results
        finally:
            with suppress(Exception):  # A worker that cannot be told frees its session when idle.
                client.run(_end_job, job.key, on_error="ignore", callback_timeout=_CONNECT_SECONDS)


class _Resident:
    """The sessions that one of the cluster's processes keeps from shard to shard."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._ended: deque[str] = deque(maxlen=16)
        self._lock = threading.RLock()
        self._idle: threading.Timer | None = None

    def run(self, job: Job, task: Task) -> ShardResult:
        try:
            with self._lock, blaming_this_process():
                if self._worker is None or self._worker.job.key != job.key:
                    self._free()
                    self._worker = Worker.among_others(job, 0)
                try:
                    return self._worker.run(task)
                finally:
                    self._free_when_idle()
        finally:
            if job.key in self._ended:  # Asked after the lock is let go, or `end` could come in between.
                self._free()

    def end(self, key: str) -> None:
        """Does not wait for a shard that is running, which frees the sessions itself."""
        self._ended.append(key)
        if (worker := self._worker) is not None and worker.job.key == key:
            self._free()

    def _free_when_idle(self) -> None:
        if self._idle is not None:
            self._idle.cancel()
        self._idle = threading.Timer(_IDLE_SECONDS, self._free)
        self._idle.daemon = True
        self._idle.start()

    def _free(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._worker is not None:
                    self._worker.close()
                self._worker = None
            finally:
                self._lock.release()


_resident = _Resident()


def _run_shard(job: Job, task: Task) -> ShardResult:
    """It depends on its arguments alone, so it can be run again anywhere."""
    return _resident.run(job, task)


def _end_job(key: str) -> None:
    _resident.end(key)
