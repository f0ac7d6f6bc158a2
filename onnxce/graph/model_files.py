"""Reading and writing models, without ever loading their external weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxce.errors import InputError, brief
from onnxce.files import PathLike, check_output, reading, refuse_lfs_pointer, replacing, write_atomically
from onnxce.graph.builder import all_values
from onnxce.graph.classical import ZIPPED, unzip
from onnxce.graph.precompiled import BINARY, binaries, binary_files, place_binaries
from onnxce.targets.target import FIRST_OPSET

ModelLike = onnx.ModelProto | PathLike

MAX_MODEL_BYTES = 2**31 - 1  # Protobuf's limit; larger models keep their weights in other files.
_COPY_BYTES = 2**24
_ALIGNMENT = 2**16  # Lets a runtime map a large tensor straight from the file, on any system.
_WORTH_ALIGNING, _WORD = 2**22, 16  # For smaller tensors, the gaps would add more than 1% to the file.


def read_model(source: ModelLike, opset: int | None = None) -> ir.Model:
    """Open a model for editing, at `opset` if given. The source is left as it is, and external weights stay on disk."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        model = _deserialize(proto, opset)
        if any(external_tensors(model)) or any(binaries(model)):
            raise InputError("this model keeps its weights in other files; pass its path instead")
        return model
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected an onnx.ModelProto or the path of a model, not {brief(source)}")
    with reading(source, "an ONNX model", MAX_MODEL_BYTES) as path:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.output or not proto.opset_import:
            raise InputError(f"{path}: not a whole ONNX model: it has no outputs or no opset")
        model = _deserialize(proto, opset)
        # For each file, the tensor that ends last stands for all.
        tensors = sorted(external_tensors(model), key=lambda tensor: (tensor.offset or 0) + tensor.nbytes)
        folder = path.absolute().parent
        for tensor in tensors:
            tensor.base_dir = folder
        for tensor in {tensor.location: tensor for tensor in tensors}.values():
            _check_weights(path, tensor)
        place_binaries(model, folder)
        for _, name in binaries(model):
            _check_beside(path, Path(name), "its precompiled binary is")
    return model


def _deserialize(proto: onnx.ModelProto, opset: int | None) -> ir.Model:
    if proto.graph.sparse_initializer:  # onnx-ir would drop them without a word.
        name = proto.graph.sparse_initializer[0].values.name
        raise InputError(f"the model has a sparse initializer, {name!r}; make it dense")
    zipped = unzip(proto.graph)
    if zipped and not any(each.domain in ("", "ai.onnx") for each in proto.opset_import):
        proto.opset_import.add(domain="", version=FIRST_OPSET)
    try:
        converted = proto if opset is None else onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # The converter's errors share no base class.
        raise InputError(f"the model cannot be converted to opset {opset}: {error}") from None
    model = ir.serde.deserialize_model(converted)
    try:
        model.graph.sort()  # ONNX Runtime takes nodes in any order, and its float16 converter writes them so.
        for function in model.functions.values():
            function.sort()
    except ValueError:
        raise InputError("the model's nodes depend on one another in a circle") from None
    model.graph.meta[ZIPPED] = zipped
    return model


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value
    for node in all_nodes(model):
        for attribute in node.attributes.values():
            if isinstance(attribute.value, ir.ExternalTensor):
                yield attribute.value


def weights_of(model: ir.Model) -> list[ir.TensorProtocol]:
    """Its initializers and the values of its Constant nodes."""
    return [each for each in map(ir.convenience.get_const_tensor, all_values(model.graph)) if each is not None]


def weight_bytes(model: ir.Model) -> int:
    return sum(each.nbytes for each in weights_of(model))


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def remove_source_traces(model: ir.Model) -> None:
    """Exporters leave stack traces on nodes, with the user's paths and source lines."""
    for node in all_nodes(model):
        for key in [key for key in node.metadata_props if key.endswith("stack_trace")]:
            del node.metadata_props[key]
        if ".py" in (node.doc_string or ""):
            node.doc_string = None


def weight_files(model: ir.Model) -> list[Path]:
    """With the binaries of a precompiled model."""
    return sorted({*(Path(tensor.path) for tensor in external_tensors(model)), *binary_files(model).values()})


def files_of_model(source: ModelLike, opened: ir.Model | None = None) -> list[Path]:
    """The model's file and those of its weights."""
    if isinstance(source, onnx.ModelProto):
        return []
    return [Path(source), *weight_files(opened or read_model(source))]


