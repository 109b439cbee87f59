"""Matmul and convolution as linalg: gather the patches, multiply, and apply the epilogue."""

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import Contraction, check_sizes
from qpipe_passes.lower.expr import Expr, Operand, product, unravel
from qpipe_passes.lower.matrices import Weights, weights_of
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


def _numbers(weights: Weights) -> Tensor:
    """[group, column, depth]. A compressed weight is decoded on each call, into memory that the next op reuses."""
    if weights.is_stored_plainly:
        return weights.parameter()
    element = weights.element()
    return generate((weights.groups, weights.columns, weights.depth), weights.dtype, lambda at: element(*at))


def lower_contraction(lowering: Lowering, op: ops.Contraction) -> Tensor:
    contraction, weights = Contraction.of(op), weights_of(lowering, op)
    patches, numbers = _patches(contraction), _numbers(weights)
    steps, extras = weights.epilogue(contraction, contraction.zero_point(weights.dtype))
    patches = weights.rows(patches)

    shape, dtype = (*patches.shape[:2], contraction.columns), weights.total_type
    accumulators = summed([(patches, (0, 1, 3)), (numbers, (1, 2, 3))], shape, dtype).reshape(contraction.shape)
    per_row = dict(zip((epilogue.ADD_ROW_ZERO_POINTS, epilogue.MUL_ROW_SCALES), contraction.run_time, strict=False))
    if epilogue.ADD_ROW_SUMS in steps:
        totals = summed([(patches, (0, 1, 2))], shape[:2], dtype)
        per_row[epilogue.ADD_ROW_SUMS] = generate(shape, dtype, lambda at: totals[at[:2]]).reshape(contraction.shape)

    def finish(x: Expr, *rest: Expr) -> Expr:
        return epilogue.apply(x, steps, rest[: len(extras)], dict(zip(per_row, rest[len(extras) :], strict=True)))

    return elementwise([accumulators, *extras], contraction.dtype, finish, list(per_row.values()))


def batch_steps(op: ops.BatchMatMul) -> tuple[Step, ...]:
    """What turns a batch matmul's accumulators into its result."""
    scale = np.float32(op.left_quantization.scale * op.right_quantization.scale)
    return (epilogue.TO_FLOAT, Step("scale", (float(scale),)), *op.epilogue)


def lower_batch_matmul(_: Lowering, op: ops.BatchMatMul) -> Tensor:
    left, right = Tensor.of(op.left), Tensor.of(op.right)
    check_sizes(op, right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    batch, shape = product(left.shape[:-2]), (*left.shape[:-1], right.shape[-1])

    def centred(codes: Tensor, quantization: Quantization) -> Tensor:
        flat = codes.reshape((batch, *codes.shape[-2:]))
        return elementwise([flat], np.int32, lambda code: code.astype(np.int32) - quantization.zero_point)

    operands = [(centred(left, op.left_quantization), (0, 1, 3)), (centred(right, op.right_quantization), (0, 3, 2))]
    accumulators = summed(operands, (batch, *shape[-2:]), op.accumulation.accumulator).reshape(shape)
    return elementwise([accumulators], dtype_of(op.output), lambda x: epilogue.apply(x, batch_steps(op)))
