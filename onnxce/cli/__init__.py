"""The command line: its start, and how it ends. This imports next to nothing, so that Ctrl-C is in hand at once."""

import _thread
import atexit
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from traceback import walk_stack
from types import FrameType

from onnxce.cli.terminal import complain
from onnxce.errors import OnnxceError
from onnxce.findings import BAD_INPUT, exit_status

INTERRUPTED, CLOSED_PIPE = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours, so it need not search its libraries' objects for garbage.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        os.environ.setdefault("USE_TORCH", "0")  # Nor does it need transformers' models.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        complain("error: standard output is closed")
        sys.exit(BAD_INPUT)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file's name may be beyond the terminal's encoding.
    show = cache(complain)  # Each message once.
    try:
        with _ctrl_c_after_imports(), warnings.catch_warnings():
            warnings.showwarning = lambda shown, *_, **__: show(f"{getattr(shown, 'severity', 'warning')}: {shown}")
            from onnxce.cli.app import app

            app(arguments, prog_name="onnxce")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (SystemExit, BrokenPipeError) as stop:
        if any(isinstance(error, BrokenPipeError) for error in (stop, stop.__context__)):  # Typer exits with 1.
            sys.exit(CLOSED_PIPE)
        raise
    except (OnnxceError, OSError) as error:
        complain(f"error: {error}")
        sys.exit(exit_status(getattr(error, "findings", ())) or BAD_INPUT)
    except MemoryError as error:
        complain(f"error: out of memory. {error}")
        sys.exit(BAD_INPUT)


@contextmanager
def _ctrl_c_after_imports() -> Iterator[None]:
    """An import that is interrupted fails in ways of its own, or swallows the interruption. So Ctrl-C waits."""
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def interrupt(_: int, frame: FrameType | None) -> None:
        if not any("importlib._bootstrap" in each.f_code.co_filename for each, _ in walk_stack(frame)):
            raise KeyboardInterrupt
        again = threading.Timer(0.02, _thread.interrupt_main)
        again.daemon = True
        again.start()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
