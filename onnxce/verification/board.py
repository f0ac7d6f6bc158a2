"""For a board without Python: the hard inputs in ONNX's layout for test data, and judging the outputs that it wrote."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from onnxce.configuration import Configuration
from onnxce.dtypes import TOLERANCES, Array, is_float
from onnxce.errors import InputError, blaming
from onnxce.files import MAX_SETTINGS_BYTES, PathLike, reading
from onnxce.graph.model_files import MAX_MODEL_BYTES, read_model
from onnxce.npy_files import open_npy
from onnxce.numpy_reference import reference
from onnxce.verification.cases import hard_cases
from onnxce.verification.comparison import Check, Comparator, compare_output, unit_of
from onnxce.verification.data_sets import MODEL, SETS, read_inputs, read_tensor, replacing_sets, write_set
from onnxce.verification.report import Report, worst_of

INDEX = "cases.json"
_SUFFIXES = (".pb", ".npy", ".raw", ".bin")


def check_beside_test_data(output: Path, folder: Path) -> None:
    """Refuse another output that would replace a part of the test data, or be lost with it."""
    output, folder = output.resolve(), folder.resolve()
    if output in (folder, folder / INDEX) or any(map(output.is_relative_to, folder.glob(SETS))):
        raise InputError(f"the output {output} is a part of the test data; choose another name")


def write_test_data(model: onnx.ModelProto, config: Configuration, path: PathLike) -> int:
    """Write `model.onnx`, the sets and an index into a folder, and return the number of sets."""
    precision = Comparator(config.dtype, config.target).precision
    families: dict[str, str] = {}
    tolerance = TOLERANCES[precision]._asdict()
    if "grad" in config.outputs:
        tolerance["grad_atol"] = tolerance["atol"] * unit_of(config, "grad")
    # A plain comparison on a board cannot judge a NaN, nor a large number that stands for infinity.
    judgeable = np.isfinite if config.target.has("no_infinity") else lambda values: ~np.isnan(values)
    with replacing_sets(Path(path), INDEX) as folder:
        for case in hard_cases(config, precision, guards=False):
            want = reference(config.loss, **case.inputs, outputs=config.outputs, grad_scale=config.grad_scale)
            if not all(judgeable(values).all() for values in want.values()):
                continue
            with np.errstate(over="ignore"):
                outputs = {name: values.astype(config.output(name)[0]) for name, values in want.items()}
            families[write_set(folder, len(families), {"input": case.inputs, "output": outputs})] = case.family
        (folder / MODEL).write_bytes(model.SerializeToString())
        (folder / INDEX).write_text(json.dumps({**tolerance, "families": families}, indent=2))
    return len(families)


def verify_results(board: Path, results: Path) -> Report:
    """The reference is computed again from the inputs, since the stored outputs are rounded."""
    with reading(board / INDEX, "the index of a folder from export --test-data", MAX_SETTINGS_BYTES) as index:
        families = {str(name): str(family) for name, family in json.loads(index.read_bytes())["families"].items()}
    config, _ = Configuration.from_metadata(read_model(board / MODEL).metadata_props)
    if config is None:
        raise InputError(f"{board / MODEL} is not the loss graph that export --test-data wrote")
    if not results.is_dir():
        raise InputError(f"{results}: no such folder of results")
    if results.samefile(board):
        raise InputError(f"the results cannot be in {board} itself, whose outputs are the expected ones")
    files = {name: [_find(results / name, *each) for each in enumerate(config.outputs)] for name in families}
    if not any(map(any, files.values())):
        example = results / next(iter(families), "test_data_set_0") / "output_0"
        raise InputError(f"{results} has no results; the first would be {example} with {', '.join(_SUFFIXES)}")
    comparator = Comparator(config.dtype, config.target)
    checks = (c for name in families for c in _judge(config, comparator, board / name, families[name], files[name]))
    return Report(
        checks=tuple(worst_of(checks)),
        provider=f"the runtime that wrote {results}",
        simulated=False,
        placement={},
        dtype=config.dtype,
        precision=comparator.precision,
        target=config.target.name,
        lowering=config.lowering,
    )


def _find(folder: Path, number: int, output: str) -> Path | None:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    found = [f for f in files if f.stem.lower() in (f"output_{number}", output) and f.suffix.lower() in _SUFFIXES]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} could each be the output {output!r}; remove one")
    return found[0] if found else None


def _judge(
    config: Configuration, comparator: Comparator, given: Path, family: str, files: list[Path | None]
) -> Iterator[Check]:
    inputs = read_inputs(given, list(config.inputs()))
    with blaming(given):
        want = reference(config.loss, **inputs, outputs=config.outputs, grad_scale=config.grad_scale)
    for name, file in zip(config.outputs, files, strict=True):
        if file is None:
            yield Check(family, name, math.inf, note=f"there is no result for {given.name}")
        else:
            got = _read(file, config.output(name)[0], want[name].shape)
            yield compare_output(config, comparator, family, name, inputs, got, want[name])


def _read(file: Path, dtype: str, shape: tuple[int, ...]) -> Array:
    """Runtimes add and drop axes of size 1, and a bare dump has no shape at all."""
    if file.suffix.lower() == ".pb":
        values = read_tensor(file)
    elif file.suffix.lower() == ".npy":
        with reading(file, "a NumPy .npy file", MAX_MODEL_BYTES):
            open_npy(file)
            values = np.load(file)
    else:
        count, size = math.prod(shape), file.stat().st_size
        stored_as = next((each for each in (dtype, "float32") if size == count * np.dtype(each).itemsize), None)
        if stored_as is None:
            raise InputError(f"{file} has {size:,} bytes, which is not {count:,} values of {dtype}")
        values = np.fromfile(file, stored_as).reshape(shape)
    if not is_float(values.dtype):
        raise InputError(f"{file} has values of type {values.dtype}, not floating point")
    return values.reshape(shape) if values.squeeze().shape == tuple(size for size in shape if size != 1) else values
