"""The forms in which a weight is stored, taken apart for the microkernels of every backend to pack.

Each function gives None for a weight in another form, and a reason for one in its own form that it cannot take apart.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import spread
from qpipe_dialect.tensors import dtype_of
from qpipe_dialect.weight_ops import CONSTEXPR, AffineDequantize, Cast, LutToDense, SparseToDense, is_signed_bytes
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import varying
from qpipe_passes.lower.matrices import Weights

_PER_TAP = "its scales change from tap to tap"


def _is_plain(value: ir.Value) -> bool:
    return not isinstance(producer(value), CONSTEXPR)


def is_pruned(weight: ir.Value) -> bool:
    op = producer(weight)
    if isinstance(op, SparseToDense) or (isinstance(op, AffineDequantize) and op.mask is not None):
        return True
    return isinstance(op, CONSTEXPR) and is_pruned(op.operands[0])


def floats(weights: Weights) -> np.ndarray | None:
    """[group, column, depth], as float32 or float16."""
    op = producer(weights.op.weight)
    stored = op.input if isinstance(op, Cast) else weights.op.weight
    return weights.arrange(weights.array(stored)) if _is_plain(stored) else None


@dataclass(frozen=True)
class Codes:
    """Affine codes of at most 8 bits, made unsigned. The parameters are [group, column, block]."""

    codes: np.ndarray  # [group, column, depth]
    scales: np.ndarray
    zero_points: np.ndarray

    @property
    def zero_point(self) -> int | None:
        """If all have the same."""
        first = self.zero_points.flat[0]
        return int(first) if (self.zero_points == first).all() else None


def codes(weights: Weights) -> Codes | str | None:
    op = producer(weights.op.weight)
    if not isinstance(op, AffineDequantize) or not _is_plain(op.codes) or op.mask is not None:
        return None
    if not varying(scales := weights.array(op.scale), scales.ndim) <= set(weights.axes):
        return _PER_TAP
    offset = np.uint8(2 ** (weights.accumulation.weight_bits - 1) if dtype_of(op.codes).kind == "i" else 0)
    zero_points = np.zeros(scales.shape, np.uint8) if op.zero_point is None else weights.array(op.zero_point)
    parameters = (weights.by_channel(each, op.block) for each in (scales, zero_points.view(np.uint8) + offset))
    return Codes(weights.arrange(weights.array(op.codes).view(np.uint8) + offset), *parameters)


@dataclass(frozen=True)
class Indices:
    """Indices into one table for each column. The entries may have a scale for each channel, or for each block."""

    bits: int
    indices: np.ndarray  # [group, column, depth]
    tables: np.ndarray  # [table, entry]
    table_numbers: np.ndarray  # [group, column, 1]
    channel_scales: np.ndarray | None
    block_scales: np.ndarray | None  # [group, column, block]

    @property
    def scaled_blocks(self) -> int:
        """How many scales a column has along the depth, or 0 without block scales."""
        return 0 if self.block_scales is None else self.block_scales.shape[2]


def indices(weights: Weights) -> Indices | str | None:
    outer = producer(weights.op.weight)
    op = producer(outer.codes) if isinstance(outer, AffineDequantize) else outer
    if not isinstance(op, LutToDense) or is_pruned(weights.op.weight):
        return None
    channel_scales = block_scales = None
    if isinstance(outer, AffineDequantize):
        if outer.zero_point is not None:
            return "its tables have zero points"
        if not varying(scales := weights.array(outer.scale), scales.ndim) <= set(weights.axes):
            return _PER_TAP
        if weights.accumulation.block:
            block_scales = weights.by_channel(scales, outer.block)
        else:
            channel_scales = weights.by_channel(scales, outer.block).reshape(-1).astype(np.float32)
    tables = weights.array(op.table)
    if op.vector_length > 1 or not varying(tables, tables.ndim - 2) <= {weights.op.output_axis}:
        return "its tables hold vectors, or change along the depth"
    numbers = np.arange(math.prod(tables.shape[:-2]), dtype=np.int32).reshape(tables.shape[:-2])
    parts = tables.reshape(-1, 2**op.bits), weights.by_channel(numbers, op.block), channel_scales, block_scales
    return Indices(op.bits, weights.arrange(weights.array(op.indices)), *parts)


@dataclass(frozen=True)
class Levels:
    """A weight that has an `integer_block`: `table[indices] * (block_scales * channel_scales)`."""

    indices: np.ndarray  # [group, column, depth]
    table: np.ndarray  # int8
    block_scales: np.ndarray  # [group, column, block], as floats or as int8 codes
    channel_scales: np.ndarray  # [group, column, 1]


def levels(weights: Weights) -> Levels:
    op = weights.op.weight.owner
    if isinstance(look_up := producer(op.codes), LutToDense):
        coded, found = look_up.table.owner, weights.array(look_up.indices)
        table, factor = weights.array(coded.codes).reshape(-1), np.float32(weights.array(coded.scale).item())
    else:
        half = 2 ** (weights.accumulation.weight_bits - 1)
        found, table = weights.array(op.codes).view(np.uint8) + np.uint8(half), np.arange(-half, half).astype(np.int8)
        factor = np.float32(1)
    coded, axis = op.scale.owner, weights.op.output_axis
    if is_signed_bytes(coded) and varying(outer := weights.array(coded.scale), 2) <= {axis}:
        scales = weights.array(coded.codes)
        factors = factor * spread(outer, scales.shape, coded.block).astype(np.float32)
    else:
        scales, factors = weights.array(op.scale), np.full((1, 1), factor)
    factors = np.broadcast_to(factors, scales.shape).take([0], 1 - axis)
    shape = 1, weights.columns, -(-weights.depth // weights.accumulation.block)
    by_block = np.broadcast_to(weights.by_channel(scales, op.block), shape)
    return Levels(weights.arrange(found), table, by_block, weights.by_channel(factors, op.block))
