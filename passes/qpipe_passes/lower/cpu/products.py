"""Chooses how each matmul and convolution is packed and tiled, and launches its kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Step, Window
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import Contraction, IntegerWeights, as_type, check_sizes, zero_point_as
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.channelwise import DepthwiseKernel
from qpipe_passes.lower.cpu.contraction import ContractionKernel
from qpipe_passes.lower.cpu.isa import FLOAT, Dot, Isa
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.panels import Panels, PanelsWithExtras, risky_pairs, saturates_often
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, minimum, product, select
from qpipe_passes.lower.portable.contraction import batch_steps
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate, summed


def _layout(isa: Isa, dot: Dot, columns: int, depth: int) -> tuple[Isa, Dot, int, int]:
    return isa, dot, tiling.panel_vectors(isa, columns), ceil_div(depth, dot.depth)


def _pack(isa: Isa, weights: np.ndarray) -> tuple[Panels, Sequence[np.ndarray]]:
    dot = FLOAT if weights.dtype == np.float32 else isa.dot
    if dot.saturates and saturates_often(weights, isa):
        dot = isa.exact_dot
    layout = _layout(isa, dot, *weights.shape[1:])
    if dot.saturates and risky_pairs(weights).any():
        panels = PanelsWithExtras(*layout)
        return panels, panels.split(panels.pack(weights))
    return Panels(*layout), (Panels(*layout).pack(weights),)


def _tiles(panels: Panels, rows: Index, weight_bytes: int) -> tuple[int, int]:
    height = tiling.tile_rows(panels.isa, panels.dot, panels.vectors, rows)
    return height, tiling.block_tiles(rows, height, 4 * panels.steps, weight_bytes)


def _general(
    lowering: Lowering,
    contraction: Contraction,
    panels: Panels,
    arrays: Sequence[np.ndarray],
    steps: tuple[Step, ...],
    extras: Sequence[Tensor],
) -> list[Tensor]:
    isa, rows = panels.isa, product(contraction.shape[:-1])
    loader = Loader(contraction.window, contraction.groups, contraction.depth, 4 * isa.lanes)
    tiles, zero_point = (
        _tiles(panels, rows, sum(each.nbytes for each in arrays)),
        contraction.zero_point(panels.dot.row_type),
    )
    kernel = ContractionKernel(isa, loader, panels, len(arrays), contraction.columns, *tiles, zero_point, steps)
    inputs = [contraction.source, *map(lowering.parameter, arrays), *contraction.run_time, *extras]
    work = (rows + 4) * contraction.groups * contraction.columns * contraction.depth
    return kernel.launch(lowering, inputs, [(contraction.shape, contraction.dtype)], work=work, scratch=kernel.scratch)


def _depthwise(lowering: Lowering, isa: Isa, contraction: Contraction, window: Window) -> list[Tensor]:
    steps, extras = contraction.steps, contraction.extras
    if contraction.op.is_integer:
        integers = IntegerWeights.of(lowering, contraction)
        weights = (integers.codes + integers.shifts[..., None]).astype(np.int16 if integers.shifts.any() else np.int8)
        steps, extras = integers.scaling(lowering, contraction)
    else:  # compressed or not, these weights are too few to be worth decoding on each call
        weights = contraction.arrange(lowering.program.array(contraction.op.weight))
    kernel = DepthwiseKernel(isa, window, contraction.zero_point(np.int32), steps)
    inputs = [contraction.source, lowering.parameter(weights[:, 0].T), *contraction.run_time, *extras]
    return kernel.launch(
        lowering, inputs, [(contraction.shape, contraction.dtype)], work=kernel.work(contraction.shape)
    )


def lower_contraction(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor] | str:
    if not op.is_integer and not isinstance(producer(op.weight), ops.Weight):
        return "no kernel decodes its weight"
    contraction = Contraction.of(op)
    window = contraction.window
    if window and contraction.columns == 1 and contraction.depth == product(window.sizes):
        return _depthwise(lowering, isa, contraction, window)
    if not op.is_integer:
        packed = _pack(isa, contraction.arrange(lowering.program.array(op.weight)))
        return _general(lowering, contraction, *packed, contraction.steps, contraction.extras)
    integers = IntegerWeights.of(lowering, contraction)
    panels, arrays = _pack(isa, integers.codes)
    epilogue = integers.epilogue(lowering, contraction, contraction.zero_point(panels.dot.row_type))
    return _general(lowering, contraction, panels, arrays, *epilogue)


def lower_batch_matmul(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor] | str:
    """The right operand is packed on each call, and then taken like a weight."""
    depth, columns = shape_of(op.right)[-2:]
    if not depth or not columns:
        return "the sizes of its second operand are not fixed"
    left, right, dot = Tensor.of(op.left), Tensor.of(op.right), isa.exact_dot
    check_sizes(op, right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    batch, rows, panels = product(left.shape[:-2]), left.shape[-2], Panels(*_layout(isa, dot, columns, depth))
    codes = elementwise([right.reshape((batch, depth, columns))], np.int8, lambda code: as_type(code, np.int8))

    def packed(at: list[Expr]) -> Expr:
        step, column = at[2] * dot.depth + at[4], at[1] * panels.width + at[3]
        return select(step < depth, codes[at[0], minimum(step, depth - 1), minimum(column, columns - 1)], 0)

    weights = generate((batch, ceil_div(columns, panels.width), panels.steps, panels.width, dot.depth), np.int8, packed)
    left_zero = zero_point_as(read(op, "left_quantization"), dot.row_type)
    right_zero = zero_point_as(read(op, "right_quantization"), np.int8)
    sums = summed([(codes, (0, 2, 1))], (batch, columns), np.int32).reshape((batch * columns,))
    extras = [
        elementwise([sums], np.int32, lambda total: (depth * right_zero - total) * left_zero),
        generate(sums.shape, np.int32, lambda _: constant(-right_zero, np.int32)),
    ]
    steps, tiles = (Step("add"), ADD_ROW_SUMS, *batch_steps(op)), _tiles(panels, rows, depth * columns)
    kernel = ContractionKernel(isa, Loader(None, 1, depth, 4 * isa.lanes), panels, 1, columns, *tiles, 0, steps, True)
    inputs, outputs = [left, weights, *extras], [((batch, rows, columns), dtype_of(op.output))]
    [result] = kernel.launch(lowering, inputs, outputs, work=batch * rows * depth * columns, scratch=kernel.scratch)
    return [result.reshape((*left.shape[:-1], columns))]
