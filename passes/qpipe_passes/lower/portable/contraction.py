"""Matmul and convolution as linalg: gather the patches, multiply, and apply the epilogue."""

from typing import Any

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import Contraction, IntegerWeights, as_type, zero_point_as
from qpipe_passes.lower.expr import Expr, product, unravel
from qpipe_passes.lower.portable.constants import reader
from qpipe_passes.lower.portable.windows import read_tap
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate, summed


def _patches(contraction: Contraction) -> Tensor:
    """[row, group, depth]."""
    source, window, quantization = contraction.source, contraction.window, contraction.quantization
    shape = (product(contraction.shape[:-1]), contraction.groups, contraction.depth)
    if window is None:
        return source.reshape(shape)
    channels = contraction.depth // product(window.sizes)

    def element(position: list[Expr]) -> Expr:
        row, group, step = position
        *tap, channel = unravel(step, (*window.sizes, channels))
        pixel, padding = unravel(row, contraction.shape[:-1]), quantization.zero_point if quantization else 0
        return read_tap(source, window, pixel, tap, group * channels + channel, padding)

    return generate(shape, source.dtype, element)


def float_weights(lowering: Lowering, contraction: Contraction) -> Tensor:
    """[group, column, depth]. A compressed weight is decoded on each call, into memory that the next op reuses."""
    op, shape = contraction.op, static_shape(contraction.op.weight)
    if isinstance(producer(op.weight), ops.Weight):
        return lowering.parameter(contraction.arrange(lowering.program.array(op.weight)))
    weight = reader(lowering, op.weight)

    def element(position: list[Expr]) -> Expr:
        group, column, step = position
        if contraction.window is None:
            return weight((column, step) if read(op, "transposed") else (step, column))
        *tap, channel = unravel(step, (*shape[2:], shape[1]))
        return weight((group * contraction.columns + column, channel, *tap))

    return generate((contraction.groups, contraction.columns, contraction.depth), np.float32, element)


def lower_contraction(lowering: Lowering, op: Any) -> Tensor:
    contraction = Contraction.of(op)
    patches, steps, extras = _patches(contraction), contraction.steps, contraction.extras
    if contraction.quantization:
        integers = IntegerWeights.of(lowering, contraction, zero_point_as(contraction.quantization, np.int8))
        weights, steps, extras = lowering.packed(integers.codes), integers.steps, integers.extras
        patches = elementwise([patches], np.int8, lambda codes: as_type(codes, np.int8))
    else:
        weights = float_weights(lowering, contraction)

    shape, dtype = (*patches.shape[:2], contraction.columns), np.int32 if contraction.quantization else np.float32
    sums = summed([(patches, (0, 1, 3)), (weights, (1, 2, 3))], shape, dtype).reshape(contraction.shape)
    if epilogue.ADD_ROW_SUMS not in steps:
        return elementwise([sums, *extras], contraction.dtype, lambda x, *rest: epilogue.apply(x, steps, rest))
    totals = summed([(patches, (0, 1, 2))], shape[:2], dtype)
    row_sums = generate(shape, dtype, lambda position: totals[position[:2]]).reshape(contraction.shape)
    operands = [sums, row_sums, *extras]
    return elementwise(operands, contraction.dtype, lambda x, total, *rest: epilogue.apply(x, steps, rest, total))
