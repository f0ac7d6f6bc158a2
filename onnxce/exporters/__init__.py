"""Lowering a loss to ONNX operators, alone or on a model."""
