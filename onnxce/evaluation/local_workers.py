"""Spreading shards over processes on this machine.

Each has a pipe of its own, so its end shows at once, even in the middle of a result. The standard library's
pool shares one pipe among all, and waits for ever for the rest of a message whose sender has died.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any

from onnxce.errors import OnnxceError
from onnxce.evaluation.job import Job, ScoreShards, ShardResult, Task
from onnxce.evaluation.worker import SHARDS_AHEAD, Worker, blaming_this_process

_QUEUED = 2  # One to run, and one to start on while the result is on its way.


@dataclass
class _Child:
    process: BaseProcess
    pipe: Any
    owed: deque[int] = field(default_factory=deque)

    @contextmanager
    def alive(self) -> Iterator[Any]:
        try:
            yield self.pipe
        except (EOFError, OSError):
            self.process.join(1)
            found = f"worker {self.process.pid} went away with status {self.process.exitcode}"
            raise OnnxceError(f"{found}, perhaps for lack of memory") from None


@contextmanager
def local_workers(count: int, job: Job) -> Iterator[ScoreShards]:
    """The processes end with the context."""
    children: list[_Child] = []
    try:
        for number in range(count):
            with _ctrl_c_held_back():
                children.append(_start(number))
        for child in children:
            with child.alive() as pipe:
                pipe.send(job)
        yield lambda tasks: _exchange(children, enumerate(tasks))
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()
            child.pipe.close()


def _exchange(children: list[_Child], tasks: Iterator[tuple[int, Task]]) -> Iterator[ShardResult]:
    answers: dict[int, ShardResult | OnnxceError] = {}
    sent = given = 0
    while True:
        idlest = min(children, key=lambda child: len(child.owed))
        has_room = len(idlest.owed) < _QUEUED and sent - given < SHARDS_AHEAD * len(children)
        if has_room and (numbered := next(tasks, None)) is not None:
            with idlest.alive() as pipe:
                pipe.send(numbered[1])
            idlest.owed.append(numbered[0])
            sent += 1
        elif given in answers:
            if isinstance(answer := answers.pop(given), OnnxceError):
                raise answer
            given += 1
            yield answer
        elif given == sent:
            return
        else:
            ready = wait([child.pipe for child in children])
            for child in (child for child in children if child.pipe in ready):
                with child.alive() as pipe:
                    answer = pipe.recv()
                answers[child.owed.popleft()] = answer


def _start(number: int) -> _Child:
    context = multiprocessing.get_context("spawn")  # Device runtimes do not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, number), daemon=True)
    process.start()
    theirs.close()
    return _Child(process, ours)


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, and so does not die with a traceback during its imports."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it would let the signal through again.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(pipe: Any, number: int) -> None:
    inbox: SimpleQueue[Any] = SimpleQueue()

    def receive() -> None:
        """Always listening, so that two large messages never block each other, and the parent's end is seen."""
        try:
            while True:
                inbox.put(pipe.recv())
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=receive, daemon=True).start()
    job, worker = inbox.get(), None
    while True:
        task = inbox.get()
        answer: ShardResult | OnnxceError
        try:
            with blaming_this_process():
                worker = worker or Worker.among_others(job, number)
                answer = worker.run(task)
        except OnnxceError as error:
            answer = error
        with suppress(OSError):  # The parent is gone, which `receive` sees too.
            pipe.send(answer)
