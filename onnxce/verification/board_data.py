"""The hard inputs with their expected outputs, in ONNX's test_data_set_N layout, for boards without Python."""

import json
from pathlib import Path

import numpy as np
import onnx

from onnxce.configuration import Configuration
from onnxce.dtypes import TOLERANCES
from onnxce.errors import InputError
from onnxce.files import PathLike
from onnxce.numpy_reference import reference
from onnxce.verification.cases import hard_cases
from onnxce.verification.comparison import Comparator, unit_of
from onnxce.verification.data_sets import MODEL, SETS, replacing_sets, write_set

INDEX = "cases.json"


def check_beside_test_data(output: Path, folder: Path) -> None:
    """Refuse another output that would replace a part of the test data, or be lost with it."""
    output, folder = output.resolve(), folder.resolve()
    if output in (folder, folder / INDEX) or any(map(output.is_relative_to, folder.glob(SETS))):
        raise InputError(f"the output {output} is a part of the test data; choose another name")


def write_test_data(model: onnx.ModelProto, config: Configuration, path: PathLike) -> int:
    """Write `model.onnx`, the sets and an index into a folder, and return the number of sets."""
    with replacing_sets(Path(path), INDEX) as scratch:
        return _write(model, config, scratch)


def _write(model: onnx.ModelProto, config: Configuration, folder: Path) -> int:
    precision = Comparator(config.dtype, config.target).precision
    families: dict[str, str] = {}
    for case in hard_cases(config, precision, guards=False):
        want = reference(config.loss, **case.inputs, outputs=config.outputs, grad_scale=config.grad_scale)
        # A plain comparison on a board cannot judge a NaN, nor a large number that stands for infinity.
        judgeable = np.isfinite if config.target.has("no_infinity") else lambda values: ~np.isnan(values)
        if not all(judgeable(values).all() for values in want.values()):
            continue
        with np.errstate(over="ignore"):
            outputs = {name: values.astype(config.output(name)[0]) for name, values in want.items()}
        families[write_set(folder, len(families), {"input": case.inputs, "output": outputs})] = case.family
    (folder / MODEL).write_bytes(model.SerializeToString())
    tolerance = TOLERANCES[precision]._asdict()
    if "grad" in config.outputs:
        tolerance["grad_atol"] = tolerance["atol"] * unit_of(config, "grad")
    (folder / INDEX).write_text(json.dumps({**tolerance, "families": families}, indent=2))
    return len(families)
