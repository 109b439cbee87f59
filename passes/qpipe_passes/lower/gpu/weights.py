"""Packed weights, and their decoding in registers.

The order is [group, band of columns, step, column, lane, word, depth], where the words of a step are dealt out to the
lanes in turn. One band and one step make a record. On CUDA four lanes share a column, and lane `n` of a warp takes the
record's `n`th part in one load. On Vulkan a thread has a column to itself.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, index, minimum
from qpipe_passes.lower.gpu.block import WARP, Buffer, Registers
from qpipe_passes.lower.microkernel import field_of
from qpipe_passes.lower.tensor import Tensor

BAND = 8  # rows or columns
QUAD = 4  # the lanes that share a row
STEP = 64  # bytes of each row that are multiplied at once: 16 for each lane of a quad

_WORDS = 4 * QUAD  # of a step
_WHOLE = 0x4B000000  # as a float32, 2**23. Small integers can be written into its low bits


class Array(Protocol):
    def __getitem__(self, offset: Index) -> Expr: ...


@dataclass(frozen=True)
class _Flat:
    tensor: Tensor

    def __getitem__(self, offset: Index) -> Expr:
        return self.tensor[index(offset).astype(INDEX),]


def _float(code: Expr) -> Expr:
    """Plus 2**23. A GPU converts integers to floats at a fraction of the rate at which it subtracts."""
    return (code | _WHOLE).view(np.float32)


def _field(words: Buffer, number: Expr, bits: int, count: int) -> Expr:
    """A word whose low bits are field `number`, of `count`."""
    at, shift = number * bits // 32, (number * bits % 32).view(np.uint32)
    field = words.view(np.uint32)[at] >> shift
    if 32 % bits:  # it may straddle two words
        field = field | words.view(np.uint32)[minimum(at + 1, (count * bits - 1) // 32)] << 1 << 31 - shift
    return field


@dataclass(frozen=True)
class Dense:
    """Weights that are stored as numbers."""

    lanes: int  # that share a column
    row_type: np.dtype
    bits: int
    columns: int  # of each group
    depth: int

    @property
    def step(self) -> int:
        """In elements."""
        return STEP // self.row_type.itemsize

    @property
    def steps(self) -> int:
        return int(ceil_div(self.depth, self.step))

    @property
    def bands(self) -> int:
        return int(ceil_div(self.columns, BAND))

    @property
    def record(self) -> int:
        """In bytes."""
        return BAND * self.step * self.bits // 8

    @property
    def fits_tf32(self) -> bool:
        return self.bits < 32

    def _place(self, band: Index, step: Index, column: Index) -> Index:
        """Of the first weight of a column of the band."""
        return ((band * self.steps + step) * BAND + column) * self.step

    def decoder(self, arrays: Sequence[Array], band: Expr, step: Expr, column: Expr) -> Callable[[Expr], Expr]:
        """From what is stored for one step of a column of the band, to the float weights."""
        return lambda number: number.astype(np.float32)

    def _stored(self, packed: Tensor, place: Index) -> Expr:
        return packed[place,]

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        """One float weight from the packed arrays, for a Gather."""
        where, run = (index(column) // BAND, index(step) // self.step, index(column) % BAND), self.shape[-1]
        word = step % self.step // run
        place = (
            self._place(*where) + (word % self.lanes * (_WORDS // self.lanes) + word // self.lanes) * run + step % run
        )
        return self.decoder([_Flat(each) for each in tensors], *where)(self._stored(tensors[0], place))

    def _load(self, packed: Buffer, first: Index, count: int) -> Registers:
        return packed.load(first, count)

    def column(
        self, buffers: Sequence[Buffer], band: Expr, step: Expr, column: Expr, start: Index = 0, count: int = _WORDS
    ) -> Registers:
        """Words of one step of a column of the band: floats if the rows are, and else the packed numbers."""
        first = self._place(band, step, column) + start * self.shape[-1]
        if self.row_type != np.float32:
            return (buffers[0] + first).view(np.int32).load(0, count)
        return list(map(self.decoder(buffers, band, step, column), self._load(buffers[0], first, count)))

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """From [group, column, depth]."""
        padded = np.pad(weights, ((0, 0), (0, -self.columns % BAND), (0, -self.depth % self.step)))
        return (
            padded.reshape(-1, BAND, self.steps, _WORDS // self.lanes, self.lanes, self.shape[-1])
            .transpose(0, 2, 1, 4, 3, 5)
            .reshape(-1)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one group."""
        return self.bands, self.steps, BAND, self.lanes, _WORDS // self.lanes, self.step // _WORDS

    def unpacked(self, position: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The column and the depth of a position in `shape`."""
        band, step, column, lane, word, depth = position
        return band * BAND + column, step * self.step + (word * self.lanes + lane) * self.shape[-1] + depth

    def by_band(self, parameters: np.ndarray) -> np.ndarray:
        """From [group, column, block] to [band, block, column]."""
        padded = np.pad(parameters, ((0, 0), (0, -self.columns % BAND), (0, 0)))
        return padded.reshape(-1, BAND, parameters.shape[2]).transpose(0, 2, 1).reshape(-1)

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        """What the lane needs besides the record. It is loaded a step ahead, so nothing is computed from it here."""
        return []

    def decode(self, buffers: Sequence[Buffer], lane: Expr, record: Buffer, parameters: Registers) -> Registers:
        """The lane's four words: floats if the rows are float32, and else the packed numbers."""
        if self.row_type != np.float32:
            return record.view(np.int32).load(4 * lane, 4)
        return [each.astype(np.float32) for each in record.view(f"f{self.bits // 8}").load(4 * lane, 4)]

    def scales(self, parameters: Registers) -> Registers | None:
        """Of this step's accumulators, in the lane's two columns."""
        return None

    def _codes(self, lane: Expr, record: Buffer) -> Registers:
        field = _field(record, lane, 4 * self.bits, WARP)
        return [field >> self.bits * place & 2**self.bits - 1 for place in range(4)]


@dataclass(frozen=True)
class Blocked(Dense):
    """Weights whose parameters are [band, block, column]."""

    channels: int  # a convolution's taps share their blocks
    block: int

    def _block_start(self, band: Index, step: Index) -> Index:
        return (band * ceil_div(self.channels, self.block) + step * self.step % self.channels // self.block) * BAND

    def _stored(self, packed: Tensor, place: Index) -> Expr:
        return field_of(packed, place, self.bits)

    def _load(self, packed: Buffer, first: Index, count: int) -> Registers:
        """The fields must fill whole bytes."""
        size = math.gcd(count * self.bits, 32)
        length = count * self.bits // size
        parts = [each.astype(np.uint32) for each in packed.view(f"u{size // 8}").load(first // count * length, length)]
        fields = []
        for at, shift in (divmod(number * self.bits, size) for number in range(count)):
            field = parts[at] >> shift
            fields.append(field | parts[at + 1] << size - shift if shift + self.bits > size else field)
        return [field & 2**self.bits - 1 for field in fields]


@dataclass(frozen=True)
class Affine(Blocked):
    """Unsigned codes. Less their zero point they are exact in TF32, so the scale is left for the accumulators.

    The buffers are the codes, the scales, and the zero points as bytes or half bytes unless all have the same.
    """

    zero_point: int | None

    @property
    def zero_point_bits(self) -> int:
        return 1 << (self.bits - 1).bit_length()

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        first = self._block_start(band, step)
        scales = buffers[1].load(first + 2 * (lane % QUAD), 2)
        if self.zero_point is not None:
            return scales
        return [*scales, buffers[2][(first + lane // QUAD) // (8 // self.zero_point_bits)]]

    def decode(self, buffers: Sequence[Buffer], lane: Expr, record: Buffer, parameters: Registers) -> Registers:
        zero_point, bits = constant(self.zero_point or 0, np.uint32), self.zero_point_bits
        if self.zero_point is None:
            shift = (lane // QUAD * bits % 8).view(np.uint32)
            zero_point = parameters[2].astype(np.uint8).astype(np.uint32) >> shift & 2**bits - 1
        offset = _float(zero_point)
        return [_float(code) - offset for code in self._codes(lane, record)]

    def decoder(self, arrays: Sequence[Array], band: Expr, step: Expr, column: Expr) -> Callable[[Expr], Expr]:
        at, bits = self._block_start(band, step) + column, self.zero_point_bits
        scale, zero_point = arrays[1][at].astype(np.float32), constant(self.zero_point or 0, np.uint32)
        if self.zero_point is None:
            byte = arrays[2][at // (8 // bits)].astype(np.uint8).astype(np.uint32)
            zero_point = byte >> (column * bits % 8).astype(np.uint32) & 2**bits - 1
        # Not by `_float`: a Vulkan driver may multiply the difference out.
        return lambda code: (code - zero_point).view(np.int32).astype(np.float32) * scale

    def scales(self, parameters: Registers) -> Registers | None:
        return [each.astype(np.float32) for each in parameters[:2]]


@dataclass(frozen=True)
class Table(Blocked):
    """Indices. The buffers are those, the tables, and where each column's table starts."""

    is_narrow: bool  # whether the entries are float16 or int8

    @property
    def fits_tf32(self) -> bool:
        return self.is_narrow

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        return [buffers[2][band * BAND + lane // QUAD]]

    def decode(self, buffers: Sequence[Buffer], lane: Expr, record: Buffer, parameters: Registers) -> Registers:
        return [buffers[1][parameters[0] + code].astype(np.float32) for code in self._codes(lane, record)]

    def decoder(self, arrays: Sequence[Array], band: Expr, step: Expr, column: Expr) -> Callable[[Expr], Expr]:
        start = arrays[2][band * BAND + column]
        return lambda code: arrays[1][start + code].astype(np.float32)


@dataclass(frozen=True)
class ScaledTable(Table):
    """A fourth buffer holds a scale for each block, which is left for the accumulators."""

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        scales = buffers[3].load(self._block_start(band, step) + 2 * (lane % QUAD), 2)
        return [*super().parameters(buffers, lane, band, step), *scales]

    def scales(self, parameters: Registers) -> Registers | None:
        return [each.astype(np.float32) for each in parameters[1:]]

    def decoder(self, arrays: Sequence[Array], band: Expr, step: Expr, column: Expr) -> Callable[[Expr], Expr]:
        entry = super().decoder(arrays, band, step, column)
        scale = arrays[3][self._block_start(band, step) + column].astype(np.float32)
        return lambda code: entry(code) * scale
