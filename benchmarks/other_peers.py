"""OpenVINO and stock IREE in int8, each set up to do its best."""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import iree.runtime as rt
import numpy as np
import onnx

import peers
from peers import Inputs, Runner
from pyqpipe.compiler.iree_compile import iree_compile
from pyqpipe.session.drivers import CPU
from pyqpipe.support.files import writing

OPENVINO, STOCK_IREE = "OpenVINO int8", "stock IREE int8"

_IREE_STACK = 1 << 20  # its kernels for transformers need more than the default
_IREE_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-llvmcpu-enable-ukernels=all",
    f"--iree-llvmcpu-stack-allocation-limit={_IREE_STACK}",
)
_IREE_TRANSFORMER_FLAGS = ("--iree-opt-data-tiling",)
_IREE_CONVOLUTION_FLAGS = (
    "--iree-opt-experimental-early-data-tiling",
    "--iree-global-opt-use-im2col-for-convs",
    "--iree-global-opt-enable-qdq-to-integer-math",
)


@dataclass(frozen=True)
class OpenVino(peers.Peer):
    def start(self, threads: int) -> Runner:
        import openvino

        # What is not int8 stays float32, as it does for the others.
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(self.path.with_suffix(".xml"), "CPU", settings)
        request = compiled.create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True)[0]


@dataclass(frozen=True)
class StockIree(peers.Peer):
    inputs: tuple[str, ...] = ()

    def start(self, threads: int) -> Runner:
        rt.flags.parse_flags(f"--task_worker_stack_size={4 * _IREE_STACK}")
        context = rt.SystemContext(config=rt.Config(device=CPU.open(threads).hal))
        context.add_vm_module(rt.VmModule.mmap(context.instance, str(self.path)))
        function = context.modules.module.main

        def run(inputs: Inputs) -> np.ndarray:
            return function(*(inputs[name] for name in self.inputs)).to_host().copy()

        run.context = context  # a function does not keep its device alive
        return run


def openvino_int8(model: Path, calibration: Iterable[Inputs], folder: Path, *, transformer: bool) -> peers.Peer:
    path = folder / f"{model.stem}.openvino.bin"
    if peers.is_stale(path, model):
        import nncf
        import openvino

        nncf.set_log_level(logging.ERROR)
        kind, samples = nncf.ModelType.TRANSFORMER if transformer else None, nncf.Dataset(list(calibration))
        quantized = nncf.quantize(openvino.Core().read_model(model), samples, model_type=kind)
        openvino.save_model(quantized, path.with_suffix(".xml"), compress_to_fp16=False)
    return OpenVino(OPENVINO, path)


def stock_iree(model: Path, calibration: Iterable[Inputs], folder: Path, *, transformer: bool) -> peers.Peer:
    """From a symmetric int8 file of ONNX Runtime's quantizer: IREE is several times slower on uint8."""
    path = folder / f"{model.stem}.stock.vmfb"
    if peers.is_stale(path, model):
        with tempfile.TemporaryDirectory(dir=folder) as scratch, writing(path) as (temporary,):
            quantized, imported = Path(scratch, "model.onnx"), Path(scratch, "model.mlir")
            peers.quantize_static(model, quantized, calibration, transformer, symmetric=True)
            renamed = onnx.load(quantized)
            renamed.graph.name = "main"
            onnx.save(renamed, quantized)
            importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
            subprocess.run([*importer, quantized, "-o", imported], check=True)
            flags = _IREE_TRANSFORMER_FLAGS if transformer else _IREE_CONVOLUTION_FLAGS
            iree_compile(imported, temporary, (*_IREE_FLAGS, *flags))
    return StockIree(STOCK_IREE, path, inputs=tuple(next(iter(calibration))))
