"""Weights packed as the lanes of a warp read them, and their decoding in registers.

The order is [group, band of columns, step, column, lane of the quad, quarter of the step, depth]. One band and one step
make a record, of which lane `n` takes the `n`th part in one load.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.cuda import tiling
from qpipe_passes.lower.cuda.architectures import BAND, QUAD, WARP
from qpipe_passes.lower.cuda.block import Buffer, Registers
from qpipe_passes.lower.cuda.tiling import STEP, Tiling
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, minimum, ravel
from qpipe_passes.lower.microkernel import field_of
from qpipe_passes.lower.tensor import Tensor

_WHOLE = 0x4B000000  # as a float32, 2**23. Small integers can be written into its low bits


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

    def tile(self, rows: Index, groups: int) -> Tiling:
        return tiling.choose(rows, groups, self.columns, self.steps, two_accumulators=self.row_type == np.float32)

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        """One float weight from the packed arrays, where the microkernel serves Gathers."""
        raise NotImplementedError

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """From [group, column, depth]."""
        padded = np.pad(weights, ((0, 0), (0, -self.columns % BAND), (0, -self.depth % self.step)))
        return padded.reshape(-1, BAND, self.steps, 4, QUAD, self.shape[-1]).transpose(0, 2, 1, 4, 3, 5).reshape(-1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one group."""
        return self.bands, self.steps, BAND, QUAD, 4, self.step // (4 * QUAD)

    def unpacked(self, position: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The column and the depth of a position in `shape`."""
        band, step, column, lane, quarter, depth = position
        return band * BAND + column, ravel((step, quarter, lane, depth), (self.steps, 4, QUAD, self.shape[-1]))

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
        # A GPU converts integers to floats at a fraction of the rate at which it subtracts.
        offset = (zero_point | _WHOLE).view(np.float32)
        return [(code | _WHOLE).view(np.float32) - offset for code in self._codes(lane, record)]

    def scales(self, parameters: Registers) -> Registers | None:
        return [each.astype(np.float32) for each in parameters[:2]]


@dataclass(frozen=True)
class Table(Blocked):
    """Indices. The buffers are those, the tables, and where each column's table starts."""

    has_halves: bool

    @property
    def fits_tf32(self) -> bool:
        return self.has_halves

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        return [buffers[2][band * BAND + lane // QUAD]]

    def decode(self, buffers: Sequence[Buffer], lane: Expr, record: Buffer, parameters: Registers) -> Registers:
        return [buffers[1][parameters[0] + code].astype(np.float32) for code in self._codes(lane, record)]


@dataclass(frozen=True)
class ScaledTable(Table):
    """A fourth buffer holds a scale for each block, which is left for the accumulators."""

    def parameters(self, buffers: Sequence[Buffer], lane: Expr, band: Expr, step: Expr) -> Registers:
        scales = buffers[3].load(self._block_start(band, step) + 2 * (lane % QUAD), 2)
        return [*super().parameters(buffers, lane, band, step), *scales]

    def scales(self, parameters: Registers) -> Registers | None:
        return [each.astype(np.float32) for each in parameters[1:]]

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        band, own, turn = column // BAND, column % BAND, step // self.step
        place = ravel((band, turn, own, step % QUAD, step % self.step // QUAD, 0), self.shape)
        at = tensors[2][column,].astype(INDEX) + field_of(tensors[0], place, self.bits).astype(INDEX)
        return tensors[1][at,].astype(np.float32) * tensors[3][self._block_start(band, turn) + own,].astype(np.float32)
