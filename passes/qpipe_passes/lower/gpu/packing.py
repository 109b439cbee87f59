"""The microkernels of GPUs. Each packs a weight as compressed as it was stored."""

import numpy as np

from qpipe_dialect.packing import pack
from qpipe_dialect.records import Accumulation
from qpipe_passes.lower import stored
from qpipe_passes.lower.expr import Index
from qpipe_passes.lower.gpu.weights import STEP, Affine, Dense, ScaledTable, Table
from qpipe_passes.lower.matrices import BYTES, BlockWeights, FloatWeights, Int8Weights, Weights
from qpipe_passes.lower.microkernel import Microkernel, Packed

GpuMicrokernel = Microkernel[int, Dense]  # its machine is the number of lanes that share a column

_FLOAT32 = np.dtype(np.float32)


def _dense(lanes: int, weights: Weights, numbers: np.ndarray) -> Packed[Dense]:
    layout = Dense(lanes, np.dtype(weights.accumulation.input), 8 * numbers.itemsize, weights.columns, weights.depth)
    return Packed(layout, [layout.arrange(numbers)])


def _bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    return pack(codes, bits) if bits < 8 else codes


def _block(weights: Weights) -> int | str:
    """The input channels that share their scales. No step may straddle two blocks."""
    block, step = weights.accumulation.block, STEP // _FLOAT32.itemsize
    if block and (block % step or (weights.channels % step and weights.depth > weights.channels)):
        return f"its blocks are not whole multiples of {step} weights"
    return block or weights.channels


class Floats(GpuMicrokernel):
    """One whose weights are floats once they are decoded."""

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        return True


class DenseFloats(Floats):
    def serves(self, lanes: int, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation) and accumulation.weight in ("float16", "float32")

    def pack(self, lanes: int, weights: Weights, rows: Index | None) -> Packed[Dense] | None:
        return None if (floats := stored.floats(weights)) is None else _dense(lanes, weights, floats)


class DenseBytes(GpuMicrokernel):
    def serves(self, lanes: int, accumulation: Accumulation) -> bool:
        return Int8Weights.serves(accumulation)

    def pack(self, lanes: int, weights: Weights, rows: Index | None) -> Packed[Dense] | str:
        return (
            _dense(lanes, weights, weights.numbers)
            if weights.is_stored_plainly
            else "integer products take whole bytes"
        )


class AffineCodes(Floats):
    def serves(self, lanes: int, accumulation: Accumulation) -> bool:
        return accumulation.input == "float32" and accumulation.weight in BYTES

    def pack(self, lanes: int, weights: Weights, rows: Index | None) -> Packed[Dense] | str | None:
        bits = weights.accumulation.weight_bits
        if not isinstance(found := stored.codes(weights), stored.Codes):
            return found
        if isinstance(block := _block(weights), str):
            return block
        if found.zero_points.max() >= 2**bits:
            return "its zero points lie outside the range of its codes"
        layout = Affine(
            lanes, _FLOAT32, bits, weights.columns, weights.depth, weights.channels, block, found.zero_point
        )
        arrays = [_bytes(layout.arrange(found.codes), bits), layout.by_band(found.scales)]
        if found.zero_point is None:
            arrays.append(_bytes(layout.by_band(found.zero_points), layout.zero_point_bits))
        return Packed(layout, arrays)


class Tables(Floats):
    def serves(self, lanes: int, accumulation: Accumulation) -> bool:
        return accumulation.input == "float32"

    def pack(self, lanes: int, weights: Weights, rows: Index | None) -> Packed[Dense] | str | None:
        if not isinstance(found := stored.indices(weights), stored.Indices):
            return found
        if isinstance(block := _block(weights), str):
            return block
        shape = lanes, _FLOAT32, found.bits, weights.columns, weights.depth, weights.channels, block
        layout = (ScaledTable if found.scaled_blocks else Table)(*shape, found.tables.dtype == np.float16)
        indices, starts = _bytes(layout.arrange(found.indices), found.bits), found.table_numbers << found.bits
        arrays = [indices, found.tables.reshape(-1), layout.by_band(starts)]
        if found.block_scales is not None:
            arrays.append(layout.by_band(found.block_scales))
        return Packed(layout, arrays, found.channel_scales)


class Levels(Floats):
    """For rows with a scale for each block, which are rounded before the kernel and multiplied as floats."""

    def serves(self, lanes: int, accumulation: Accumulation) -> bool:
        return BlockWeights.serves(accumulation)

    def pack(self, lanes: int, weights: Weights, rows: Index | None) -> Packed[Dense] | str:
        if isinstance(block := _block(weights), str):
            return block
        found = stored.levels(weights)
        bits = (len(found.table) - 1).bit_length()
        shape = lanes, _FLOAT32, bits, weights.columns, weights.depth, weights.channels, block
        if (np.diff(found.table.astype(int)) == 1).all() and found.table[0] == -(2 ** (bits - 1)):
            layout: Dense = Affine(*shape, 2 ** (bits - 1))
            parameters = []
        else:
            layout = ScaledTable(*shape, True)
            parameters = [found.table, layout.by_band(np.zeros((1, weights.columns, 1), np.int32))]
        arrays = [_bytes(layout.arrange(found.indices), bits), *parameters, layout.by_band(found.block_scales)]
        return Packed(layout, arrays, found.channel_scales.reshape(-1).astype(np.float32))


MICROKERNELS = (DenseFloats(), DenseBytes(), AffineCodes(), Tables(), Levels())
