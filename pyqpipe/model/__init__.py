"""A model between loading and compiling, and what it can do by itself: summarize, and save as IR or as ONNX."""

from pyqpipe.model.model import Model

__all__ = ["Model"]
