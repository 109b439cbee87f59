"""Chooses how each matmul and convolution is packed and tiled, and launches its kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Step, Window
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.graph import is_constant, kind, producer, users
from qpipe_passes.lower import matrices
from qpipe_passes.lower.contraction import Contraction, IntegerWeights, Matrix, as_type, check_sizes, zero_point_as
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.affine_panels import AffinePanels
from qpipe_passes.lower.cpu.contraction import ContractionKernel
from qpipe_passes.lower.cpu.depthwise import DepthwiseKernel, pack_taps
from qpipe_passes.lower.cpu.isa import FLOAT, WIDE, Isa
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.packing import Packed, pack_dense, pack_floats, plain_panels
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.cpu.stream_packing import pack_stream
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, minimum, product, select
from qpipe_passes.lower.portable.constants import gather_rows
from qpipe_passes.lower.portable.contraction import batch_steps
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate, summed
from qpipe_passes.op_table import weight_axes

_SHORTEST_RUN = 8  # steps
_MOST_TAPS = 128


def _tiles(panels: Panels, rows: Index, weight_bytes: int, taps: int = 1) -> tuple[int, int]:
    few = panels.decodes and isinstance(rows, int) and rows <= tiling.FEW_ROWS
    height = 1 if few else tiling.tile_rows(panels.isa, panels.dot, panels.vectors, rows)
    return height, tiling.block_tiles(panels.isa, rows, height, 4 * panels.steps // taps, weight_bytes, panels.decodes)


def _packed_at_run_time(panels: Panels, sizes: tuple[Index, int, int], element: matrices.Element) -> Tensor:
    """`sizes` are the groups, the columns and the depth."""
    groups, columns, depth = sizes

    def packed(at: list[Expr]) -> Expr:
        step, column = at[2] * panels.dot.depth + at[4], at[1] * panels.width + at[3]
        return select(step < depth, element(at[0], minimum(column, columns - 1), minimum(step, depth - 1)), 0)

    shape = (groups, ceil_div(columns, panels.width), panels.steps, panels.width, panels.dot.depth)
    return generate(shape, np.float32 if panels.dot == FLOAT else np.int8, packed)


def _reads_in_place(contraction: Contraction, loader: Loader, panels: Panels) -> bool:
    """Whether the input already is what the dot product takes, in runs that are worth a loop each."""
    if panels.decodes or contraction.source.dtype != panels.dot.row_type:
        return False
    if loader.channels % panels.dot.depth or (loader.pads and contraction.run_time):
        return False
    long_runs = panels.steps >= _SHORTEST_RUN * loader.taps and loader.taps <= _MOST_TAPS
    return loader.taps == 1 or (long_runs and type(panels) is Panels)


def _general(
    lowering: Lowering,
    contraction: Contraction,
    panels: Panels,
    weights: Sequence[Tensor],
    steps: tuple[Step, ...],
    extras: Sequence[Tensor],
) -> list[Tensor]:
    isa, rows = panels.isa, product(contraction.shape[:-1])
    loader = Loader(contraction.window, contraction.groups, contraction.depth, 4 * isa.lanes)
    in_place = ADD_ROW_SUMS not in steps and _reads_in_place(contraction, loader, panels)
    weight_bytes = sum(product(each.shape) * each.dtype.itemsize for each in weights)
    tiles = _tiles(panels, rows, weight_bytes, loader.taps if in_place else 1)
    padding = contraction.zero_point(panels.dot.row_type) if loader.pads else 0
    parts = loader, panels, len(weights), contraction.columns, *tiles, padding, steps
    kernel = ContractionKernel(isa, *parts, in_place=in_place)
    inputs = [contraction.source, *weights, *contraction.run_time, *extras]
    work = (rows + 4) * contraction.groups * contraction.columns * contraction.depth
    return kernel.launch(lowering, inputs, [(contraction.shape, contraction.dtype)], work=work, scratch=kernel.scratch)


def _depthwise(lowering: Lowering, isa: Isa, contraction: Contraction, window: Window) -> list[Tensor]:
    steps, extras, dot = contraction.steps, contraction.extras, FLOAT
    if contraction.op.is_integer:
        integers, dot = IntegerWeights.of(lowering, contraction), isa.exact_dot
        if integers.shifts.any():
            integers, dot = IntegerWeights(integers.whole, np.zeros_like(integers.shifts), integers.scales), WIDE
        weights = integers.codes
        steps, extras = integers.epilogue(lowering, contraction, contraction.zero_point(dot.row_type))
    else:
        weights = contraction.arrange(lowering.program.array(contraction.op.weight))
    if not matrices.is_stored_plainly(contraction):
        lowering.program.notice(contraction.op, f"its {weights.size} depthwise weights are stored decoded, for speed")
    loader = Loader(window, 1, contraction.groups * contraction.depth, 4 * isa.lanes)
    kernel = DepthwiseKernel(isa, loader, dot, contraction.zero_point(np.int32) if loader.pads else 0, steps)
    inputs = [
        contraction.source,
        lowering.parameter(pack_taps(isa, dot, weights[:, 0])),
        *contraction.run_time,
        *extras,
    ]
    outputs, work = [(contraction.shape, contraction.dtype)], 8 * product(contraction.shape) * loader.taps
    return kernel.launch(lowering, inputs, outputs, work=work, scratch=kernel.scratch)


def _gathers(weight: ir.Value) -> list[Any]:
    return [op for op in users(weight) if isinstance(op, ops.Gather) or (kind(op) == "Gather" and weight_axes(op, 0))]


def _pack(lowering: Lowering, isa: Isa, contraction: Contraction, integers: IntegerWeights | None) -> Packed | str:
    """Or why no kernel decodes the weight."""
    weight, own = contraction.op.weight, None
    if integers is None:
        own = pack_floats(lowering.program, isa, contraction)
    elif matrices.is_stored_plainly(contraction):
        own = pack_dense(isa, integers.codes, product(contraction.shape[:-1]) if len(users(weight)) == 1 else None)
    if _gathers(weight) and isinstance(producer(weight), ops.CONSTEXPR) and not _serves_gathers(contraction.op, own):
        return "a Gather shares it"
    return own or pack_stream(lowering.program, isa, contraction, integers)


def _serves_gathers(op: Any, packed: Packed | None) -> bool:
    readable = packed is not None and type(packed.panels) in (Panels, AffinePanels) and packed.panels.dot == FLOAT
    return readable and isinstance(op, ops.MatMul)


def lower_contraction(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    contraction = Contraction.of(op)
    window, sizes = contraction.window, (contraction.groups, contraction.columns, contraction.depth)
    if window and contraction.columns == 1 and contraction.depth == product(window.sizes):
        return _depthwise(lowering, isa, contraction, window)
    integers = IntegerWeights.of(lowering, contraction) if op.is_integer else None
    steps, extras, packed = contraction.steps, contraction.extras, _pack(lowering, isa, contraction, integers)
    if isinstance(packed, str):
        lowering.program.notice(
            op, f"its weight is decoded before the kernel on each call, which is slow, since {packed}"
        )
        panels = plain_panels(isa, isa.exact_dot if integers else FLOAT, *sizes[1:])
        weights = [_packed_at_run_time(panels, sizes, matrices.element_of(lowering, contraction, integers))]
    else:
        panels, weights = packed.panels, [lowering.parameter(array) for array in packed.arrays]
        if packed.scales is not None:
            steps, extras = (Step("mul"), *steps), (lowering.parameter(packed.scales), *extras)
    if integers:
        steps, extras = integers.epilogue(lowering, contraction, contraction.zero_point(panels.dot.row_type))
    return _general(lowering, contraction, panels, weights, steps, extras)


def lower_tied_gather(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    """A table that is also a matmul's weight has one packed copy: the matmul's, which the Gather reads too."""
    table = op.operands[0]
    matmuls = (user for user in users(table) if isinstance(user, ops.MatMul) and user.weight == table)
    matmul = next(matmuls, None) if is_constant(table) and op in _gathers(table) else None
    if matmul is None or matmul.is_integer:
        return []
    packed, axis = pack_floats(lowering.program, isa, Matrix(matmul)), matmul.output_axis
    if packed is None or not _serves_gathers(matmul, packed):
        return []
    tensors = [lowering.packed(array) for array in packed.arrays]
    return [gather_rows(op, lambda at: packed.panels.element(tensors, at[axis], at[1 - axis]))]


def lower_batch_matmul(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor] | str:
    """The right operand is packed on each call, and then taken like a weight."""
    depth, columns = shape_of(op.right)[-2:]
    if not depth or not columns:
        return "the sizes of its second operand are not fixed"
    left, right, dot = Tensor.of(op.left), Tensor.of(op.right), isa.exact_dot
    check_sizes(op, right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    batch, rows, panels = product(left.shape[:-2]), left.shape[-2], plain_panels(isa, dot, columns, depth)
    codes = elementwise([right.reshape((batch, depth, columns))], np.int8, lambda code: as_type(code, np.int8))
    weights = _packed_at_run_time(panels, (batch, columns, depth), lambda at, column, step: codes[at, step, column])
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
