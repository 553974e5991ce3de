"""SavedModel, LiteRT and ONNX: writing them, and running them in this process."""
