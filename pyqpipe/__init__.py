"""A model compression compiler: smaller and faster models, with proof that they still answer right."""

import importlib
from typing import TYPE_CHECKING, Any

from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.calibration import Calibration, calibrate
    from pyqpipe.compiled import Compiled
    from pyqpipe.compiler import compile
    from pyqpipe.compression import compress, run_passes
    from pyqpipe.loading import load
    from pyqpipe.model import Model
    from pyqpipe.recipe import Recipe
    from pyqpipe.session import Session
    from pyqpipe.validation.report import Report
    from pyqpipe.validation.validate import validate

__all__ = [
    "Calibration",
    "Compiled",
    "Error",
    "Model",
    "Recipe",
    "Report",
    "Session",
    "calibrate",
    "compile",
    "compress",
    "load",
    "run_passes",
    "validate",
]

# Imported on first use, so that a server that only runs a Session needs neither MLIR nor ONNX.
_HOMES = {
    "Calibration": "calibration",
    "Compiled": "compiled",
    "Model": "model",
    "Recipe": "recipe",
    "Report": "validation.report",
    "Session": "session",
    "calibrate": "calibration",
    "compile": "compiler",
    "compress": "compression",
    "load": "loading",
    "run_passes": "compression",
    "validate": "validation.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pyqpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pyqpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
