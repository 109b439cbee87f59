"""Chooses the form of a weight, and packs it as compressed as it was stored."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe_dialect import weight_ops
from qpipe_dialect.attributes import read
from qpipe_dialect.packing import pack
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import Matrix, by_channel, varying
from qpipe_passes.lower.cuda.tiling import STEP
from qpipe_passes.lower.cuda.weights import Affine, Dense, Table
from qpipe_passes.program import Program

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Packed:
    weights: Dense
    arrays: list[np.ndarray]
    scales: np.ndarray | None = None  # of each channel, left for the epilogue


def pack_dense(row_type: np.dtype[Any], numbers: np.ndarray) -> Packed:
    """From [group, column, depth]."""
    weights = Dense(row_type, 8 * numbers.itemsize, *numbers.shape[1:])
    return Packed(weights, [weights.arrange(numbers)])


def _bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    return pack(codes, bits) if bits < 8 else codes


def _pack_affine(program: Program, matrix: Matrix, op: Any) -> Packed | str:
    bits, scales, summed = read(producer(op.codes), "bits", 8), program.array(op.scale), 1 - matrix.op.output_axis
    if dtype_of(op.codes).itemsize > 1 or not varying(scales, scales.ndim) <= {0, 1}:
        return "its codes or blocks have an unusual form"
    channels, step = static_shape(op.output)[summed], STEP // _FLOAT32.itemsize
    block = read(op, "block")[summed] if scales.shape[summed] > 1 else channels
    if block < channels and (block % step or (channels % step and matrix.depth > channels)):
        return f"its blocks are not whole multiples of {step} weights"
    offset = np.uint8(2 ** (bits - 1) if dtype_of(op.codes).kind == "i" else 0)
    zero_points = np.zeros(scales.shape, np.uint8) if op.zero_point is None else program.array(op.zero_point)
    zero_points = zero_points.view(np.uint8) + offset
    if zero_points.max() >= 2**bits:
        return "its zero points lie outside the range of its codes"
    shared = int(zero_points.flat[0]) if (zero_points == zero_points.flat[0]).all() else None
    weights = Affine(_FLOAT32, bits, matrix.columns, matrix.depth, channels, block, shared)
    codes = weights.arrange(matrix.arrange(program.array(op.codes).view(np.uint8) + offset))
    arrays = [_bytes(codes, bits), weights.by_band(by_channel(matrix, op, scales))]
    if shared is None:
        arrays.append(_bytes(weights.by_band(by_channel(matrix, op, zero_points)), weights.zero_point_bits))
    return Packed(weights, arrays)


def _pack_table(program: Program, matrix: Matrix, op: Any) -> Packed | str:
    tables = program.array(op.table)
    if op.vector_length > 1 or not varying(tables, tables.ndim - 2) <= {matrix.op.output_axis}:
        return "its tables hold vectors, or change along the sums"
    weights = Table(_FLOAT32, op.bits, matrix.columns, matrix.depth, tables.dtype == np.float16)
    starts = np.arange(math.prod(tables.shape[:-2]), dtype=np.int32).reshape(tables.shape[:-2]) << op.bits
    indices = _bytes(weights.arrange(matrix.arrange(program.array(op.indices))), op.bits)
    return Packed(weights, [indices, tables.reshape(-1), weights.by_band(by_channel(matrix, op, starts))])


def pack_floats(program: Program, matrix: Matrix, row_type: np.dtype[Any]) -> Packed | str:
    """The weight of a contraction with float sums, or why no kernel decodes it."""
    op, outer = producer(matrix.op.weight), None
    if isinstance(op, weight_ops.AffineDequantize) and isinstance(producer(op.codes), weight_ops.LutToDense):
        scales = program.array(op.scale)
        if op.zero_point is not None or op.mask is not None or varying(scales, scales.ndim) - {matrix.op.output_axis}:
            return "its tables have a scale for each block"
        op, outer = producer(op.codes), by_channel(matrix, op, scales).reshape(-1).astype(np.float32)
    if not isinstance(op, weight_ops.CONSTEXPR):
        return pack_dense(row_type, matrix.arrange(program.array(op.result)))
    if isinstance(op, weight_ops.SparseToDense) or isinstance(producer(op.operands[0]), weight_ops.CONSTEXPR):
        return "it is pruned"
    if isinstance(op, weight_ops.Cast):
        return pack_dense(row_type, matrix.arrange(program.array(op.input)))
    if isinstance(op, weight_ops.AffineDequantize):
        return _pack_affine(program, matrix, op) if op.mask is None else "it is pruned"
    packed = _pack_table(program, matrix, op)
    return packed if isinstance(packed, str) else Packed(packed.weights, packed.arrays, outer)
