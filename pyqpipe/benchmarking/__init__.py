"""How fast a model is, and where its time goes."""

from pyqpipe.benchmarking.timing import Benchmark, Timing, bench

__all__ = ["Benchmark", "Timing", "bench"]
