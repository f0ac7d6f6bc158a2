"""The device that is probed. It runs graphs in a child process, which a driver may crash or hang at no cost."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import onnx
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.dtypes import Array
from onnxce.errors import OnnxceError, ProviderError, UnsupportedError
from onnxce.exporters.export import export_configuration
from onnxce.graph.builder import Builder
from onnxce.graph.host import drop_unused_inputs
from onnxce.loss import Loss, Shape
from onnxce.runtime.engine import Engine
from onnxce.runtime.native_output import VERBOSE_VARIABLE
from onnxce.runtime.providers import Provider, find_backend
from onnxce.runtime.session import Session
from onnxce.targets import Target
from onnxce.verification.cases import hard_cases
from onnxce.verification.comparison import Check, Comparator
from onnxce.verification.verify import run_cases

_LONGEST_MESSAGE = 160

# Given a builder and the graph's inputs, it adds the nodes and returns their result.
Nodes = Callable[..., ir.Value]
_Answer = TypeVar("_Answer")

MOST_SECONDS = 120


class LossProbe(NamedTuple):
    """Without `families`, all the hard inputs are run."""

    loss: Loss
    shape: Shape
    dtype: str = "float32"
    families: Collection[str] | None = None
    outputs: tuple[str, ...] = ("loss",)
    lowering: str = "primitive"
    opset: int | None = None

    def on(self, target: Target) -> Configuration:
        dtype = self.dtype if self.dtype in target.types else "float32"
        return Configuration.of(self.loss, self.shape, dtype, None, target, self.lowering, self.opset, self.outputs)


def small_graph(
    nodes: Nodes, inputs: Mapping[str, Array], opset: int, symbolic: bool = False, keep_unused: bool = False
) -> tuple[bytes, dict[str, Array]]:
    """A model with one output, `result`, and the inputs that it takes."""
    graph = ir.Graph([], [], nodes=[], name="probe", opset_imports={"": opset})
    op = Builder(graph, opset)
    shapes = {name: ("rows", *each.shape[1:]) if symbolic else each.shape for name, each in inputs.items()}
    op.output(nodes(op, *(op.input(name, inputs[name].dtype.name, shapes[name]) for name in inputs)), "result")
    model = ir.Model(graph, ir_version=onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    taken = list(inputs) if keep_unused else drop_unused_inputs(model)
    return ir.serde.serialize_model(model).SerializeToString(), {name: inputs[name] for name in taken}


def run_graph(provider: Provider, model: bytes, inputs: Mapping[str, Array]) -> Array:
    return Engine(model, provider).run(["result"], inputs)["result"]


class ProbedDevice:
    def __init__(self, provider: Provider, child: "Child") -> None:
        self._provider, self._child = provider, child
        self.full_name, self.name, self.simulated = child.call(_identify, provider)
        self.opset = 17

    def run(self, nodes: Nodes, inputs: Mapping[str, Array], **form: bool) -> Array:
        """Raises `ProviderError` if the device refuses, fails or crashes."""
        return self._child.call(run_graph, self._provider, *small_graph(nodes, inputs, self.opset, **form))

    def fault_in(self, target: Target, *probes: LossProbe) -> str | None:
        """What is wrong with the first of these loss graphs that fails, if one does."""
        return next(filter(None, (self._fault_in(each.on(target), each.families) for each in probes)), None)

    def _fault_in(self, config: Configuration, families: Collection[str] | None) -> str | None:
        try:
            failed = self._child.call(_failures, self._provider, config, families)
        except (ProviderError, UnsupportedError) as error:
            return _short(str(error))
        if not failed:
            return None
        worst = max(failed, key=lambda check: check.ratio)
        outcome = f"fails: {_short(worst.note)}" if worst.got is None else f"is {worst.got:.4g}, not {worst.want:.4g}"
        return f"at shape {config.shape}, for {worst.family!r} inputs, {worst.output} {outcome}"

    def start_afresh(self) -> None:
        """After a probe that may have damaged the process without ending it."""
        self._child.close()


def _short(message: str) -> str:
    """Without the advice to allow fallback, and without ONNX Runtime's source lines."""
    return textwrap.shorten(message.partition("; --allow-fallback")[0], _LONGEST_MESSAGE, placeholder=" …")


def _identify(provider: Provider) -> tuple[str, str, bool]:
    backend = find_backend(provider)
    return backend.full_name, backend.device, backend.simulated


def _failures(provider: Provider, config: Configuration, families: Collection[str] | None) -> list[Check]:
    session = Session(export_configuration(config), provider, check=False)
    comparator = Comparator(config.dtype, config.target)
    cases = hard_cases(config, comparator.precision, families=families)
    return [check for check in run_cases(session, config, comparator, cases) if not check.passed]


class Child:
    """Calls functions in a process that is started at the first call, and again after one has ended.

    It is not started by `multiprocessing`, which would run the user's script again.
    """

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
