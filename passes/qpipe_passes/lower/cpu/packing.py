"""Chooses the panels for a weight, and packs it into them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qpipe_dialect import weight_ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import Matrix, by_channel, varying
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.affine_panels import AffinePanels
from qpipe_passes.lower.cpu.decoding import run_length
from qpipe_passes.lower.cpu.isa import FLOAT, Dot, Isa
from qpipe_passes.lower.cpu.panels import Panels, PanelsWithExtras, risky_pairs, saturates_often
from qpipe_passes.lower.cpu.table_panels import ByteTablePanels, WordTablePanels
from qpipe_passes.lower.expr import Index, ceil_div, round_up
from qpipe_passes.program import Program


@dataclass(frozen=True)
class Packed:
    panels: Panels
    arrays: list[np.ndarray]
    scales: np.ndarray | None = None  # of each channel, left for the epilogue


def plain_panels(isa: Isa, dot: Dot, columns: int, depth: int) -> Panels:
    return Panels(isa, dot, tiling.panel_vectors(isa, columns), ceil_div(depth, dot.depth))


def pack_dense(isa: Isa, weights: np.ndarray, rows: Index | None = None) -> Packed:
    """From floats or int8, as [group, column, depth]. Give the `rows` only if no other op reads the weights."""
    dot = FLOAT if weights.dtype.kind == "f" else isa.dot
    if dot.saturates and saturates_often(weights, isa):
        dot = isa.exact_dot
    panels = plain_panels(isa, dot, *weights.shape[1:])
    if rows is not None:
        panels = replace(panels, vectors=tiling.fitted_vectors(isa, dot, weights.shape[1], rows))
    if dot.saturates and risky_pairs(weights).any():
        panels = PanelsWithExtras(isa, dot, panels.vectors, panels.steps)
        return Packed(panels, [*panels.split(panels.pack(weights))])
    return Packed(panels, [panels.pack(weights).reshape(-1)])


def axes_of(matrix: Matrix) -> tuple[int, int]:
    return matrix.op.output_axis, 1 - matrix.op.output_axis


def _pack_affine(program: Program, isa: Isa, matrix: Matrix, op: Any) -> Packed | None:
    bits, shape, axes = read(producer(op.codes), "bits", 8), static_shape(op.output), axes_of(matrix)
    scales, channels, run = program.array(op.scale), shape[axes[1]], 32 // bits
    if bits not in (2, 4, 8) or dtype_of(op.codes).itemsize > 1 or not varying(scales, len(shape)) <= set(axes):
        return None
    distinct = scales.shape[axes[1]]
    block = read(op, "block")[axes[1]] if distinct > 1 else round_up(matrix.depth, run)
    if block % run or (distinct > 1 and channels % block and matrix.depth > channels):
        return None
    offset = np.uint8(2 ** (bits - 1) if dtype_of(op.codes).kind == "i" else 0)
    zero_points = np.zeros(scales.shape, np.uint8) if op.zero_point is None else program.array(op.zero_point)
    zero_points = zero_points.view(np.uint8) + offset
    shared = int(zero_points.flat[0]) if (zero_points == zero_points.flat[0]).all() else None
    layout = isa, FLOAT, tiling.panel_vectors(isa, matrix.columns), round_up(matrix.depth, block)
    panels = AffinePanels(*layout, bits, block, distinct, shared)
    codes = matrix.arrange(program.array(op.codes).view(np.uint8) + offset)
    return Packed(panels, panels.arrays(codes, *(by_channel(matrix, op, each) for each in (scales, zero_points))))


def _pack_table(program: Program, isa: Isa, matrix: Matrix, op: Any) -> Packed | None:
    tables, (axis, _) = program.array(op.table), axes_of(matrix)
    if op.vector_length > 1 or not varying(tables, tables.ndim - 2) <= {axis}:
        return None
    panels: ByteTablePanels | WordTablePanels
    if "avx2" in isa.features and isa.lanes == 8:
        steps = round_up(matrix.depth, 2 * run_length(op.bits, 8))
        panels, span = ByteTablePanels(isa, FLOAT, 2, steps, op.bits, steps, tables.itemsize), 16
    else:
        steps, vectors = round_up(matrix.depth, run_length(op.bits, 32)), tiling.panel_vectors(isa, matrix.columns)
        panels, span = WordTablePanels(isa, FLOAT, vectors, steps, op.bits, steps), isa.lanes
    numbers = by_channel(matrix, op, np.arange(math.prod(tables.shape[:-2]), dtype=np.int32).reshape(tables.shape[:-2]))
    numbers = np.pad(numbers[..., 0], ((0, 0), (0, -matrix.columns % panels.width)), "edge").reshape(-1, span)
    if (numbers != numbers[:, :1]).any():
        return None
    arrays = panels.arrays(matrix.arrange(program.array(op.indices)), tables.reshape(-1, 2**op.bits))
    return Packed(panels, [*arrays, numbers.reshape(-1)[:: isa.lanes]])


def pack_floats(program: Program, isa: Isa, matrix: Matrix) -> Packed | None:
    """The weight of a contraction with float sums, as compressed as it was stored, if it has panels of its own."""
    op, outer = producer(matrix.op.weight), None
    if isinstance(op, weight_ops.AffineDequantize) and isinstance(producer(op.codes), weight_ops.LutToDense):
        scales = program.array(op.scale)
        if op.zero_point is not None or op.mask is not None or not varying(scales, scales.ndim) <= {axes_of(matrix)[0]}:
            return None
        op, outer = producer(op.codes), by_channel(matrix, op, scales).reshape(-1).astype(np.float32)
    if not isinstance(op, weight_ops.CONSTEXPR):
        return pack_dense(isa, matrix.arrange(program.array(op.result)))
    if isinstance(op, weight_ops.SparseToDense) or isinstance(producer(op.operands[0]), weight_ops.CONSTEXPR):
        return None
    if isinstance(op, weight_ops.Cast):
        return pack_dense(isa, matrix.arrange(program.array(op.input)))
    if isinstance(op, weight_ops.AffineDequantize):
        return _pack_affine(program, isa, matrix, op) if op.mask is None else None
    packed = _pack_table(program, isa, matrix, op)
    return packed and Packed(packed.panels, packed.arrays, outer)
