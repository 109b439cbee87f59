"""Turns an average pool into a depthwise convolution. On codes, its weights are one, and it accumulates in integers."""

import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, codes_of, node_name, onnx_op, replace
from qpipe_passes.patterns import average_window
from qpipe_passes.program import Program


def _coded(program: Program, name: str, ones: np.ndarray, scale: np.ndarray) -> ir.Value:
    parts = program.weight(f"{name}.ones", ones), program.weight(f"{name}.scale", scale), None
    return ops.AffineDequantize(*parts, [0] * ones.ndim, tensor_type(ones.shape, np.float32)).output


@dataclass(frozen=True)
class AveragesToConvs(Pass):
    name = "averages-to-convs"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if not (window := average_window(program, op)):
                continue
            on_codes = dtype_of(codes_of(op.operands[0])[0]).itemsize == 1
            if not on_codes and not isinstance(op, onnx_ops.AveragePool):  # a whole plane's mean is a plain reduction
                continue
            name, channels = node_name(op), shape_of(op.result)[1] or 0
            ones = np.ones((channels, 1, *window.sizes), np.int8)
            scale = np.full((1,) * ones.ndim, 1 / math.prod(window.sizes), np.float32)
            with before(op):
                weight = (
                    _coded(program, name, ones, scale) if on_codes else program.weight(f"{name}.shares", ones * scale)
                )
                steps = {"strides": window.strides, "dilations": window.dilations, "pads": window.before + window.after}
                conv = onnx_op("Conv", [op.operands[0], weight], op.result.type, group=channels, **steps)
            replace(op.result, conv)
