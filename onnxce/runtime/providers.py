"""Finding execution providers: built into ONNX Runtime, in a plugin package, or in a vendor's library."""

import importlib
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from onnxce.errors import MissingProviderError, brief, choose, whole_number
from onnxce.files import PathLike, reading
from onnxce.runtime.devices import OPENVINO, choose_built_in, narrow_type, openvino_plugin, refuse_number
from onnxce.runtime.plugins import built_in, plugin_devices, register, short_name
from onnxce.targets import Target, is_built_in, load_target, target_of_provider

CPU = "CPUExecutionProvider"
MAX_THREADS = 4096
# These builds install the same module as the plain one, so with both present either may win.
_REPLACE = "pip uninstall -y onnxruntime onnxruntime-{0} && pip install onnxruntime-{0}"


class _Known(NamedTuple):
    full_name: str
    install: str
    plugin: str | None = None


KNOWN = {
    "cpu": _Known(CPU, "pip install onnxruntime"),
    "cuda": _Known("CUDAExecutionProvider", _REPLACE.format("gpu")),
    "tensorrt": _Known("TensorrtExecutionProvider", _REPLACE.format("gpu") + "; install TensorRT"),
    "openvino": _Known(
        OPENVINO,
        "pip install onnxruntime-ep-openvino on Intel's hardware; on other CPUs, " + _REPLACE.format("openvino"),
        "onnxruntime_ep_openvino",
    ),
    "qnn": _Known("QNNExecutionProvider", "pip install onnxruntime-qnn", "onnxruntime_qnn"),
    "webgpu": _Known(
        "WebGpuExecutionProvider",
        "pip install onnxruntime-ep-webgpu; without a GPU it needs Mesa's lavapipe",
        "onnxruntime_ep_webgpu",
    ),
}


@dataclass(frozen=True)
class Provider:
    """Where a graph runs.

    Args:
        name: A short name such as `"qnn"`, or a full one such as `"QNNExecutionProvider"`.
        options: The provider's own options.
        library: The path of a vendor's plugin library that brings this provider.
        allow_fallback: Let the CPU take the nodes that the provider cannot run.
        device: Which of the provider's devices to use, from 0. Also written as `"cuda:1"`.
        threads: How many CPU threads a session uses; by default, one for each core.
        spin: Idle threads wait busily, which is quicker unless other processes need the cores.
    """

    name: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    library: PathLike | None = None
    allow_fallback: bool = False
    device: int | None = None
    threads: int | None = None
    spin: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise MissingProviderError(f"a provider's name must be text, not {brief(self.name)}")
        name, _, device = self.name.strip().partition(":")
        if device.isdecimal():
            object.__setattr__(self, "name", name)
            object.__setattr__(self, "device", int(device))
        if self.device is not None:
            whole_number("device", self.device, 0, 2**31 - 1)
        if self.threads is not None:
            whole_number("threads", self.threads, 1, MAX_THREADS)

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    @property
    def is_cpu(self) -> bool:
        return self.short_name == "cpu"

    @property
    def text_options(self) -> dict[str, str]:
        return {str(key): str(value) for key, value in self.options.items()}

    @property
    def target(self) -> Target:
        """The provider's own target. `portable` stands in where it has none, or is set to compute in float16."""
        if self.short_name == "openvino":  # Its precision is measured.
            _load_plugin(self)
        known, narrow = KNOWN.get(self.short_name), narrow_type(self.short_name, self.text_options)
        own = target_of_provider(known.full_name if known else self.name)
        if own is None or narrow == "float16":
            return load_target("portable")
        return own.model_copy(update={"name": f"{own.name}-{narrow}", "precision": narrow}) if narrow else own

    def profile(self, lowered_for: Target) -> Target:
        """What is true of this device when it runs a graph for that target, which may be another device's."""
        is_ours = lowered_for.provider is not None and short_name(lowered_for.provider) == self.short_name
        if is_ours and not is_built_in(lowered_for):  # The user's own profile knows this provider better than ours do.
            return lowered_for
        return self.target if self.short_name in KNOWN else lowered_for


class ExactCpu(Provider):
    """The CPU as a device's reference. On x86 without VNNI, its usual kernels saturate sums of 8-bit products."""


def as_reference(provider: Provider) -> Provider:
    return ExactCpu(**vars(provider)) if provider.is_cpu else provider


ProviderLike = Provider | str


