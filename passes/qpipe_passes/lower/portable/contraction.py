"""Matmul and convolution as linalg: gather the patches, multiply, and apply the epilogue."""

from typing import Any

import numpy as np

from qpipe_dialect.attributes import read
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.lower import epilogue, matrices
from qpipe_passes.lower.contraction import Contraction, IntegerWeights, as_type, check_sizes
from qpipe_passes.lower.expr import Expr, Operand, product, unravel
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
        pixel = unravel(row, contraction.shape[:-1])
        padding: Operand = quantization.zero_point if quantization else 0
        for zero_points in contraction.run_time[:1]:
            padding = zero_points[pixel[: len(zero_points.shape)]]
        return read_tap(source, window, pixel, tap, group * channels + channel, padding)

    return generate(shape, source.dtype, element)


def _weights(lowering: Lowering, contraction: Contraction, integers: IntegerWeights | None) -> Tensor:
    """[group, column, depth]. A compressed weight is decoded on each call, into memory that the next op reuses."""
    if matrices.is_stored_plainly(contraction):
        if integers:
            return lowering.packed(integers.codes)
        return lowering.parameter(contraction.arrange(lowering.program.array(contraction.op.weight)))
    element = matrices.element_of(lowering, contraction, integers)
    shape = contraction.groups, contraction.columns, contraction.depth
    return generate(shape, np.int8 if integers else np.float32, lambda position: element(*position))


def lower_contraction(lowering: Lowering, op: Any) -> Tensor:
    contraction = Contraction.of(op)
    patches, steps, extras = _patches(contraction), contraction.steps, contraction.extras
    if op.is_integer:
        integers = IntegerWeights.of(lowering, contraction)
        weights = _weights(lowering, contraction, integers)
        steps, extras = integers.epilogue(lowering, contraction, contraction.zero_point(np.int8))
        patches = elementwise([patches], np.int8, lambda codes: as_type(codes, np.int8))
    else:
        weights = _weights(lowering, contraction, None)

    shape, dtype = (*patches.shape[:2], contraction.columns), np.int32 if op.is_integer else np.float32
    sums = summed([(patches, (0, 1, 3)), (weights, (1, 2, 3))], shape, dtype).reshape(contraction.shape)
    per_row = dict(zip((epilogue.ADD_ROW_ZERO_POINTS, epilogue.MUL_ROW_SCALES), contraction.run_time, strict=False))
    if epilogue.ADD_ROW_SUMS in steps:
        totals = summed([(patches, (0, 1, 2))], shape[:2], dtype)
        per_row[epilogue.ADD_ROW_SUMS] = generate(shape, dtype, lambda at: totals[at[:2]]).reshape(contraction.shape)

    def finish(x: Expr, *rest: Expr) -> Expr:
        return epilogue.apply(x, steps, rest[: len(extras)], dict(zip(per_row, rest[len(extras) :], strict=True)))

    return elementwise([sums, *extras], contraction.dtype, finish, list(per_row.values()))


def batch_steps(op: Any) -> tuple[Step, ...]:
    """What turns a batch matmul's sums into its result."""
    scale = np.float32(read(op, "left_quantization").scale * read(op, "right_quantization").scale)
    return (epilogue.TO_FLOAT, Step("scale", (float(scale),)), *read(op, "epilogue"))


def lower_batch_matmul(_: Lowering, op: Any) -> Tensor:
    left, right = Tensor.of(op.left), Tensor.of(op.right)
    check_sizes(op, right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    batch, shape = product(left.shape[:-2]), (*left.shape[:-1], right.shape[-1])

    def centred(codes: Tensor, name: str) -> Tensor:
        flat = codes.reshape((batch, *codes.shape[-2:]))
        return elementwise([flat], np.int32, lambda code: code.astype(np.int32) - read(op, name).zero_point)

    operands = [(centred(left, "left_quantization"), (0, 1, 3)), (centred(right, "right_quantization"), (0, 3, 2))]
    sums = summed(operands, (batch, *shape[-2:]), np.int32).reshape(shape)
    return elementwise([sums], dtype_of(op.output), lambda x: epilogue.apply(x, batch_steps(op)))
