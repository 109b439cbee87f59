"""From ONNX, PyTorch or our own files to a model."""

from pyqpipe.loading.sources import Source, load, load_or_open

__all__ = ["Source", "load", "load_or_open"]
