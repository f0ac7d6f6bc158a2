"""ONNX Runtime's own quantisers, for one weight at a time."""

import logging
from importlib import import_module
from typing import Any

import numpy as np
import onnx

from onnxce.dtypes import Array


def _module(name: str) -> Any:
    """Importing one would set up the caller's root logger, unless that has a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return import_module(f"onnxruntime.quantization.{name}")
    finally:
        logging.root.removeHandler(handler)


def per_channel(weight: Array, axis: int, is_signed: bool, is_symmetric: bool) -> list[Array]:
    """8-bit integers, with a scale and a zero point for each place along the axis."""
    quantise = _module("quant_utils").quantize_data
    kind = onnx.TensorProto.INT8 if is_signed else onnx.TensorProto.UINT8
    channels = (quantise(np.array(each, ndmin=1), kind, is_symmetric) for each in np.moveaxis(weight, axis, 0))
    zero_points, scales, integers = map(np.stack, zip(*channels, strict=True))
    return [np.moveaxis(integers, 0, axis), scales.astype(weight.dtype), zero_points]


def in_blocks(weight: Array, block_size: int, is_symmetric: bool) -> list[Array]:
    """The inputs of an 8-bit MatMulNBits."""
    module = _module("matmul_nbits_quantizer")
    config = module.DefaultWeightOnlyQuantConfig(block_size, is_symmetric, bits=8)
    integers, scales, zero_points = module.DefaultWeightOnlyQuantizer(config).qbits_block_quant(
        np.array(weight, order="C")
    )
    return [integers, scales] if is_symmetric else [integers, scales, zero_points]
