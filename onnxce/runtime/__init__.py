"""Running graphs. The only part of onnxce that imports onnxruntime."""
