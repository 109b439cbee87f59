"""A model compression compiler: smaller and faster models, with proof that they still answer right."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from pyqpipe.moved import Moved
from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.analysis.analyze import analyze
    from pyqpipe.analysis.inspection import inspect
    from pyqpipe.analysis.regions import fake_quantized_op_counts, region_report
    from pyqpipe.analysis.search import TargetNotMet, search
    from pyqpipe.benchmarking import bench
    from pyqpipe.calibration import Calibration, calibrate
    from pyqpipe.calibration.recalibration import channel_ranges, recalibrate
    from pyqpipe.compiler import compile
    from pyqpipe.compression import compress, run_passes
    from pyqpipe.loading import load
    from pyqpipe.model import Model
    from pyqpipe.recipe import Recipe
    from pyqpipe.samples.images import Images
    from pyqpipe.samples.sentences import Sentences
    from pyqpipe.samples.text import Text
    from pyqpipe.session import Session
    from pyqpipe.session.answering.classifier import Classifier
    from pyqpipe.session.answering.encoder import Encoder
    from pyqpipe.session.compiled import Compiled
    from pyqpipe.session.device_arrays import DeviceArray
    from pyqpipe.session.generation.generator import Generator
    from pyqpipe.validation.report import Report
    from pyqpipe.validation.validate import validate

__all__ = [
    "Calibration",
    "Classifier",
    "Compiled",
    "DeviceArray",
    "Encoder",
    "Error",
    "Generator",
    "Images",
    "Model",
    "Recipe",
    "Report",
    "Sentences",
    "Session",
    "TargetNotMet",
    "Text",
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
    "Classifier": "session.answering.classifier",
    "Encoder": "session.answering.encoder",
    "Compiled": "session.compiled",
    "Images": "samples.images",
    "DeviceArray": "session.device_arrays",
    "Generator": "session.generation.generator",
    "Model": "model",
    "Recipe": "recipe",
    "Report": "validation.report",
    "Sentences": "samples.sentences",
    "Session": "session",
    "TargetNotMet": "analysis.search",
    "Text": "samples.text",
    "analyze": "analysis.analyze",
    "bench": "benchmarking",
    "calibrate": "calibration",
    "compile": "compiler",
    "compress": "compression",
    "channel_ranges": "calibration.recalibration",
    "fake_quantized_op_counts": "analysis.regions",
    "inspect": "analysis.inspection",
    "load": "loading",
    "recalibrate": "calibration.recalibration",
    "region_report": "analysis.regions",
    "run_passes": "compression",
    "search": "analysis.search",
    "validate": "validation.validate",
}

sys.meta_path.append(Moved())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pyqpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pyqpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
