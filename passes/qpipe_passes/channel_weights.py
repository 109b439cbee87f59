"""A contraction's weight, seen by the channels of its input."""

import math

import numpy as np

from qpipe_dialect.tensors import shape_of
from qpipe_passes import onnx_ops


def input_axis(op: onnx_ops.Contraction) -> int | None:
    """The channel axis of a contraction's input, unless the input is transposed."""
    if isinstance(op, onnx_ops.Convolution):
        return 1
    return None if op.trans_a else len(shape_of(op.input)) - 1


def has_outputs_first(op: onnx_ops.Contraction) -> bool:
    return isinstance(op, onnx_ops.Conv) or bool(op.trans_b)


def by_channels(op: onnx_ops.Contraction, weight: np.ndarray) -> np.ndarray:
    """A view of the second operand as [group, output, input, tap]."""
    groups = op.group
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return grouped if has_outputs_first(op) else grouped.swapaxes(1, 2)


def mean_result(op: onnx_ops.Contraction, weight: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The mean of each output channel before the bias, given those of the input. It leaves padding out of account."""
    arranged = by_channels(op, weight)
    sums = np.einsum("goit,gi->go", arranged, means.reshape(len(arranged), -1), dtype=np.float64).reshape(-1)
    phases = math.prod(op.strides) if isinstance(op, onnx_ops.ConvTranspose) else 1
    return sums * op.alpha / phases
