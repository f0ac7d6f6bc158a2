"""Providers that come as a library of their own, and the devices that they offer."""

import os
from functools import cache
from typing import Any

import onnxruntime as ort

from onnxce.errors import MissingProviderError
from onnxce.runtime.native_output import silenced

_SUFFIX = "executionprovider"
_SOFTWARE_ADAPTER = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


def short_name(name: str) -> str:
    return name.strip().lower().removesuffix(_SUFFIX)


@cache
def built_in() -> dict[str, str]:
    # Read once, before any plugin joins the list. Azure's provider calls web services and runs no operator.
    plugins = {device.ep_name for device in ort.get_ep_devices() if "library_path" in device.ep_metadata}
    names = set(ort.get_available_providers()) - plugins - {"AzureExecutionProvider"}
    return {short_name(name): name for name in names}


def plugin_devices(name: str, kind: str | None = None) -> list[Any]:
    """Those of this kind, or else of the best that there is: NPU, GPU or CPU."""
    devices = [device for device in ort.get_ep_devices() if short_name(device.ep_name) == name]
    best = min((device.device.type.name for device in devices), key=["NPU", "GPU", "CPU"].index, default=None)
    return [device for device in devices if device.device.type.name == (kind or best)]


@cache
def register(full_name: str, library: str) -> None:
    built_in()
    # Two libraries may bring providers of one name, so the path keeps their registrations apart.
    registration = full_name if not plugin_devices(short_name(full_name)) else f"{full_name}@{library}"
    try:
        with silenced():
            ort.register_execution_provider_library(registration, library)
            if short_name(full_name) == "webgpu" and not plugin_devices("webgpu"):
                ort.unregister_execution_provider_library(registration)
                os.environ.setdefault(_SOFTWARE_ADAPTER, "1")
                ort.register_execution_provider_library(registration, library)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise MissingProviderError(f"cannot load the provider library {library}: {error}") from None
