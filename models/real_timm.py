"""timm itself, from .venv-timm. Import it before transformers, and only in a process that needs no image from that."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / ".venv-timm"))
try:
    import torchvision
except RuntimeError:  # Its compiled operators are for another build of PyTorch. No transform needs them.
    for name in [name for name in sys.modules if name.startswith("torchvision")]:
        del sys.modules[name]
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision

import timm

__all__ = ["timm", "torchvision"]
