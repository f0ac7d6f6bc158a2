"""ONNX's layout for test data: `model.onnx`, and `test_data_set_N` folders with a file for each tensor."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.files import check_output, reading, writing
from onnxce.graph.model_files import MAX_MODEL_BYTES

MODEL, SETS = "model.onnx", "test_data_set_*"


def check_folder(folder: Path, index: str) -> None:
    """The file `index` marks a folder's model and sets as ours to replace."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write test data to {folder}: it is not a folder")
    check_output(folder / index if folder.exists() else folder)
    if (others := [*sorted(folder.glob(SETS)), *folder.glob(MODEL)]) and not (folder / index).exists():
        raise InputError(f"{others[0]} was not written by onnxce for this purpose; choose another folder")


@contextmanager
def replacing_sets(folder: Path, index: str) -> Iterator[Path]:
    """Yield a scratch folder, whose content takes the place of the model and sets in `folder` only on success."""
    check_folder(folder, index)
    with writing(folder), TemporaryDirectory(".partial", ".", folder if folder.exists() else folder.parent) as scratch:
        yield Path(scratch)
        folder.mkdir(exist_ok=True)
        for old in folder.glob(SETS):
            shutil.rmtree(old)
        for entry in Path(scratch).iterdir():
            entry.replace(folder / entry.name)


def write_set(folder: Path, number: int, kinds: Mapping[str, Mapping[str, Array]]) -> str:
    """`kinds` has the named arrays for `input` and for `output`. Returns the set's name."""
    set_folder = folder / SETS.replace("*", str(number))
    set_folder.mkdir()
    for kind, arrays in kinds.items():
        for index, (name, array) in enumerate(arrays.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), set_folder / f"{kind}_{index}.pb")
    return set_folder.name


def read_tensor(path: Path) -> Array:
    with reading(path, "an ONNX tensor", MAX_MODEL_BYTES):
        tensor = onnx.load_tensor(path, "protobuf")
        if onnx.external_data_helper.uses_external_data(tensor):
            raise InputError(f"{path}: the tensor's values are in another file")
        return onnx.numpy_helper.to_array(tensor)


def read_inputs(set_folder: Path, names: Sequence[str]) -> dict[str, Array]:
    return {name: read_tensor(set_folder / f"input_{index}.pb") for index, name in enumerate(names)}
