"""A model as ONNX, and a hard tree as JSON or as a Python function."""
