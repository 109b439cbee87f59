"""Runs IR in ONNX Runtime, with no compile, and measures how close its tensors are to the float model's."""
