"""The files that an evaluation looks for beside a model, such as its tokenizer."""

import filecmp
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxce.data import preprocessor, tokenizer_files
from onnxce.data.model_folder import CONFIGS, ModelFolder
from onnxce.errors import InputError
from onnxce.files import check_output


def side_files(model: Path | None, output: Path, options: Mapping[str, Any]) -> dict[Path, Path]:
    """For each that the output lacks, the file to copy. A tokenizer or preprocessor that is named takes precedence."""
    folder, beside_output = ModelFolder.beside(model), ModelFolder.beside(output)
    sources = {name: folder.file(name) for name in (*CONFIGS, *tokenizer_files.ALL_FILES, *preprocessor.FILES)}
    if "tokenizer" in options:
        main, _ = tokenizer_files.locate_tokenizer(options["tokenizer"], folder)
        is_alone = main.name not in tokenizer_files.ALL_FILES
        own = ModelFolder() if is_alone else ModelFolder(main.parent)
        sources |= {name: own.file(name) for name in tokenizer_files.ALL_FILES}
        sources[tokenizer_files.FILE_NAME if is_alone else main.name] = main
    if "preprocessor" in options and (file := preprocessor.locate_preprocessor(options["preprocessor"], folder)):
        sources[file.name if file.name in sources else preprocessor.PREPROCESSOR] = file
    if not any(sources.values()) or (model is not None and output.parent.samefile(model.parent)):
        return {}
    copies = {}
    for name, source in sources.items():
        there = beside_output.file(name)
        if there is None and source is not None:
            copies[check_output(output.with_name(name))] = source
        elif there is not None and not (source is not None and filecmp.cmp(source, there, shallow=False)):
            found = f"{there} is not this model's, and an evaluation of {output.name} would read it"
            raise InputError(f"{found}; write the output to another folder")
    return copies
