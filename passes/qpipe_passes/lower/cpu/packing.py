"""The CPU's microkernels for weights in a single encoding. Each packs them into its own panels."""

import numpy as np

from qpipe_dialect.records import Accumulation
from qpipe_passes.lower import stored
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.affine_panels import AffinePanels
from qpipe_passes.lower.cpu.block_panels import BlockPanels
from qpipe_passes.lower.cpu.decoding import run_length
from qpipe_passes.lower.cpu.isa import FLOAT, Dot, Isa
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.cpu.quad_panels import QuadPanels
from qpipe_passes.lower.cpu.table_panels import ByteTablePanels, TablePanels, WordTablePanels
from qpipe_passes.lower.expr import Index, ceil_div, round_up
from qpipe_passes.lower.matrices import BYTES, BlockWeights, FloatWeights, Int8Weights, Weights
from qpipe_passes.lower.microkernel import Microkernel, Packed

CpuMicrokernel = Microkernel[Isa, Panels]


def plain_panels(isa: Isa, dot: Dot, columns: int, depth: int) -> Panels:
    return Panels(isa, dot, tiling.panel_vectors(isa, columns), ceil_div(depth, dot.depth))


def _block(weights: Weights, run: int) -> int | str:
    """The steps that share their scales. They must be whole runs, and lie within one tap."""
    block = weights.accumulation.block
    if block and (block % run or (weights.channels % block and weights.depth > weights.channels)):
        return f"its blocks are not whole runs of {run} weights in one tap"
    return block or round_up(weights.depth, run)


class DenseFloats(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation) and accumulation.weight in ("float16", "float32")

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        return True

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | None:
        if (floats := stored.floats(weights)) is None:
            return None
        panels = plain_panels(isa, FLOAT, weights.columns, weights.depth)
        return Packed(panels, [panels.pack(floats).reshape(-1)])


class DenseBytes(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return Int8Weights.serves(accumulation) and accumulation.weight_bits == 8

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | None:
        if not weights.is_stored_plainly:
            return None
        codes = weights.numbers

        def vectors(dot: Dot, together: int = 1) -> int:
            if rows is None:
                return tiling.panel_vectors(isa, weights.columns)
            return tiling.fitted_vectors(isa, dot, weights.columns, rows, together)

        if isa.dot.saturates:
            quads = QuadPanels(isa, isa.dot, vectors(isa.dot, 2), round_up(weights.depth, 8) // 4)
            if arrays := quads.arrays(codes):
                return Packed(quads, arrays)
        dot = isa.dot_for(codes)
        panels = Panels(isa, dot, vectors(dot), ceil_div(weights.depth, dot.depth))
        return Packed(panels, [panels.pack(codes).reshape(-1)])


class BlockBytes(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return BlockWeights.serves(accumulation)

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        return True

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels]:
        found, block = stored.levels(weights), weights.accumulation.block
        layout = isa, isa.dot, tiling.panel_vectors(isa, weights.columns), round_up(weights.depth, block) // 4
        panels = BlockPanels(*layout, block, tuple(found.table.tolist()))
        return Packed(panels, panels.arrays(found))


class AffineCodes(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        fits = accumulation.weight in BYTES and accumulation.weight_bits in (2, 4, 8)
        return FloatWeights.serves(accumulation) and fits

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        return True

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | str | None:
        bits = weights.accumulation.weight_bits
        if not isinstance(found := stored.codes(weights), stored.Codes):
            return found
        if isinstance(block := _block(weights, 32 // bits), str):
            return block
        layout = isa, FLOAT, tiling.panel_vectors(isa, weights.columns), round_up(weights.depth, block)
        panels = AffinePanels(*layout, bits, block, found.scales.shape[2], found.zero_point)
        return Packed(panels, panels.arrays(found.codes, found.scales, found.zero_points))


class WordTables(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation) and not isa.shuffles_bytes

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        return accumulation.block > 0

    def panels(self, isa: Isa, weights: Weights, found: stored.Indices) -> TablePanels | str:
        if isinstance(block := _block(weights, run_length(found.bits, 32)), str):
            return block
        layout = isa, FLOAT, tiling.panel_vectors(isa, weights.columns), round_up(weights.depth, block)
        return WordTablePanels(*layout, found.bits, block, found.scaled_blocks)

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | str | None:
        if not isinstance(found := stored.indices(weights), stored.Indices):
            return found
        if isinstance(panels := self.panels(isa, weights, found), str):
            return panels
        numbers = np.pad(found.table_numbers[..., 0], ((0, 0), (0, -weights.columns % panels.width)), "edge")
        numbers = numbers.reshape(-1, panels.span)
        if (numbers != numbers[:, :1]).any():
            return f"its tables are not each shared by {panels.span} output channels"
        arrays = [*panels.arrays(found.indices, found.tables), numbers.reshape(-1)[:: isa.lanes]]
        if found.block_scales is not None:
            arrays.append(panels.by_panel(found.block_scales).reshape(-1))
        return Packed(panels, arrays, found.channel_scales)


class ByteTables(WordTables):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation) and isa.shuffles_bytes

    def panels(self, isa: Isa, weights: Weights, found: stored.Indices) -> TablePanels | str:
        if isinstance(block := _block(weights, 2 * run_length(found.bits, 8)), str):
            return block
        layout = isa, FLOAT, 2, round_up(weights.depth, block)
        return ByteTablePanels(*layout, found.bits, block, found.scaled_blocks, found.tables.itemsize)
