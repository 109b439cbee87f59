"""Codes whose scale and zero point are computed at run time."""

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes import onnx_ops


def dynamic_quantize(value: ir.Value, leading_axes: int) -> ops.DynamicQuantize:
    """The op, with one scale for each position along the first `leading_axes` axes."""
    shape = shape_of(value)
    scale, zero_point = (tensor_type(shape[:leading_axes], dtype) for dtype in (np.float32, np.uint8))
    return ops.DynamicQuantize(value, tensor_type(shape, np.uint8), scale, zero_point)


def separable_axes(op: onnx_ops.Contraction) -> int:
    """How many leading axes of the input no accumulation crosses: each row or sample can have its own scale."""
    if isinstance(op, onnx_ops.Convolution):
        return 1
    return 0 if op.trans_a else len(shape_of(op.input)) - 1
