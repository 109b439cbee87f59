"""A fused matmul or convolution in the one form that every lowering starts from.

Each row of the result is a patch of the input times a matrix of weights, for each group.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe_dialect import ops, reference
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Quantization, Step, Window
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import node_name
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS, TO_FLOAT
from qpipe_passes.lower.expr import Expr, Index, index
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor


def windowed_shape(op: Any, source: Tensor, window: Window, channels: Index) -> tuple[Index, ...]:
    lengths = []
    for axis, length in enumerate(source.shape[1:-1]):
        if isinstance(length, Expr):
            iree_ops.check(length >= window.shrink(axis), f"the input of {node_name(op)} is smaller than its window")
        lengths.append((length - window.shrink(axis)) // window.strides[axis] + 1)
    return (source.shape[0], *lengths, channels)


def check_sizes(op: Any, actual: tuple[Index, ...], wanted: tuple[Index, ...]) -> None:
    """The verifier cannot compare dynamic sizes, and a kernel would read past the shorter tensor."""
    for first, second in zip(actual[::-1], wanted[::-1], strict=False):
        if isinstance(first, Expr) or isinstance(second, Expr):
            iree_ops.check(index(first).equals(second), f"the operands of {node_name(op)} differ in size")


@dataclass(frozen=True)
class Contraction:
    op: Any
    source: Tensor
    quantization: Quantization | None
    window: Window | None
    groups: int
    columns: int  # of each group
    depth: int
    shape: tuple[Index, ...]
    dtype: np.dtype[Any]
    steps: tuple[Step, ...]
    extras: tuple[Tensor, ...]

    @staticmethod
    def of(op: Any) -> "Contraction":
        source, weight, window = Tensor.of(op.input), static_shape(op.weight), read(op, "window")
        channels, groups = weight[0 if window or read(op, "transposed") else 1], read(op, "groups", 1)
        shape = windowed_shape(op, source, window, channels) if window else (*source.shape[:-1], channels)
        extras = tuple(Tensor.of(extra) for extra in op.extras)
        for extra in extras:
            check_sizes(op, extra.shape, shape)
        sizes = groups, channels // groups, int(np.prod(weight)) // channels
        quantization, steps = read(op, "quantization"), read(op, "epilogue")
        return Contraction(op, source, quantization, window, *sizes, shape, dtype_of(op.output), steps, extras)

    def arrange(self, weight: np.ndarray) -> np.ndarray:
        """An array like the weight, as [group, column, depth]. Depth runs over the taps, then the channels."""
        if isinstance(self.op, ops.Conv):
            weight = np.moveaxis(weight, 1, -1)
        elif not read(self.op, "transposed"):
            weight = weight.T
        return weight.reshape(self.groups, self.columns, self.depth)


@dataclass(frozen=True)
class IntegerWeights:
    """int8 codes, and the epilogue that turns their sums into the op's result."""

    codes: np.ndarray
    steps: tuple[Step, ...]
    extras: tuple[Tensor, ...]

    @staticmethod
    def of(lowering: Lowering, contraction: Contraction, zero_point: int) -> "IntegerWeights":
        """`zero_point` is that of the input's codes as the lowering multiplies them."""
        weight, multipliers = reference.integer_weight(contraction.op, lowering.program.array)
        weight = contraction.arrange(weight if weight.dtype == np.int8 else weight.astype(np.int16))
        steps, vectors = [], []
        if zero_point:
            steps.append(Step("add"))
            vectors.append(-zero_point * weight.sum(-1, np.int32))
        if weight.dtype != np.int8:  # less its zero point, a channel may need a shift to fit int8
            shifts = np.maximum(weight.max(-1) - 127, 0) + np.minimum(weight.min(-1) + 128, 0)
            weight = (weight - shifts[..., None]).astype(np.int8)
            if shifts.any():
                steps.append(ADD_ROW_SUMS)
                vectors.append(shifts.astype(np.int32))
        extras = (lowering.parameter(vector.reshape(-1)) for vector in (*vectors, multipliers))
        return IntegerWeights(
            weight, (*steps, TO_FLOAT, Step("mul"), *contraction.steps), (*extras, *contraction.extras)
        )


def as_type(codes: Expr, dtype: type) -> Expr:
    """8-bit codes as int8 or uint8. Changing the sign's meaning moves each code, and the zero point, by 128."""
    return codes if codes.dtype == dtype else (codes ^ 0x80).view(dtype)


def zero_point_as(quantization: Quantization, dtype: type) -> int:
    return quantization.zero_point - quantization.limits[0] + int(np.iinfo(dtype).min)
