"""Importing transformers, for its tokenizers and image processors alone."""

import os
from types import ModuleType

from onnxce.errors import import_extra


def import_transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that there is no PyTorch.
    return import_extra("transformers", "transformers")
