"""Copies of the ops that only move data, made to move codes."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.graph import literal, rebuild


def on_codes(op: ir.OpView, codes: Sequence[ir.Value], zero_point: int) -> list[ir.Value]:
    """The results of `op` with `codes` for the operands that it moves."""
    operands, dtype = [*codes, *list(op.operands)[len(codes) :]], dtype_of(codes[0])
    if isinstance(op, onnx_ops.Pad):
        operands[2:3] = [literal(np.array(zero_point, dtype))]
    return list(rebuild(op, operands, [tensor_type(shape_of(result), dtype) for result in op.results]).results)
