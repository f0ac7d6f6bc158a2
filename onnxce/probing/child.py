"""Calling functions in another process, which a driver may crash or hang at no cost to this one.

It is not started by `multiprocessing`, which would run the user's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from onnxce.errors import OnnxceError, ProviderError
from onnxce.runtime.native_output import VERBOSE_VARIABLE

_Answer = TypeVar("_Answer")

MOST_SECONDS = 120


class Child:
    """A process is started at the first call, and again after one has ended."""

    def __init__(self, seconds: float = MOST_SECONDS) -> None:
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., _Answer], *arguments: Any) -> _Answer:
        """A crash, or a call that takes too long, is a `ProviderError`."""
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(self._seconds, give_up)
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            answer: _Answer | OnnxceError = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            ending = f"crashed its process ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
            raise ProviderError(f"it took over {self._seconds:g} s" if timed_out.is_set() else f"it {ending}") from None
        finally:
            timer.cancel()
        if isinstance(answer, OnnxceError):
            raise answer
        return answer

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with suppress(OSError), process:
                process.kill()


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get(VERBOSE_VARIABLE) else subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = function(*arguments)
            except OnnxceError as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
