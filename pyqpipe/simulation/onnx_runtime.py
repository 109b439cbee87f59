"""ONNX Runtime as the independent reference. It never serves a compiled model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from pyqpipe.model.onnx_export.files import write_model
from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.support.files import TemporaryFolder
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.program import Program

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _cause(error: Exception) -> str:
    return str(error).strip().splitlines()[0][-300:].rstrip(". ")


class Reference:
    def __init__(
        self,
        path: Path | onnx.ModelProto,
        *,
        optimized: bool,
        keep: object = None,
        as_written: bool = False,
        folder: Path | None = None,
        threads: int = 0,
    ) -> None:
        """`as_written` keeps the optimizer from moving, merging or adding roundings. `folder` has the external data
        of a proto."""
        try:
            import onnxruntime
        except ImportError:
            raise Error("ONNX Runtime is missing, so there is nothing to compare with. Install onnxruntime.") from None
        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the compiled model needs the cores next
        options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate without VNNI
        for switch in ("disable_quant_qdq", "disable_double_qdq_remover") if as_written else ():
            options.add_session_config_entry(f"session.{switch}", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        onnxruntime.disable_telemetry_events()
        try:
            content = path.SerializeToString() if isinstance(path, onnx.ModelProto) else path
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise Error(
                f"ONNX Runtime cannot load the model, so there is nothing to compare with: {_cause(error)}."
            ) from None
        self._keep = keep
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, np.ndarray], names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        names = list(names) or self._outputs
        try:
            return dict(zip(names, self._session.run(names, dict(feeds)), strict=True))
        except Exception as error:
            raise Error(
                f"ONNX Runtime cannot run the model: {_cause(error)}. Check that the samples suit it."
            ) from None


def open_model(model: onnx_ir.Model, *, quick: bool = False) -> Reference:
    """Runs a model unoptimized, so that ONNX Runtime does just what each node says.

    With `quick`, it decodes the weights once and fuses float ops, but still rounds just where the model does.
    """
    folder = TemporaryFolder()
    write_model(model, Path(folder.name) / "model.onnx", limit=0)
    return Reference(Path(folder.name) / "model.onnx", optimized=quick, keep=folder, as_written=quick)


def simulate(program: Program) -> Reference:
    with ir_context():
        model = Exporter(program).export()
    return open_model(model)
