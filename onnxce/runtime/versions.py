"""The software that a figure came from."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

from onnxce.runtime.engine import runtime_version
from onnxce.runtime.providers import KNOWN, short_name


def versions(providers: Iterable[str] = ()) -> dict[str, str]:
    """By package, on this machine, with the plugins that bring these providers."""
    found = {}
    plugins = (KNOWN[name].plugin for name in map(short_name, providers) if name in KNOWN)
    for package in ("onnxce", *filter(None, plugins)):
        with suppress(metadata.PackageNotFoundError):  # As in a clone that was not installed.
            found[package.replace("_", "-")] = metadata.version(package)
    return found | {"onnxruntime": runtime_version()}
