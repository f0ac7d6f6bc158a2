"""Models that a provider has compiled already: `EPContext` nodes, whose binary may lie beside the model."""

import logging
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxce.findings import warn

BINARY = "ep_cache_context"
_FOLDER = "onnxce.folder"

# An embedded binary is a string attribute that is not text. onnx-ir keeps it, but complains each time.
logging.getLogger("onnx_ir.serde").addFilter(lambda record: BINARY not in record.getMessage())


def compiled_parts(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type == "EPContext"]


def warn_if_precompiled(model: ir.Model) -> None:
    """Before a changed model is handed to its user."""
    if compiled_parts(model):
        found = "the model is precompiled, so its provider may refuse any other node"
        warn("precompiled", f"{found}, and a binary beside it is not copied; add or lower the loss before compiling")


def binaries(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Each node whose binary is a file, with the name that it gives."""
    for node in compiled_parts(model):
        if not node.attributes.get_int("embed_mode", 1) and (name := node.attributes.get_string(BINARY)):
            yield node, name


def place_binaries(model: ir.Model, folder: Path) -> None:
    for node, _ in binaries(model):
        node.meta[_FOLDER] = folder


def binary_files(model: ir.Model) -> dict[ir.Node, Path]:
    return {node: node.meta[_FOLDER] / name for node, name in binaries(model)}
