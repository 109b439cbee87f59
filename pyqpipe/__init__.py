"""A model compression compiler: smaller and faster models, with proof that they still answer right."""

import importlib
from typing import TYPE_CHECKING, Any

from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.analysis.analyze import analyze
    from pyqpipe.analysis.search import TargetNotMet, search
    from pyqpipe.benchmarking import bench
    from pyqpipe.calibration import Calibration, calibrate
    from pyqpipe.compiled import Compiled
    from pyqpipe.compiler import compile
    from pyqpipe.compression import compress, run_passes
    from pyqpipe.device_arrays import DeviceArray
    from pyqpipe.images import Images
    from pyqpipe.inspection import inspect
    from pyqpipe.loading import load
    from pyqpipe.model import Model
    from pyqpipe.recalibration import channel_ranges, recalibrate
    from pyqpipe.recipe import Recipe
    from pyqpipe.regions import fake_quantized_op_counts, region_report
    from pyqpipe.sentences import Sentences
    from pyqpipe.session import Session
    from pyqpipe.validation.report import Report
    from pyqpipe.validation.validate import validate

__all__ = [
    "Calibration",
    "Compiled",
    "DeviceArray",
    "Error",
    "Images",
    "Model",
    "Recipe",
    "Report",
    "Sentences",
    "Session",
    "TargetNotMet",
    "analyze",
    "bench",
    "calibrate",
    "channel_ranges",
    "compile",
    "compress",
    "fake_quantized_op_counts",
    "inspect",
    "load",
    "recalibrate",
    "region_report",
    "run_passes",
    "search",
    "validate",
]

# Imported on first use, so that a server that only runs a Session needs neither MLIR nor ONNX.
_HOMES = {
    "Calibration": "calibration",
    "Compiled": "compiled",
    "Images": "images",
    "DeviceArray": "device_arrays",
    "Model": "model",
    "Recipe": "recipe",
    "Report": "validation.report",
    "Sentences": "sentences",
    "Session": "session",
    "TargetNotMet": "analysis.search",
    "analyze": "analysis.analyze",
    "bench": "benchmarking",
    "calibrate": "calibration",
    "compile": "compiler",
    "compress": "compression",
    "channel_ranges": "recalibration",
    "fake_quantized_op_counts": "regions",
    "inspect": "inspection",
    "load": "loading",
    "recalibrate": "recalibration",
    "region_report": "regions",
    "run_passes": "compression",
    "search": "analysis.search",
    "validate": "validation.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pyqpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pyqpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
