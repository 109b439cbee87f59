"""From a model to a `.vmfb`, with a file for each backend."""

from pyqpipe.compiler.building import build, compile

__all__ = ["build", "compile"]
