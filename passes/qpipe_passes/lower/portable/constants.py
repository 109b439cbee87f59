"""Weights and their decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense, Weight
from qpipe_passes import onnx_ops
from qpipe_passes.graph import inverse, is_constant, producer
from qpipe_passes.lower.expr import INDEX, Expr, Index, index, maximum, minimum, ravel, select, set_bits
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, generate
from qpipe_passes.program import Program
from qpipe_passes.weights.uses import stored_parts

Reader = Callable[[Sequence[Index]], Expr]  # the element at a position
Fetch = Callable[[np.ndarray], Tensor]  # stores an array
Constexpr = AffineDequantize | Cast | LutToDense | SparseToDense

_COUNTS_SHARE = 0.02  # of a sparse weight's size, at most, goes to the counts that find a value's place


def _words(stored: np.ndarray) -> np.ndarray:
    """Bit fields are read from int32 words, which every GPU can shift. One spare word ends them."""
    return np.pad(stored, (0, -stored.size % 4 + 4)).view(np.uint32)


def _block_of(position: Sequence[Index], block: Sequence[int]) -> list[Index]:
    return [coordinate // size if size else 0 for coordinate, size in zip(position, block, strict=True)]


@dataclass(frozen=True)
class _Readers:
    """Each method stores what its op needs, and returns code without loops or branches for one element."""

    program: Program
    fetch: Fetch

    def of(self, value: ir.Value) -> Reader:
        match op := producer(value):
            case AffineDequantize():
                return self.affine(op)
            case LutToDense():
                return self.table(op)
            case SparseToDense():
                return self.sparse(op)
            case Cast():
                halves = self.of(op.input)
                return lambda position: halves(position).astype(np.float32)
            case Weight() if op.bits:
                return self.packed(op, op.bits)
        if not is_constant(value):
            return Tensor.of(value).__getitem__
        if isinstance(op, onnx_ops.Transpose):
            source, order = self.of(op.input), inverse(op.order)
            return lambda position: source([position[axis] for axis in order])
        stored = self.fetch(self.program.array(value))
        return lambda position: stored[tuple(position)]

    def packed(self, op: Weight, bits: int) -> Reader:
        dtype = dtype_of(op.output)
        words = self.fetch(_words(self.program.store[op.key]))

        def element(position: Sequence[Index]) -> Expr:
            offset = index(ravel(position, static_shape(op.output)))
            word, shift = offset // 32 * bits + offset % 32 * bits // 32, (offset % 32 * bits % 32).astype(np.uint32)
            field = words[word,] >> shift
            if 32 % bits:  # a field may straddle two words
                field = field | words[word + 1,] << 1 << 31 - shift
            return ((field << 32 - bits).view(np.int32 if dtype.kind == "i" else np.uint32) >> 32 - bits).astype(dtype)

        return element

    def affine(self, op: AffineDequantize) -> Reader:
        codes, scale, block = self.of(op.codes), self.of(op.scale), op.block
        zero_point, mask = (None if value is None else self.of(value) for value in (op.zero_point, op.mask))

        def element(position: Sequence[Index]) -> Expr:
            where, value = _block_of(position, block), codes(position).astype(np.float32)
            if zero_point is not None:
                value = value - zero_point(where).astype(np.float32)
            if mask is not None:
                value = select(mask(position).equals(0), 0, value)
            return value * scale(where).astype(np.float32)

        return element

    def table(self, op: LutToDense) -> Reader:
        indices, table, axis, length = self.of(op.indices), self.of(op.table), op.vector_axis, op.vector_length

        def element(position: Sequence[Index]) -> Expr:
            vector, place = list(position), 0 if length == 1 else position[axis] % length
            if length > 1:
                vector[axis] = position[axis] // length
            entry = indices(vector).astype(np.uint32).astype(INDEX)
            return table([*_block_of(position, op.block), entry, place]).astype(np.float32)

        return element

    def sparse(self, op: SparseToDense) -> Reader:
        """A value's place is a stored count for its span of the mask, plus the set bits before it in that span."""
        mask, (count,) = _words(self.program.store[op.mask.owner.key]), static_shape(op.values)
        size = sum(self.program.store[part.key].nbytes for part in stored_parts(op))
        span = min(len(mask), int(np.ceil(mask.nbytes / (_COUNTS_SHARE * size))))
        totals = np.add.reduceat(np.bitwise_count(mask), np.arange(0, len(mask), span), dtype=np.uint32)
        words, counts = self.fetch(mask), self.fetch(totals.cumsum(dtype=np.uint32) - totals)
        values = self.of(op.values)

        def element(position: Sequence[Index]) -> Expr:
            offset = index(ravel(position, static_shape(op.output)))
            own, shift = offset // 32, (offset % 32).astype(np.uint32)
            word, first = words[own,], own // span * span
            place = counts[own // span,] + set_bits(word << 1 << 31 - shift)
            for step in range(span - 1):
                earlier = set_bits(words[minimum(first + step, own),])
                place = place + select(first + step < own, earlier, 0)
            return select((word >> shift & 1).equals(0), 0, values([minimum(place, count - 1).astype(INDEX)]))

        return element


def reader(lowering: Lowering, value: ir.Value, fetch: Fetch | None = None) -> Reader:
    """Decodes single elements of a constant from its packed bytes, through any chain of constexpr ops."""
    return _Readers(lowering.program, fetch or lowering.packed).of(value)


def lower_constant(lowering: Lowering, op: Weight | Constexpr) -> Tensor:
    if isinstance(op, Weight) and not op.bits:
        return lowering.parameter(lowering.program.array(op.output))
    return generate(static_shape(op.output), dtype_of(op.output), reader(lowering, op.output))


def gather_rows(op: ir.OpView, table: Reader) -> Tensor:
    """`op` is our Gather, or ONNX's own on a float table."""
    indices, (rows, width) = Tensor.of(op.operands[1]), static_shape(op.operands[0])

    def element(position: list[Expr]) -> Expr:
        row = indices[position[:-1]].astype(INDEX)
        row = select(row < 0, row + rows, row)
        return table([minimum(maximum(row, 0), rows - 1), position[-1]])  # a bad index must not read other memory

    return generate((*indices.shape, width), np.float32, element)


def lower_gather(lowering: Lowering, op: ops.Gather) -> Tensor:
    return gather_rows(op, reader(lowering, op.table))
