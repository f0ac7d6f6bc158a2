"""What a repair writes: the model and the files that an evaluation seeks beside it, or else a reproducer."""

import filecmp
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.data import preprocessor, tokenizer_files
from onnxce.data.model_folder import CONFIGS, ModelFolder
from onnxce.data.readers import files_of
from onnxce.diagnosis.subgraph import FailingSubgraph, check_reproducer, write_reproducer
from onnxce.errors import InputError
from onnxce.files import PathLike, Snapshot, check_output, check_outputs, write_atomically
from onnxce.findings import note
from onnxce.graph.model_files import external_tensors, load_weights, remove_source_traces, weight_bytes, write_model
from onnxce.repairing.faults import CutOut
from onnxce.repairing.running import CPU

_MOST_IN_ONE_FILE = 2 * 10**9


class Outputs:
    """It refuses at once what could not be written at the end, or would replace a file that is read."""

    def __init__(
        self,
        model: PathLike,
        reproducer: PathLike | None,
        model_files: Sequence[Path],
        baseline_files: Sequence[Path],
        data: Sequence[Path],
        options: Mapping[str, Any],
    ) -> None:
        self.model, self._snapshot = Path(model), Snapshot([*model_files, *baseline_files])
        self._model_files = model_files
        models: list[Path | None] = [*model_files[:1], *baseline_files[:1]]
        # The data is read as `compare` would, by the baseline's files. The output gets the model's own, if it has any.
        described = [each for each in models if any(_side_files(each, {}).values())] or models or [None]
        self.described_by, beside = described[-1], _side_files(described[0], options)
        named = (each for each in (*beside.values(), options.get("classes")) if isinstance(each, str | Path))
        read = [
            *model_files,
            *baseline_files,
            *(file for path in data for file in files_of(path)),
            *filter(os.path.isfile, named),
        ]
        self._read = list(map(Path, read))
        check_outputs([self.model, f"{self.model}.data"], self._read)
        self.reproducer = self.model.with_suffix(".reproducer") if reproducer is None else Path(reproducer)
        if self.reproducer.resolve() == self.model.resolve():
            raise InputError(f"{model} is named for both the model and the reproducer")
        check_reproducer(self.reproducer, self._read)
        self._copies = _copies_for(self.model, beside)

    def write_model(self, model: ir.Model, is_unchanged: bool) -> int:
        """It comes last, so that it is never there without its files. Returns its size."""
        self._snapshot.require_unchanged()
        for copy, source in self._copies.items():
            write_atomically(copy, source.read_bytes())
        if self._copies:
            note("copied", f"these are copied beside the output: {', '.join(copy.name for copy in self._copies)}")
        if is_unchanged and len(self._model_files) == 1:
            write_atomically(self.model, self._model_files[0].read_bytes())
            return self.model.stat().st_size
        remove_source_traces(model := model.clone())
        if len(self._model_files) < 2 and weight_bytes(model) < _MOST_IN_ONE_FILE:
            load_weights(model)  # One file stays one, whatever it has from the baseline.
        has_data = any(external_tensors(model))
        size = len(write_model(model, self.model, self._read))
        return size + (os.path.getsize(f"{self.model}.data") if has_data else 0)

    def write_reproducer(self, fault: CutOut, facts: Mapping[str, Any]) -> None:
        """Nodes that the device does not run have the CPU's outputs alone."""
        subgraph, job = fault.outcome, fault.draft.job
        if not isinstance(subgraph, FailingSubgraph):
            job.clock.lift_limit()
            on_cpu = CutOut.tried(fault.draft, fault.points, fault.sample, CPU).outcome
            assert isinstance(on_cpu, FailingSubgraph)
            subgraph = replace(on_cpu, got={})
        write_reproducer(self.reproducer, subgraph, job.device, facts)


def _side_files(model: Path | None, options: Mapping[str, Any]) -> dict[str, Path | None]:
    """By the name that is sought. A tokenizer or preprocessor that the options name takes precedence."""
    folder = ModelFolder.beside(model)
    names = (*CONFIGS, *tokenizer_files.ALL_FILES, *preprocessor.FILES)
    sources = {name: folder.file(name) for name in names} if model else {}
    if "tokenizer" in options:
        main, _ = tokenizer_files.locate_tokenizer(options["tokenizer"], folder)
        is_alone = main.name not in tokenizer_files.ALL_FILES
        own = ModelFolder() if is_alone else ModelFolder(main.parent)
        sources |= {name: own.file(name) for name in tokenizer_files.ALL_FILES}
        sources[tokenizer_files.FILE_NAME if is_alone else main.name] = main
    if "preprocessor" in options and (file := preprocessor.locate_preprocessor(options["preprocessor"], folder)):
        sources[file.name if file.name in names else preprocessor.PREPROCESSOR] = file
    return sources


def _copies_for(output: Path, sources: Mapping[str, Path | None]) -> dict[Path, Path]:
    """For each that the output lacks, the file to copy."""
    if output.name in sources:
        raise InputError(f"the output cannot be named {output.name}, since that is a file beside a model")
    beside_output, copies = ModelFolder.beside(output), {}
    for name, source in sources.items():
        there = beside_output.file(name)
        if there is None and source is not None:
            copies[check_output(output.with_name(name))] = source
        elif there is not None and not (source is not None and filecmp.cmp(source, there, shallow=False)):
            found = f"{there} is not this model's, and an evaluation of {output.name} would read it"
            raise InputError(f"{found}; write the output to another folder")
    return copies