def serialize_in_place(model: ir.Model) -> tuple[bytes, str | None]:
    """The model's bytes, and the folder in which a runtime finds its external weights."""
    files = {file: file.resolve() for file in weight_files(model)}
    if not files:
        return _serialize(model, {}), None
    # Links are followed here, because a runtime that is given bytes refuses them.
    folder = os.path.commonpath([file.parent for file in files.values()])
    places = {
        id(tensor): (os.path.relpath(files[Path(tensor.path)], folder), tensor.offset or 0)
        for tensor in external_tensors(model)
    }
    for node, file in binary_files(model).items():
        node.attributes[BINARY] = ir.AttrString(BINARY, os.path.relpath(files[file], folder))
    return _serialize(model, places), folder


def load_weights(model: ir.Model) -> None:
    """Reads its external weights in."""
    _replace_external(model, lambda tensor: ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name))


def serialize_whole(model: ir.Model) -> bytes:
    """The model's bytes, with its external weights read in."""
    size = sum(tensor.nbytes for tensor in external_tensors(model))
    if size > MAX_MODEL_BYTES:
        raise InputError(f"the model's {size:,} bytes of weights do not fit in one ModelProto; give an output path")
    load_weights(model)
    return _serialize(model, {})


def finished(model: ir.Model, output: PathLike | None, sources: Sequence[PathLike]) -> onnx.ModelProto:
    """The model as a caller gets it: saved if there is an `output`, and else with its external weights read in."""
    serialized = serialize_whole(model) if output is None else write_model(model, output, sources)
    return onnx.load_model_from_string(serialized)


def write_model(model: ir.Model, path: PathLike, sources: Sequence[PathLike]) -> bytes:
    """Save a model, with a copy of its external weights in `PATH.data`, and return the bytes of `PATH`."""
    output = check_output(path, sources)
    tensors = list(external_tensors(model))
    if not tensors:
        serialized = _serialize(model, {})
        write_atomically(output, serialized)
        return serialized
    weights = check_output(output.with_name(f"{output.name}.data"), sources)
    with ExitStack() as stack:
        # Both are written before either is put in place; the weights, entered last, go first.
        model_scratch = stack.enter_context(replacing(output))
        with stack.enter_context(replacing(weights)).open("wb") as file:
            places = {id(tensor): (weights.name, _append(tensor, file)) for tensor in tensors}
        serialized = _serialize(model, places)
        model_scratch.write_bytes(serialized)
    return serialized


def _check_beside(model_path: Path, location: Path, what_is: str) -> None:
    file = model_path.absolute().parent / location
    # A download cache links both the model and its weights into one other folder, or into its stores of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    is_cached = model_path.is_symlink() and "blobs" in file.resolve().parent.parts
    is_beside = is_cached or any(map(file.resolve().is_relative_to, folders))
    if location.is_absolute() or ".." in location.parts or not is_beside:
        raise InputError(f"{model_path}: the external data path {str(location)!r} leaves the model's folder")
    if not file.is_file():
        raise InputError(f"{model_path}: {what_is} missing: there is no file {file}")


def _check_weights(model_path: Path, tensor: ir.ExternalTensor) -> None:
    _check_beside(model_path, Path(tensor.location), "its external weights are")
    file = Path(tensor.path)
    needed = (tensor.offset or 0) + tensor.nbytes
    if file.stat().st_size < needed:
        refuse_lfs_pointer(file)
        raise InputError(f"{file} is truncated: {tensor.name!r} needs it to have {needed:,} bytes")


def _append(tensor: ir.ExternalTensor, file: BinaryIO) -> int:
    """Copy a tensor's bytes in pieces, since mapping them would count as memory, and return their offset."""
    file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes >= _WORTH_ALIGNING else _WORD)))
    offset = file.tell()
    with open(tensor.path, "rb") as source:
        source.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _COPY_BYTES):
            file.write(source.read(min(_COPY_BYTES, tensor.nbytes - start)))
    return offset


def _serialize(model: ir.Model, places: dict[int, tuple[str, int]]) -> bytes:
    """Serialize, after pointing each external tensor at the file and offset that `places` has for it."""

    def moved(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        location, offset = places[id(tensor)]
        name = tensor.name or ""
        return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name)

    _replace_external(model, moved)
    return bytes(ir.serde.serialize_model(model).SerializeToString(deterministic=True))


def _replace_external(model: ir.Model, change: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = change(value.const_value)
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, change(attribute.value))
