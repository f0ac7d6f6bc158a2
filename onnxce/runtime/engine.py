"""An ONNX Runtime session that never leaves its provider unasked."""

import ctypes
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from onnxce.dtypes import Array
from onnxce.errors import ProviderError
from onnxce.files import writing
from onnxce.runtime.native_output import silenced
from onnxce.runtime.providers import CPU, Provider, find_backend

_FATAL_ONLY = 4  # Failures reach the caller as exceptions, so the log would only repeat them.
_BFLOAT16 = "tensor(bfloat16)"
_LARGE_MODEL_BYTES = 2**23


class Engine:
    """Loads a serialized model on a provider, and runs it on arrays that the caller has checked."""

    def __init__(
        self, model: bytes, provider: Provider, weights_folder: str | None = None, without: Sequence[str] = ()
    ) -> None:
        """`without` names rewrites that ONNX Runtime is not to make."""
        ort.set_default_logger_severity(_FATAL_ONLY)
        self.backend = backend = find_backend(provider)
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = provider.threads or 0
        options.enable_mem_pattern = False  # Its one block for a whole run comes on top of the first run's memory.
        entries = {"session.record_ep_graph_assignment_info": "1"}
        if not provider.spin:
            entries["session.intra_op.allow_spinning"] = "0"
        if weights_folder is not None:
            entries["session.model_external_initializers_file_folder_path"] = weights_folder
        if backend.full_name != CPU and not provider.allow_fallback:
            entries["session.disable_cpu_ep_fallback"] = "1"
        self._trace: TemporaryDirectory[str] | None = None
        self._ran_on_cpu = 0
        if backend.full_name != CPU and provider.allow_fallback:
            # The assignment report omits float16 nodes that fall to the CPU, so the first run is traced.
            self._trace = TemporaryDirectory(ignore_cleanup_errors=True)
            options.enable_profiling, options.profile_file_prefix = True, f"{self._trace.name}/trace"
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        with _as_file_if_large(model) if weights_folder is None else nullcontext(model) as source:
            try:
                with nullcontext() if backend.full_name == CPU else silenced():
                    self._session = self._start(source, options, without)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                raise ProviderError(self._why_not_loaded(error)) from None
        if backend.full_name not in self._session.get_providers():
            raise ProviderError(f"{backend.full_name} is installed, but did not start; check its drivers")
        signature = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(value.type == _BFLOAT16 for value in signature)

    def _start(self, model: bytes | str, options: Any, without: Sequence[str]) -> Any:
        backend, providers = self.backend, None
        if backend.plugin_device is not None:
            options.add_provider_for_devices([backend.plugin_device], backend.options)
        else:
            providers = [(backend.full_name, backend.options)]
        return ort.InferenceSession(
            model, options, providers=providers, enable_fallback=False, disabled_optimizers=without
        )

    def _why_not_loaded(self, error: Exception) -> str:
        name = self.backend.full_name
        if "fallback to CPU EP has been explicitly disabled" in str(error):
            return (
                f"{name} cannot run every node of this graph, or did not start; "
                "--allow-fallback (allow_fallback=True) lets the CPU take the rest"
            )
        return f"{name} cannot load this graph: {str(error).strip()}"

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

    def run(self, outputs: Sequence[str], inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            if self._has_bfloat16:
                values = {name: _to_ort_value(array) for name, array in inputs.items()}
                results = [_to_array(value) for value in self._session.run_with_ort_values(outputs, values)]
            else:
                results = self._session.run(outputs, inputs)
        except Exception as error:
            raise ProviderError(f"{self.backend.full_name} failed to run: {str(error).strip()}") from None
        if self._trace is not None:
            self._read_trace(self._trace)
        return dict(zip(outputs, results, strict=True))


@contextmanager
def _as_file_if_large(model: bytes) -> Iterator[bytes | str]:
    """A session keeps the bytes that it is given, which hold a second copy of the weights."""
    if len(model) < _LARGE_MODEL_BYTES:
        yield model
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        with writing(f"a copy of the model in {folder}"):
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
