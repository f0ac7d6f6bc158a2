"""The nodes at fault as a model with one test data set, to send to the device's vendor."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxce.diagnosis.suspect import Suspect
from onnxce.errors import InputError
from onnxce.graph.model_files import serialize_whole
from onnxce.verification.data_sets import MODEL, check_folder, replacing_sets, write_set

INDEX = "reproducer.json"


def check_reproducer(folder: Path, inputs: Sequence[Path]) -> None:
    check_folder(folder, INDEX)
    for file in inputs:
        if folder.exists() and (folder / INDEX).exists() and file.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the reproducer in {folder} would replace the input {file}; choose another folder")


def write_reproducer(folder: Path, suspect: Suspect, facts: Mapping[str, Any]) -> None:
    """The expected outputs are the reference's. The device's own lie beside them, as `device_output_K.pb`."""
    model = suspect.model.cutter.model_of(suspect.part)
    for node in model.graph.all_nodes():  # A vendor needs nothing of what exporters leave there.
        node.metadata_props.clear()
        node.doc_string = None
    kinds = {"input": suspect.inputs, "output": suspect.want, "device_output": suspect.got}
    with replacing_sets(folder, INDEX) as scratch:
        (scratch / MODEL).write_bytes(serialize_whole(model))
        named = {kind: {str(value.name): array for value, array in each.items()} for kind, each in kinds.items()}
        write_set(scratch, 0, named)
        (scratch / INDEX).write_text(json.dumps(facts, indent=2), encoding="utf-8")
