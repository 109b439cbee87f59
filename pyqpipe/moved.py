"""Released modules that now lie in a step's folder still import under their first names."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOMES = {
    "analysis.errors": "simulation.errors",
    "analysis.health": "compression.health",
    "analysis.simulations": "simulation.opened",
    "analysis.sites": "simulation.sites",
    "array_files": "samples.array_files",
    "compiled": "session.compiled",
    "cuda_driver": "session.drivers.cuda",
    "device_arrays": "session.device_arrays",
    "devices": "session.devices",
    "emulator": "compiler.emulator",
    "executors": "calibration.executors",
    "extras": "support.extras",
    "files": "support.files",
    "hardware": "session.hardware",
    "header": "model.header",
    "images": "samples.images",
    "index_bounds": "model.index_bounds",
    "inputs": "session.inputs",
    "inspection": "analysis.inspection",
    "iree_compile": "compiler.iree_compile",
    "mlir_files": "model.mlir_files",
    "onnx_import": "loading.onnx_import",
    "output_arrays": "samples.output_arrays",
    "probe": "calibration.probe",
    "profiling": "benchmarking.profiling",
    "progress": "support.progress",
    "ptx": "compiler.ptx",
    "raw_samples": "samples.raw",
    "recalibration": "calibration.recalibration",
    "recipe_files": "recipe.files",
    "recipe_tables": "recipe.tables",
    "regions": "analysis.regions",
    "sample_layout": "samples.layout",
    "sample_sources": "samples.sources",
    "sentences": "samples.sentences",
    "signature": "session.signature",
    "summary": "model.summary",
    "tables": "support.tables",
    "targets": "compiler.targets",
    "torch_input": "loading.torch_input",
    "validation.metrics": "simulation.metrics",
    "validation.onnx_runtime": "simulation.onnx_runtime",
}


class Moved(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        return ModuleSpec(name, self) if package == "pyqpipe" and module in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        """Python hands out whatever `sys.modules` holds afterwards, so both names give one module."""
        home = _HOMES[module.__name__.removeprefix("pyqpipe.")]
        sys.modules[module.__name__] = importlib.import_module(f"pyqpipe.{home}")
