"""Importing onnx-ir without SymPy, which is a third of a command's start-up and a quarter of its memory.

onnx-ir needs SymPy only for arithmetic on symbolic sizes, which onnxce does not ask of it.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# onnx-ir puts these in a table as it is imported. Any other use of SymPy imports it after all.
_CALLED_LATER = ("Max", "Min", "Mod", "floor", "sqrt")


class _DeferredSympy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _CALLED_LATER and self._stands_in():
            return lambda *arguments, **keywords: getattr(self, name)(*arguments, **keywords)
        self.step_aside()
        return getattr(import_module("sympy"), name)

    def _stands_in(self) -> bool:
        return sys.modules.get("sympy") is self

    def step_aside(self) -> None:
        if self._stands_in():
            del sys.modules["sympy"]


def import_onnx_ir() -> None:
    deferred = _DeferredSympy("sympy")
    sys.modules.setdefault("sympy", deferred)
    try:
        import_module("onnx_ir")
    finally:
        deferred.step_aside()
