"""Which of a provider's devices is meant, how to ask for it, and what it computes in."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from onnxce.errors import MissingProviderError
from onnxce.runtime.native_output import silenced
from onnxce.runtime.plugins import built_in, plugin_devices

OPENVINO = "OpenVINOExecutionProvider"
# The other built-in providers ignore or reject `device_id`.
_NUMBERED = ("cann", "cuda", "dml", "migraphx", "nvtensorrtrtx", "rocm", "tensorrt")
_OPENVINO_ACCELERATORS = ("NPU", "GPU")
# Intel's plugin takes these options of the older build, and ignores them.
_IGNORED_BY_PLUGIN = (
    *("cache_dir", "device_id", "device_luid", "enable_opencl_throttling", "enable_qdq_optimizer", "model_priority"),
    *("num_of_threads", "num_streams", "precision"),
)


class Choice(NamedTuple):
    """A device's name, and the provider's options that select it."""

    device: str
    options: dict[str, str]


def choose_built_in(name: str, options: Mapping[str, str], number: int | None, may_fall_back: bool) -> Choice:
    if name == "openvino":
        kind = _openvino_device(options, number)
        or_cpu = ", or the CPU for what OpenVINO cannot compile there" if may_fall_back and "NPU" in kind else ""
        return Choice(kind + or_cpu, {**options, "device_type": kind})
    if name not in _NUMBERED:
        refuse_number(name, number)
        return Choice("CPU" if name == "cpu" else f"{name}'s default device", dict(options))
    chosen = options.get("device_id", str(number or 0))
    if number is not None and chosen != str(number):
        raise MissingProviderError(f"{name}:{number} and the option device_id={chosen} name different devices")
    if name in ("cuda", "tensorrt"):
        with silenced():
            ort.preload_dlls()
    # TF32 has float16's precision, so a float32 model would not be measured as it is.
    defaults = {"use_tf32": "0"} if name == "cuda" else {}
    return Choice(f"{'NPU' if name == 'cann' else 'GPU'} {chosen}", {**defaults, **options, "device_id": chosen})


def openvino_plugin(options: Mapping[str, str], number: int | None, has_build: bool) -> tuple[Any, Choice] | None:
    """The plugin's device that is meant. None if it has no device, or if only the older build can do what is asked.

    The plugin ignores `device_type`, and runs on whichever device it is started on.
    """
    devices = (each for kind in (*_OPENVINO_ACCELERATORS, "CPU") for each in plugin_devices("openvino", kind))
    by_name = {each.ep_metadata["ov_device"]: each for each in devices if "ov_device" in each.ep_metadata}
    if not by_name:
        return None
    name = _openvino_device(options, number).upper()
    device = by_name.get(name) or by_name.get(name.removesuffix(".0")) or by_name.get(f"{name}.0")
    ignored = [key for key in options if key in _IGNORED_BY_PLUGIN]
    if device is not None and not ignored:
        return device, Choice(name, {key: value for key, value in options.items() if key != "device_type"})
    if has_build:
        return None
    if ignored:
        raise MissingProviderError(f"Intel's OpenVINO plugin ignores the option {ignored[0]}; set it in load_config")
    raise MissingProviderError(f"device_type is {name}, but Intel's OpenVINO plugin has only {', '.join(by_name)} here")


def refuse_number(name: str, number: int | None) -> None:
    if number:
        raise MissingProviderError(f"provider {name!r} cannot choose a device by its number, so not device {number}")


def narrow_type(name: str, options: Mapping[str, str]) -> str | None:
    """The 16-bit type in which these settings make a provider compute float32 graphs, if they do."""
    if name == "tensorrt":
        flags = {"float16": "trt_fp16_enable", "bfloat16": "trt_bf16_enable"}
        return next((dtype for dtype, flag in flags.items() if options.get(flag, "").lower() in ("1", "true")), None)
    if name != "openvino":
        return None
    kind = _openvino_device(options, None)
    if kind == "AUTO":  # It starts on the CPU, and moves on once the best device has compiled the graph.
        kind = _best_openvino_device()
    asks_for_float32 = "FP32" in kind or options.get("precision") in ("FP32", "ACCURACY")
    if "NPU" in kind or ("GPU" in kind and not asks_for_float32):
        return "float16"
    return _measured_type(tuple({"device_type": kind, **options}.items()))


def _openvino_device(options: Mapping[str, str], number: int | None) -> str:
    kind = options.get("device_type") or _best_openvino_device()
    if number is None or kind.endswith(f".{number}"):
        return kind
    if kind in _OPENVINO_ACCELERATORS:
        return f"{kind}.{number}" if number else kind  # A lone device has no number.
    if kind == "CPU" and not number:
        return kind
    raise MissingProviderError(f"OpenVINO's device here is {kind}, which has no device {number}")


def _best_openvino_device() -> str:
    """The older build's devices cannot be listed, but it does not start on one that is absent."""
    if devices := plugin_devices("openvino"):
        return str(devices[0].device.type.name)
    return next(filter(_starts_on, _OPENVINO_ACCELERATORS), "CPU")


@cache
def _starts_on(kind: str) -> bool:
    return _start_openvino({"device_type": kind}) is not None


@cache
def _measured_type(options: tuple[tuple[str, str], ...]) -> str | None:
    """Hints in `load_config`, and even `HETERO`, make a CPU compute in 16 bits, so this is tried and not read."""
    session = _start_openvino(dict(options))
    if session is None:
        return None
    steps = np.diag([1 + 2.0**-9, 1 + 2.0**-13]).astype(np.float32)
    coarse, fine = np.diag(session.run(None, {"x": steps})[0] != np.square(steps.round()))
    return None if fine else "float16" if coarse else "bfloat16"


def _start_openvino(options: dict[str, str]) -> Any:
    has_build, settings, providers = "openvino" in built_in(), ort.SessionOptions(), None
    with silenced(), suppress(Exception):  # ONNX Runtime's errors share no base class.
        if found := openvino_plugin(options, None, has_build):
            settings.add_provider_for_devices([found[0]], found[1].options)
        elif has_build:
            providers = [(OPENVINO, options)]
        else:
            return None
        model = one_node_model("MatMul").SerializeToString()
        session = ort.InferenceSession(model, settings, providers=providers, enable_fallback=False)
        if OPENVINO in session.get_providers():
            return session
    return None


def one_node_model(operator: str = "Add") -> onnx.ModelProto:
    """For finding out whether a provider starts."""
    header = '<ir_version: 7, opset_import: ["": 13]>'
    return onnx.parser.parse_model(f"{header} probe (float[2, 2] x) => (float[2, 2] y) {{ y = {operator}(x, x) }}")
