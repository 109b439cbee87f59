"""Runs the passes that compress a model."""

from pyqpipe.compression.compressing import compress, run_passes

__all__ = ["compress", "run_passes"]
