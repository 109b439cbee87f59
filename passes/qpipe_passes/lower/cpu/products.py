"""Chooses how each matmul and convolution is packed and tiled, and launches its kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Step, Window
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.graph import users
from qpipe_passes.lower import microkernel
from qpipe_passes.lower.contraction import Contraction, as_type, check_sizes, zero_point_as
from qpipe_passes.lower.cpu.contraction import ContractionKernel
from qpipe_passes.lower.cpu.depthwise import DepthwiseKernel, pack_taps
from qpipe_passes.lower.cpu.float8 import Float8Codes
from qpipe_passes.lower.cpu.isa import WIDE, Isa
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.packing import (
    AffineCodes,
    BlockBytes,
    ByteTables,
    DenseBytes,
    DenseFloats,
    WordTables,
    plain_panels,
)
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.cpu.stream_packing import ByteStream, FloatStream
from qpipe_passes.lower.cpu.tiling import FEW_ROWS
from qpipe_passes.lower.cpu.winograd import lower_winograd
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, minimum, product, select
from qpipe_passes.lower.matrices import Element, weights_of
from qpipe_passes.lower.microkernel import Packed
from qpipe_passes.lower.portable.contraction import batch_steps
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate, summed

MICROKERNELS = (
    DenseFloats(),
    DenseBytes(),
    BlockBytes(),
    AffineCodes(),
    Float8Codes(),
    ByteTables(),
    WordTables(),
    FloatStream(),
    ByteStream(),
)

_SHORTEST_RUN = 8  # steps
_MOST_TAPS = 128


def _packed_at_run_time(panels: Panels, sizes: tuple[Index, int, int], dtype: DTypeLike, element: Element) -> Tensor:
    """`sizes` are the groups, the columns and the depth."""
    groups, columns, depth = sizes

    def packed(at: list[Expr]) -> Expr:
        step, column = at[2] * panels.dot.depth + at[4], at[1] * panels.width + at[3]
        return select(step < depth, element(at[0], minimum(column, columns - 1), minimum(step, depth - 1)), 0)

    shape = (groups, ceil_div(columns, panels.width), panels.steps, panels.width, panels.dot.depth)
    return generate(shape, dtype, packed)


def _reads_in_place(contraction: Contraction, loader: Loader, panels: Panels) -> bool:
    """Whether the input already is what the dot product takes, in runs that are worth a loop each."""
    if panels.for_plain_rows() is None or contraction.source.dtype != panels.dot.row_type:
        return False
    if panels.decodes:  # Its loop for a few rows needs them arranged, and its depth may be padded.
        rows = product(contraction.shape[:-1])
        is_tall = rows > FEW_ROWS if isinstance(rows, int) else loader.window is not None
        if not is_tall or panels.steps != loader.depth:
            return False
    if loader.channels % (panels.dot.depth * panels.together) or (loader.pads and contraction.run_time):
        return False
    long_runs = panels.steps >= _SHORTEST_RUN * loader.taps and loader.taps <= _MOST_TAPS
    return loader.taps == 1 or (long_runs and (type(panels) is Panels or panels.decodes))


def _general(
    lowering: Lowering,
    contraction: Contraction,
    panels: Panels,
    weights: Sequence[Tensor],
    steps: tuple[Step, ...],
    extras: Sequence[Tensor],
) -> list[Tensor]:
    isa, rows = panels.isa, product(contraction.shape[:-1])
    loader = panels.loader(contraction.window, contraction.groups, contraction.depth)
    in_place = ADD_ROW_SUMS not in steps and _reads_in_place(contraction, loader, panels)
    panels = (in_place and panels.for_plain_rows()) or panels
    weight_bytes = sum(product(each.shape) * each.dtype.itemsize for each in weights)
    tiles = panels.tiles(rows, weight_bytes, loader.taps if in_place else 1)
    padding = contraction.zero_point(panels.dot.row_type) if loader.pads else 0
    parts = loader, panels, len(weights), contraction.columns, *tiles, padding, steps
    kernel = ContractionKernel(isa, *parts, in_place=in_place)
    inputs = [contraction.source, *weights, *contraction.run_time, *extras]
    work = (rows + 4) * contraction.groups * contraction.columns * contraction.depth
    return kernel.launch(lowering, inputs, [(contraction.shape, contraction.dtype)], work=work, scratch=kernel.scratch)


def _depthwise(lowering: Lowering, isa: Isa, contraction: Contraction, window: Window) -> list[Tensor]:
    weights = weights_of(lowering, contraction.op)
    dot, weights = isa.exact(weights.accumulation) if weights.shifts is None else WIDE, weights.unshifted()
    numbers, (steps, extras) = weights.numbers, weights.epilogue(contraction, contraction.zero_point(dot.row_type))
    if not weights.is_stored_plainly:
        lowering.program.notice(contraction.op, f"its {numbers.size} depthwise weights are stored decoded, for speed")
    loader = Loader(window, 1, contraction.groups * contraction.depth, 4 * isa.lanes)
    kernel = DepthwiseKernel(isa, loader, dot, contraction.zero_point(np.int32) if loader.pads else 0, steps)
    inputs = [
        contraction.source,
        lowering.parameter(pack_taps(isa, dot, numbers[:, 0])),
        *contraction.run_time,
        *extras,
    ]
    outputs, work = [(contraction.shape, contraction.dtype)], 8 * product(contraction.shape) * loader.taps
    return kernel.launch(lowering, inputs, outputs, work=work, scratch=kernel.scratch)


def lower_contraction(lowering: Lowering, isa: Isa, op: ops.Contraction) -> list[Tensor]:
    contraction = Contraction.of(op)
    window, sizes = contraction.window, (contraction.groups, contraction.columns, contraction.depth)
    if window and contraction.columns == 1 and contraction.depth == product(window.sizes):
        return _depthwise(lowering, isa, contraction, window)
    weights, rows = weights_of(lowering, op), product(contraction.shape[:-1])
    if len(users(op.weight)) == 1 and (results := lower_winograd(lowering, isa, contraction, weights)):
        return results
    packed = microkernel.pack(MICROKERNELS, isa, weights, rows if len(users(op.weight)) == 1 else None)
    if isinstance(packed, str):
        lowering.program.notice(
            op, f"its weight is decoded before the kernel on each call, which is slow, since {packed}"
        )
        packed = Packed(plain_panels(isa, isa.exact(weights.accumulation), *sizes[1:]), [])
        tensors = [_packed_at_run_time(packed.layout, sizes, weights.dtype, weights.element())]
    else:
        tensors = [lowering.parameter(array) for array in packed.arrays]
    epilogue = weights.epilogue(contraction, contraction.zero_point(packed.layout.dot.row_type))
    return _general(lowering, contraction, packed.layout, tensors, *packed.scaled(lowering, epilogue))


def lower_tied_gather(lowering: Lowering, isa: Isa, op: ir.OpView) -> list[Tensor]:
    return microkernel.lower_tied_gather(
        lowering, op, lambda matmul: microkernel.pack(MICROKERNELS, isa, weights_of(lowering, matmul))
    )


def lower_batch_matmul(lowering: Lowering, isa: Isa, op: ops.BatchMatMul) -> list[Tensor] | str:
    """The right operand is packed on each call, and then taken like a weight."""
    depth, columns = shape_of(op.right)[-2:]
    if not depth or not columns:
        return "the sizes of its second operand are not fixed"
    left, right, dot = Tensor.of(op.left), Tensor.of(op.right), isa.exact(op.accumulation)
    check_sizes(op, right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    batch, rows, panels = product(left.shape[:-2]), left.shape[-2], plain_panels(isa, dot, columns, depth)
    codes = elementwise([right.reshape((batch, depth, columns))], np.int8, lambda code: as_type(code, np.int8))
    weights = _packed_at_run_time(
        panels, (batch, columns, depth), np.int8, lambda at, column, step: codes[at, step, column]
    )
    left_zero = zero_point_as(op.left_quantization, dot.row_type)
    right_zero = zero_point_as(op.right_quantization, np.int8)
    sums = summed([(codes, (0, 2, 1))], (batch, columns), np.int32).reshape((batch * columns,))
    extras = [
        elementwise([sums], np.int32, lambda total: (depth * right_zero - total) * left_zero),
        generate(sums.shape, np.int32, lambda _: constant(-right_zero, np.int32)),
    ]
    steps, tiles = (Step("add"), ADD_ROW_SUMS, *batch_steps(op)), panels.tiles(rows, depth * columns)
    kernel = ContractionKernel(isa, Loader(None, 1, depth, 4 * isa.lanes), panels, 1, columns, *tiles, 0, steps, True)
    inputs, outputs = [left, weights, *extras], [((batch, rows, columns), dtype_of(op.output))]
    [result] = kernel.launch(lowering, inputs, outputs, work=batch * rows * depth * columns, scratch=kernel.scratch)
    return [result.reshape((*left.shape[:-1], columns))]
