"""Reads an ONNX model and brings it to the one form that the importer knows."""

from pyqpipe.loading.onnx_input.pipeline import CleanModel, read_model

__all__ = ["CleanModel", "read_model"]
