"""Suites that judge pyqpipe on many small ONNX graphs. docs/conformance.md says how to run them."""
