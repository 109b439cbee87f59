"""ONNX Runtime in float32 and in int8, each set up to do its best."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization

from pyqpipe.support.files import writing
from timing import processor

Inputs = dict[str, np.ndarray]
Runner = Callable[[Inputs], np.ndarray]

FLOAT = "ONNX Runtime float32"


@dataclass(frozen=True)
class Peer:
    """One way to run a model. One that is `saturating` clips its 16-bit sums, so it is shown but never the best."""

    name: str
    path: Path
    exact_setting: bool = False
    saturating: bool = False
    disabled_optimizers: tuple[str, ...] = ()

    def start(self, threads: int) -> Runner:
        """A function from the inputs to the first output."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Or its idle workers would spin through the next contestant's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.exact_setting:
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = ort.InferenceSession(
            self.path, options, ["CPUExecutionProvider"], disabled_optimizers=list(self.disabled_optimizers)
        )
        return lambda inputs: session.run(None, inputs)[0]


def is_stale(path: Path, source: Path) -> bool:
    return not path.exists() or path.stat().st_mtime < source.stat().st_mtime


def saturates() -> bool:
    """Whether ONNX Runtime's default int8 kernels can overflow on this processor."""
    _, features = processor()
    return "avx2" in features and not features & {"avx512_vnni", "avx_vnni"}


def onnx_runtime(model: Path, calibration: Iterable[Inputs], folder: Path, *, transformer: bool) -> list[Peer]:
    """The float model, then each int8 variant. Quantized files stay in `folder` until the model changes."""
    quantizers: dict[str, Callable[[Path, Path], None]] = {
        "static": lambda source, out: quantize_static(source, out, calibration, transformer)
    }
    if transformer:
        quantizers["dynamic"] = quantize_dynamic
    peers = [Peer(FLOAT, model)]
    for kind, quantize in quantizers.items():
        path = folder / f"{model.stem}.ort-{kind}.onnx"
        if is_stale(path, model):
            logging.getLogger().setLevel(logging.ERROR)  # The quantizer warns of each tensor that it leaves alone.
            with writing(path) as (temporary,):
                quantize(model, temporary)
        name = f"ONNX Runtime int8, {kind}"
        disabled = ("MatMulAddFusion",) if transformer else ()
        peers.append(Peer(name, path, exact_setting=saturates(), disabled_optimizers=disabled))
        if saturates():
            peers.append(Peer(f"{name}, saturating", path, saturating=True, disabled_optimizers=disabled))
    return peers


def prepare(source: Path, out: Path, transformer: bool) -> None:
    model = onnx.load(source)
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        source = out.with_name("upgraded.onnx")
        onnx.save(onnx.version_converter.convert_version(model, 17), source)  # Older opsets lack per-channel scales.
    # Its optimizer would turn a transformer's MatMuls into Gemms, which it runs slower in int8.
    quantization.quant_pre_process(source, out, skip_optimization=transformer, skip_symbolic_shape=True)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[Inputs]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Inputs | None:
        return next(self._samples, None)


def quantize_static(
    source: Path, out: Path, calibration: Iterable[Inputs], transformer: bool, *, symmetric: bool = False
) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        prepared = Path(scratch, "prepared.onnx")
        prepare(source, prepared, transformer)
        # By default it also quantizes the attention mask, which ruins a transformer.
        products = ["MatMul", "Gemm"]
        quantization.quantize_static(
            prepared,
            out,
            Reader(calibration),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            weight_type=quantization.QuantType.QInt8,
            activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
            op_types_to_quantize=products if transformer else None,
            nodes_to_quantize=_nodes_with_weights(prepared, products) if transformer else None,
            extra_options={
                "OpTypesToExcludeOutputQuantization": products if transformer else [],
                "ActivationSymmetric": symmetric,
            },
        )


def quantize_dynamic(source: Path, out: Path) -> None:
    quantization.quantize_dynamic(
        source, out, op_types_to_quantize=["MatMul"], per_channel=True, weight_type=quantization.QuantType.QInt8
    )


def _nodes_with_weights(model: Path, op_types: list[str]) -> list[str]:
    graph = onnx.load(model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [node.name for node in graph.node if node.op_type in op_types and node.input[1] in weights]
