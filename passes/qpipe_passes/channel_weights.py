"""A contraction's weight, seen by the channels of its input."""

import math
from typing import Any

import numpy as np

from qpipe_dialect.tensors import shape_of
from qpipe_passes.graph import kind, onnx_attribute


def input_axis(op: Any) -> int | None:
    """The channel axis of a contraction's input, unless the input is transposed."""
    if kind(op) in ("Conv", "ConvTranspose"):
        return 1
    return None if onnx_attribute(op, "transA") else len(shape_of(op.operands[0])) - 1


def has_outputs_first(op: Any) -> bool:
    return kind(op) == "Conv" or bool(onnx_attribute(op, "transB"))


def by_channels(op: Any, weight: np.ndarray) -> np.ndarray:
    """A view of the second operand as [group, output, input, tap]."""
    groups = onnx_attribute(op, "group", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return grouped if has_outputs_first(op) else grouped.swapaxes(1, 2)


def mean_result(op: Any, weight: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The mean of each output channel before the bias, given those of the input. It leaves padding out of account."""
    arranged = by_channels(op, weight)
    sums = np.einsum("goit,gi->go", arranged, means.reshape(len(arranged), -1), dtype=np.float64).reshape(-1)
    phases = math.prod(onnx_attribute(op, "strides", ())) if kind(op) == "ConvTranspose" else 1
    return sums * onnx_attribute(op, "alpha", 1.0) / phases
