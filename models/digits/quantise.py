"""Write int8.onnx and int4.onnx beside this script: model.onnx with its weights quantised by ONNX Runtime."""

from pathlib import Path

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

FOLDER = Path(__file__).parent

for bits in (8, 4):
    model = ONNXModel(onnx.load(FOLDER / "model.onnx"))
    model.replace_gemm_with_matmul()
    quantiser = MatMulNBitsQuantizer(model.model, bits=bits, block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, FOLDER / f"int{bits}.onnx")