@dataclass(frozen=True)
class Backend:
    """A provider that was found here, with the options it is started with."""

    full_name: str
    options: dict[str, str]
    device: str
    plugin_device: Any = field(default=None, compare=False)
    simulated: bool = False

    def without_compiling(self, folder: str) -> "Backend | None":
        """One that takes the same nodes, and only writes them to a folder. None if the provider has no such mode."""
        library = Path(self.options.get("backend_path", ""))
        writer = library.with_name(library.name.replace("Htp", "Ir")) if "QnnHtp" in library.name else None
        if writer is None or not writer.is_file():
            return None
        options = {"dump_qnn_ir_dlc": "1", "dump_qnn_ir_dlc_dir": folder, "qnn_ir_backend_path": str(writer)}
        options["offload_graph_io_quantization"] = "0"  # As it is wherever nothing may fall back.
        return replace(self, options=self.options | options)


def as_provider(provider: ProviderLike) -> Provider:
    return provider if isinstance(provider, Provider) else Provider(provider)


def target_for(name: str) -> Target:
    """The target of a provider that need not be installed here. A misspelt name is refused."""
    choose("provider", short_name(name), dict.fromkeys([*KNOWN, *installed_names()]))
    return Provider(name).target


def _load_plugin(provider: Provider) -> Path | None:
    """The library that is named, or else the one that a known package brings."""
    known = KNOWN.get(provider.short_name)
    if provider.library is not None:
        with reading(provider.library, "an execution provider's library") as library:
            register(known.full_name if known else provider.name, str(library.absolute()))
    elif known and known.plugin and importlib.util.find_spec(known.plugin):
        library = Path(importlib.import_module(known.plugin).get_library_path())
        register(known.full_name, str(library))
    else:
        return None
    return library


def find_backend(provider: Provider) -> Backend:
    """Locate a provider, or fail with the list of those that are available."""
    name = provider.short_name
    known, has_build = KNOWN.get(name), name in built_in() and provider.library is None
    library = _load_plugin(provider) if name == "openvino" or not has_build else None
    if name == "openvino" and (chosen := openvino_plugin(provider.text_options, provider.device, has_build)):
        device, (described, options) = chosen
        return Backend(OPENVINO, options, described, device)
    if has_build:
        return _built_in_backend(built_in()[name], provider)
    if devices := plugin_devices(name):
        return _plugin_backend(devices, provider.text_options, provider.device or 0, library)
    if provider.library is not None:
        offered = ", ".join(sorted({device.ep_name for device in ort.get_ep_devices()}))
        found = f"{provider.library} offers no device for provider {provider.name!r}"
        raise MissingProviderError(f"{found}; there are devices for {offered}")
    others = ", ".join(other for other in installed_names() if other != name)
    problem = "is installed, but finds no device" if name in installed_names() else "is not available here"
    hint = f" To get it: {known.install}." if known else ""
    raise MissingProviderError(f"provider {provider.name!r} {problem}. Available: {others}.{hint}")


def installed_names() -> list[str]:
    plugins = [name for name, known in KNOWN.items() if known.plugin and importlib.util.find_spec(known.plugin)]
    return sorted({*built_in(), *plugins})


def _built_in_backend(full_name: str, provider: Provider) -> Backend:
    if full_name == CPU and (provider.options or provider.device):
        given = provider.text_options or provider.device
        raise MissingProviderError(f"the CPU provider has one device and no options, not {given}")
    choice = choose_built_in(provider.short_name, provider.text_options, provider.device, provider.allow_fallback)
    return Backend(full_name, choice.options, choice.device)


def _plugin_backend(devices: list[Any], options: dict[str, str], index: int, library: Path | None) -> Backend:
    full_name = devices[0].ep_name
    if index >= len(devices):
        raise MissingProviderError(f"{full_name} has {len(devices)} device(s), so there is no device {index}")
    device, name = devices[index], short_name(full_name)
    if name == "webgpu":  # It lists every adapter, but takes the one that the system prefers.
        refuse_number(name, index)
    simulated = name in ("qnn", "webgpu") and device.device.type == ort.OrtHardwareDeviceType.CPU
    defaults = {}
    if name == "qnn" and not {"backend_path", "backend_type"} & options.keys():
        # Older runtimes do not say where a device's library lies. Without a folder, the system's search finds it.
        folder = Path(device.ep_metadata.get("library_path") or (library.absolute() if library else "")).parent
        defaults["backend_path"] = str(folder / ("QnnHtp.dll" if os.name == "nt" else "libQnnHtp.so"))
    if name == "qnn" and simulated:
        defaults["soc_model"] = "57"  # The simulator's default chip has no floating point.
    hardware = device.device
    described = f"{hardware.vendor} {hardware.type.name} {index}".strip()
    if name == "webgpu" and len(devices) > 1:
        described = "the GPU that the system prefers"
    return Backend(full_name, defaults | options, "a simulator" if simulated else described, device, simulated)
