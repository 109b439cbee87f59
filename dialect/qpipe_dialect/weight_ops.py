"""Stored weights, and the constexpr ops that decode them. They compose, and are never folded unless asked."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect.base import Op, Operand, OptionalAttribute, Result
from qpipe_dialect.blocks import block_counts, look_up, spread
from qpipe_dialect.packing import unpack
from qpipe_dialect.rules import need, need_shape, need_type, whole_numbers
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import Shape, dtype_of, shape_of, static_shape

Lookup = Callable[[ir.Value], np.ndarray]

BLOCK_RUN = 32  # codes of any width fill whole bytes of a dot product's lanes in so many steps
LONGEST_BLOCK = 256


class Weight(Op, name="weight"):
    """A tensor in the weight store. With the optional `bits`, the store holds it packed."""

    key: str
    output: Result
    bits = OptionalAttribute[int | None]()

    def check(self) -> None:
        static_shape(self.output)
        if (bits := self.bits) is not None:
            need(bits in range(1, 8) and dtype_of(self.output).itemsize == 1, "only bytes are packed, into 1 to 7 bits")

    def fetch(self, store: WeightStore) -> np.ndarray:
        stored, bits = store[self.key], self.bits
        return unpack(stored, bits, static_shape(self.output), dtype_of(self.output)) if bits else stored


def _need_blocks(block: tuple[int, ...], rank: int) -> tuple[int, ...]:
    need(whole_numbers(block, rank, 0), "block needs one size of 0 or more for each axis")
    return block


def _need_mask(mask: ir.Value, shape: Shape) -> None:
    is_bits = isinstance(mask.owner, Weight) and mask.owner.bits == 1 and dtype_of(mask) == np.uint8
    need(is_bits, "the mask must be a uint8 weight of 1 bit")
    need_shape(mask, shape, "the mask")


class AffineDequantize(Op, name="constexpr_affine_dequantize"):
    """`(codes - zero_point) * scale`, with one scale for each block, and 0 wherever the mask is 0.

    A `block` of 0 spans its whole axis. Float codes are a palettized weight that has scales.
    """

    codes: Operand
    scale: Operand
    zero_point: Operand | None
    block: tuple[int, ...]
    output: Result
    mask: Operand | None = None

    def check(self) -> None:
        shape = static_shape(self.codes)
        need(dtype_of(self.scale) in (np.float16, np.float32), "the scale must be float16 or float32")
        need_shape(self.scale, block_counts(shape, _need_blocks(self.block, len(shape))), "the scale")
        if self.zero_point is not None:
            need(dtype_of(self.zero_point) == dtype_of(self.codes), "the zero point must have the type of the codes")
            need_shape(self.zero_point, shape_of(self.scale), "the zero point")
        if self.mask is not None:
            _need_mask(self.mask, shape)
        need_type(self.output, None, "the result")
        need_shape(self.output, shape, "the result")

    def steps(self, value_of: Lookup, dtype: DTypeLike) -> np.ndarray:
        """The result before it is scaled."""
        values = value_of(self.codes).astype(dtype)
        if self.zero_point is not None:
            values -= spread(value_of(self.zero_point), values.shape, self.block)
        if self.mask is not None:
            values[value_of(self.mask) == 0] = 0
        return values

    def decode(self, value_of: Lookup) -> np.ndarray:
        values = self.steps(value_of, np.float32)
        values *= spread(value_of(self.scale), values.shape, self.block)
        return values


class LutToDense(Op, name="constexpr_lut_to_dense"):
    """Looks each index up in the table of its block. `table` is [*blocks of the result, 2**bits, vector length].

    An entry fills that many consecutive places along `vector_axis`, and the last vector may be cut short.
    """

    indices: Operand
    table: Operand
    block: tuple[int, ...]
    vector_axis: int
    output: Result

    @property
    def bits(self) -> int:
        return static_shape(self.table)[-2].bit_length() - 1

    @property
    def vector_length(self) -> int:
        return static_shape(self.table)[-1]

    def check(self) -> None:
        shape, axis = static_shape(self.output), self.vector_axis
        block = _need_blocks(self.block, len(shape))
        need(axis in range(len(shape)), "vector_axis must be an axis of the result")
        need(dtype_of(self.table) in (np.float16, np.float32), "the table must be float16 or float32")
        need(len(static_shape(self.table)) == len(shape) + 2, "the table needs two more axes than the result")
        length, stored = self.vector_length, self.indices.owner
        need(length > 0 and block[axis] % length == 0, "a block must hold whole vectors")
        stored = stored.values.owner if isinstance(stored, SparseToDense) else stored
        need(isinstance(stored, Weight) and dtype_of(self.indices) == np.uint8, "the indices must be a uint8 weight")
        need_shape(self.table, (*block_counts(shape, block), 2 ** (stored.bits or 8), length), "the table")
        need_shape(self.indices, (*shape[:axis], -(-shape[axis] // length), *shape[axis + 1 :]), "the indices")
        need_type(self.output, None, "the result")

    def look_up(self, indices: np.ndarray, table: np.ndarray) -> np.ndarray:
        return look_up(indices, table, static_shape(self.output), self.block, self.vector_axis)

    def decode(self, value_of: Lookup) -> np.ndarray:
        return self.look_up(value_of(self.indices), value_of(self.table).astype(np.float32))


class SparseToDense(Op, name="constexpr_sparse_to_dense"):
    """Puts `values`, in row-major order, where the mask is 1, and zeros elsewhere."""

    mask: Operand
    values: Operand
    output: Result

    def check(self) -> None:
        _need_mask(self.mask, static_shape(self.output))
        need(whole_numbers(static_shape(self.values), 1, 1), "the values must have one axis, and not be empty")
        need(dtype_of(self.output) == dtype_of(self.values), "the result must have the type of the values")

    def decode(self, value_of: Lookup) -> np.ndarray:
        kept, values = value_of(self.mask) != 0, value_of(self.values)
        count = np.count_nonzero(kept)
        need(count == len(values), f"a mask keeps {count} values, but {len(values)} are stored. Compress it again.")
        dense = np.zeros(kept.shape, values.dtype)
        dense[kept] = values
        return dense


class Cast(Op, name="constexpr_cast"):
    """Widens a tensor that is stored as float16."""

    input: Operand
    output: Result

    def check(self) -> None:
        need(dtype_of(self.input) == np.float16, "the input must be float16")
        need_type(self.output, None, "the result")
        need_shape(self.output, static_shape(self.input), "the result")

    def decode(self, value_of: Lookup) -> np.ndarray:
        return value_of(self.input).astype(np.float32)


CONSTEXPR = (AffineDequantize, LutToDense, SparseToDense, Cast)


def stored_numbers(weight: ir.Value) -> tuple[str, int]:
    """The type and the bits of what a weight's scales multiply: codes, a table's entries, or floats."""
    op, dtype = weight.owner, dtype_of(weight)
    if isinstance(op, CONSTEXPR):
        return stored_numbers(op.operands[1 if isinstance(op, LutToDense | SparseToDense) else 0])
    return dtype.name, (op.bits if isinstance(op, Weight) else None) or 8 * dtype.itemsize


def depth_block(weight: ir.Value, output_axis: int) -> int:
    """How many steps along the depth share a scale, or 0 for all. The depth runs over taps, then input channels."""
    op, summed = weight.owner, 1 - output_axis
    if not isinstance(op, AffineDequantize) or _varies_only_along(op.scale, output_axis):
        return 0
    return op.block[summed] if static_shape(op.scale)[summed] > 1 else static_shape(weight)[summed]


def _varies_only_along(scale: ir.Value, axis: int) -> bool:
    return all(count == 1 for other, count in enumerate(shape_of(scale)) if other != axis)


def integer_form(weight: ir.Value, output_axis: int) -> bool:
    """Whether a weight is 8-bit codes times a scale that is the same along the whole depth."""
    op = weight.owner
    if isinstance(op, LutToDense):
        return isinstance(op.table.owner, AffineDequantize) and integer_form(op.table, output_axis)
    if not (isinstance(op, AffineDequantize) and _varies_only_along(op.scale, output_axis)):
        return False
    if dtype_of(op.codes).kind == "f":
        return op.zero_point is None and op.mask is None and integer_form(op.codes, output_axis)
    return dtype_of(op.codes).itemsize == 1


def is_signed_bytes(op: object) -> bool:
    """Whether an op only scales stored int8 codes."""
    if not isinstance(op, AffineDequantize) or op.zero_point is not None or op.mask is not None:
        return False
    return isinstance(op.codes.owner, Weight) and dtype_of(op.codes) == np.int8


def integer_block(weight: ir.Value, output_axis: int) -> int | None:
    """For a matrix of int8 numbers times scales: the steps along the depth over which sums can stay integer.

    The numbers are signed codes, or the entries of one int8 table.
    """
    op = weight.owner
    if not isinstance(op, AffineDequantize) or len(shape_of(weight)) != 2:
        return None
    if isinstance(look_up := op.codes.owner, LutToDense) and op.zero_point is None and op.mask is None:
        op = look_up.table.owner
        is_one_table = static_shape(look_up.table) == (1, 1, 2**look_up.bits, 1)
        if not (is_one_table and isinstance(look_up.indices.owner, Weight) and is_signed_bytes(op)):
            return None
        if static_shape(op.scale) != (1, 1, 1, 1):
            return None
    block = depth_block(weight, output_axis) or BLOCK_RUN
    return block if is_signed_bytes(op) and block % BLOCK_RUN == 0 and block <= LONGEST_BLOCK else None


def integer_parts(weight: ir.Value, output_axis: int, value_of: Lookup) -> tuple[np.ndarray, np.ndarray]:
    """For a weight in integer form: its dense codes less their zero point, and the scale of each output channel."""
    op, channels = weight.owner, static_shape(weight)[output_axis]
    of_channel = np.arange(channels) // (op.block[output_axis] or channels)
    if isinstance(op, LutToDense):
        table, scales = integer_parts(op.table, output_axis, value_of)
        return op.look_up(value_of(op.indices), table), scales[of_channel]
    scales = value_of(op.scale).astype(np.float32).reshape(-1)[of_channel]
    if dtype_of(op.codes).kind == "f":
        codes, inner = integer_parts(op.codes, output_axis, value_of)
        return codes, inner * scales
    return op.steps(value_of, dtype_of(op.codes) if op.zero_point is None else np.int16), scales
