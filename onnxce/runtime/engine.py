"""An ONNX Runtime session that never leaves its provider unasked."""

import ctypes
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from onnxce.dtypes import Array
from onnxce.errors import ProviderError, RefusedError, brief
from onnxce.files import writing_temporary
from onnxce.runtime.native_output import silenced
from onnxce.runtime.plugins import short_name
from onnxce.runtime.providers import CPU, KNOWN, Backend, ExactCpu, Provider, find_backend

_FATAL_ONLY = 4  # Failures reach the caller as exceptions, so the log would only repeat them.
_BFLOAT16 = "tensor(bfloat16)"
_LARGE_MODEL_BYTES, _SLOW_TO_COMPILE_BYTES = 2**23, 2**16

NodeName = tuple[str, str]  # Its operator and its name.

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # A program may have loaded ONNX Runtime before that was set.
    ort.disable_telemetry_events()


class Engine:
    """Loads a serialized model on a provider, and runs it on arrays that the caller has checked."""

    def __init__(
        self,
        model: bytes,
        provider: Provider,
        weights_folder: str | None = None,
        without: Sequence[str] = (),
        runs_once: bool = False,
        shares_arena: bool = False,
        takes_turns: bool = False,
    ) -> None:
        """`without` names rewrites that ONNX Runtime is not to make. One that `takes_turns` frees its cores at once."""
        ort.set_default_logger_severity(_FATAL_ONLY)
        self.backend = backend = find_backend(provider)
        if isinstance(provider, ExactCpu):  # It runs cut-out graphs, which this rewrite breaks if an input divides 1.
            without = [*without, "DivMulFusion"]
        self._provider, self._folder, self._without = provider, weights_folder, without
        options = self._options(provider.allow_fallback)
        options.enable_cpu_mem_arena = not runs_once  # An output would keep all of the arena alive.
        options.add_session_config_entry("session.use_env_allocators", str(int(shares_arena)))
        options.add_session_config_entry("session.force_spinning_stop", str(int(takes_turns)))
        self._trace: TemporaryDirectory[str] | None = None
        self._ran_on_cpu = 0
        if backend.full_name != CPU and provider.allow_fallback:
            # The assignment report omits float16 nodes that fall to the CPU, so the first run is traced.
            self._trace = TemporaryDirectory(ignore_cleanup_errors=True)
            options.enable_profiling, options.profile_file_prefix = True, f"{self._trace.name}/trace"
        with _as_file_if_large(model) if weights_folder is None else nullcontext(model) as source:
            is_large = weights_folder is not None or len(model) >= _SLOW_TO_COMPILE_BYTES
            if is_large and not provider.allow_fallback and (refusal := self._early_refusal(model, source)):
                raise refusal
            try:
                self._session = self._start(source, options, backend)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                if "fallback to CPU EP has been explicitly disabled" in str(error):
                    raise self._early_refusal(model, source) or self._why_not_whole(model, source) from None
                raise ProviderError(f"{backend.full_name} cannot load this graph: {str(error).strip()}") from None
        if backend.full_name not in self._session.get_providers():
            raise ProviderError(self._not_started)
        signature = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(value.type == _BFLOAT16 for value in signature)

    def _options(self, allow_fallback: bool) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = self._provider.threads or 0
        options.enable_mem_pattern = False  # Its one block for a whole run comes on top of the first run's memory.
        entries = {"session.record_ep_graph_assignment_info": "1"}
        if not self._provider.spin:
            entries["session.intra_op.allow_spinning"] = "0"
        if self._folder is not None:
            entries["session.model_external_initializers_file_folder_path"] = self._folder
            entries["ep.context_file_path"] = str(Path(self._folder, "model.onnx"))  # A binary is sought beside this.
        if self.backend.full_name != CPU and not allow_fallback:
            entries["session.disable_cpu_ep_fallback"] = "1"
        # The nodes that fall back are checked against the reference, so they compute as it does.
        if isinstance(self._provider, ExactCpu) or (self.backend.full_name != CPU and allow_fallback):
            entries["session.x64quantprecision"] = "1"
            entries["session.qdq_matmulnbits_accuracy_level"] = "1"  # Or it rounds wider activations to 8 bits.
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        return options

    def _start(self, model: bytes | str, options: Any, backend: Backend) -> Any:
        providers = None
        with nullcontext() if backend.full_name == CPU else silenced():
            if backend.plugin_device is not None:
                options.add_provider_for_devices([backend.plugin_device], backend.options)
            else:
                providers = [(backend.full_name, backend.options)]
            start = partial(ort.InferenceSession, providers=providers, enable_fallback=False)
            try:
                return start(model, options, disabled_optimizers=self._without)
            except Exception as error:
                if not isinstance(self._provider, ExactCpu) or "replace the existing tensor" not in str(error):
                    raise
            # The exact kernels fail to load where nodes share an int8 constant. QDQ in floats is exact too.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            return start(model, options, disabled_optimizers=self._without)

    @property
    def _not_started(self) -> str:
        return f"{self.backend.full_name} is installed, but did not start on {self.backend.device}; check its drivers"

    def _early_refusal(self, model: bytes, source: bytes | str) -> RefusedError | None:
        """ONNX Runtime compiles all that a provider takes before it refuses the rest, which can take minutes."""
        if self.backend.full_name == CPU or b"EPContext" in model:
            return None
        with suppress(Exception), TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # The real load will tell.
            if (backend := self.backend.without_compiling(folder)) is not None:
                session = self._start(source, self._options(allow_fallback=True), backend)
                if backend.full_name in session.get_providers() and (left := _nodes_on(session, CPU)):
                    return self._refusal(left, _nodes_on(session, backend.full_name))
        return None

    def _why_not_whole(self, model: bytes, source: bytes | str) -> ProviderError:
        """ONNX Runtime does not say which nodes are left, so the graph is loaded again, with fallback, and not run."""
        name, options = self.backend.full_name, self._options(allow_fallback=True)
        left: list[NodeName] = []
        taken: list[NodeName] = []
        with suppress(Exception):  # The first error is the one to report.
            session = self._start(source, options, self.backend)
            if name not in session.get_providers():
                return ProviderError(self._not_started)
            taken, left = _nodes_on(session, name), _nodes_on(session, CPU)
            if not left:  # Float16 nodes that fall to the CPU are not reported, so they are those that nobody took.
                options = self._options(allow_fallback=True)
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
                nodes = Counter((node.op_type, node.name) for node in onnx.load_model_from_string(model).graph.node)
                nodes -= Counter(_nodes_on(self._start(source, options, self.backend), name))
                left = [node for node in nodes.elements() if node[0] != "Constant"]
        return self._refusal(left, taken)

    def _refusal(self, left: Sequence[NodeName], taken: Sequence[NodeName]) -> RefusedError:
        hint = "" if taken else ". It takes none, as when it needs static shapes or did not start"
        fallback = "--allow-fallback (allow_fallback=True) lets the CPU take the rest"
        remedy = f"{fallback}, and `onnxce repair` rewrites a model's own nodes for the device"
        found = f"{self.backend.full_name} cannot run every node of this graph{_listed(left)}"
        error = RefusedError(f"{found}{hint}; {remedy}")
        error.nodes = [name for _, name in left]
        return error

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider took, after ONNX Runtime's own rewrites."""
        return dict(self._assigned | Counter({CPU: self._ran_on_cpu}))

    @cached_property
    def _assigned(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for part in self._session.get_provider_graph_assignment_info():
            counts[part.ep_name] += len(part.get_nodes())
        return counts

    def _read_trace(self, folder: TemporaryDirectory[str]) -> None:
        self._trace = None
        with folder, open(self._session.end_profiling(), "rb") as file:
            events = json.load(file)
        self._ran_on_cpu = len({event["name"] for event in events if event.get("args", {}).get("provider") == CPU})

    def run(
        self, outputs: Sequence[str], inputs: Mapping[str, Array], buffers: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Some outputs may have `buffers` to be written into."""
        try:
            if buffers:
                results = self._run_into(outputs, inputs, buffers)
            elif self._has_bfloat16:
                values = {name: _to_ort_value(array) for name, array in inputs.items()}
                results = [_to_array(value) for value in self._session.run_with_ort_values(outputs, values)]
            else:
                results = self._session.run(outputs, inputs)
        except Exception as error:
            raise ProviderError(f"{self.backend.full_name} failed to run: {str(error).strip()}") from None
        if self._trace is not None:
            self._read_trace(self._trace)
        return dict(zip(outputs, results, strict=True))

    def _run_into(
        self, outputs: Sequence[str], inputs: Mapping[str, Array], buffers: Mapping[str, Array]
    ) -> list[Array]:
        binding, values = self._session.io_binding(), {name: _to_ort_value(array) for name, array in inputs.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            if name in buffers:
                binding.bind_ortvalue_output(name, _to_ort_value(buffers[name]))
            else:
                binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        results = zip(outputs, binding.get_outputs(), strict=True)
        return [buffers[name] if name in buffers else _to_array(value) for name, value in results]


def renew_shared_arena() -> None:
    """Sessions that take turns need no more memory than the largest, if they share an arena.

    The one before goes with its last session.
    """
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


def runtime_version() -> str:
    return str(ort.__version__)


def _nodes_on(session: Any, provider: str) -> list[NodeName]:
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider)
    return [(node.op_type, node.name) for part in parts for node in part.get_nodes()]


def _listed(nodes: Sequence[NodeName]) -> str:
    """By operator. Quantisers only go where the nodes between them go."""
    nodes = [node for node in nodes if node[0] not in ("QuantizeLinear", "DequantizeLinear")] or nodes
    names = defaultdict(list)
    for operator, name in nodes:
        names[operator].append(brief(name) if name else "(unnamed)")
    listed = ", ".join(f"{operator} {', '.join(own)}" for operator, own in names.items())
    return f": it leaves {listed}" if names else ""


@contextmanager
def _as_file_if_large(model: bytes) -> Iterator[bytes | str]:
    """A session keeps the bytes that it is given, which hold a second copy of the weights."""
    if len(model) < _LARGE_MODEL_BYTES:
        yield model
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        with writing_temporary("a copy of the model"):
            path.write_bytes(model)
        yield str(path)


def _to_ort_value(array: Array) -> Any:
    """ONNX Runtime does not know NumPy's bfloat16, so its bits are passed with the type named."""
    array = np.asarray(array, order="C")
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)


def _to_array(value: Any) -> Array:
    if value.data_type() != _BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def versions(providers: Iterable[str] = ()) -> dict[str, str]:
    """By package, on this machine, with the plugins that bring these providers."""
    found = {}
    plugins = (KNOWN[name].plugin for name in map(short_name, providers) if name in KNOWN)
    for package in ("onnxce", *filter(None, plugins)):
        with suppress(metadata.PackageNotFoundError):  # As in a clone that was not installed.
            found[package.replace("_", "-")] = metadata.version(package)
    return found | {"onnxruntime": runtime_version()}
