"""The kernel for matmul and convolution: a loader, packed weights with their dot product, and an epilogue.

for each block of rows: load it
    for each panel of columns:
        for each tile of rows: multiply in registers, then apply the epilogue and store
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch, fold, for_
from qpipe_passes.lower.cpu.kernel import CACHE_LINE, Buffer, Kernel, on_stack, share
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, maximum, minimum, product, round_up


def store_results(
    totals: Expr,
    steps: Sequence[Step],
    extras: Sequence[Buffer],
    result: Buffer,
    row: Expr,
    column: Index,
    row_sum: Expr | None = None,
) -> None:
    """Applies the epilogue to adjacent channels of one row."""
    at = row * result.shape[-1] + column
    operands = [extra.load(column if len(extra.shape) == 1 else at, totals.lanes or 1) for extra in extras]
    result[at] = epilogue.apply(totals, steps, operands, row_sum)


@dataclass(frozen=True)
class ContractionKernel(Kernel):
    name = "contraction"

    loader: Loader
    panels: Panels
    weight_buffers: int
    columns: int  # of each group
    tile_rows: int
    tiles: int  # in a block
    steps: tuple[Step, ...]

    @property
    def block_rows(self) -> int:
        return self.tile_rows * self.tiles

    @property
    def row_bytes(self) -> int:
        """A row in scratch memory, followed by its sum if the epilogue needs that."""
        return round_up(4 * (self.panels.steps + (epilogue.ADD_ROW_SUMS in self.steps)), CACHE_LINE)

    @property
    def scratch(self) -> int:
        return self.block_rows * self.row_bytes + self.panels.scratch

    def _row(self, scratch: Buffer, row: Index) -> Buffer:
        return (scratch + row * self.row_bytes).view(self.panels.dot.row_type)

    def _load(self, source: Buffer, result: Buffer, row: Expr, group: Expr, target: Buffer) -> None:
        length = self.panels.steps * self.panels.dot.depth
        self.loader.load(source, result, row, group, target, length)
        if epilogue.ADD_ROW_SUMS in self.steps:
            lanes = 4 * self.isa.lanes
            whole = length - length % lanes
            rest = constant(0, np.int32, lanes)
            if whole < length:
                rest = target.load_padded(whole, length - whole, lanes).astype(np.int32)
            [sums] = fold(0, whole, lanes, [rest], lambda at, sums: [sums[0] + target.load(at, lanes).astype(np.int32)])
            target.view(np.int32)[self.panels.steps] = sums.total()

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        source, weights, extras = inputs[0], inputs[1 : 1 + self.weight_buffers], inputs[1 + self.weight_buffers :]
        [result], width, groups = outputs, self.panels.width, self.loader.groups
        rows, panels = product(result.shape[:-1]), ceil_div(self.columns, width)
        decoded = scratch + self.block_rows * self.row_bytes
        totals = on_stack(self.tile_rows * width, self.panels.dot.sum_type)

        def run_tile(top: Expr, count: Expr, group: Expr, panel: Expr, tile: Expr) -> None:
            first = tile * self.tile_rows
            loaded = [self._row(scratch, first + row) for row in range(self.tile_rows)]
            sums = self.panels.sums(weights, group * panels + panel, decoded, loaded, tile, self.tiles)
            for position, total in enumerate(sums):
                totals[position * self.isa.lanes] = total

            def finish(lanes: int) -> None:
                with for_(0, minimum(count - first, self.tile_rows)) as row:
                    row_sum = None
                    if epilogue.ADD_ROW_SUMS in self.steps:
                        row_sum = self._row(scratch, first + row).view(np.int32)[self.panels.steps]
                    column = group * self.columns + panel * width
                    values = totals.load(row * width, lanes)
                    store_results(values, self.steps, extras, result, top + first + row, column, row_sum)

            rest = self.columns % width
            branch(not rest or (panels > 1 and panel < panels - 1), lambda: finish(width), lambda: finish(rest))

        # A unit of work is one block by one panel, so that threads split rows when there are many and columns when few.
        start, stop = share(ceil_div(rows, self.block_rows) * groups * panels)
        with for_(start // panels, ceil_div(stop, panels)) as slab:
            top, group = slab // groups * self.block_rows, slab % groups
            count = minimum(rows - top, self.block_rows)
            with for_(0, round_up(count, self.tile_rows)) as row:  # a short last tile repeats its last row
                self._load(source, result, top + minimum(row, count - 1), group, self._row(scratch, row))
            with for_(maximum(start - slab * panels, 0), minimum(stop - slab * panels, panels)) as panel:
                self.panels.prepare(weights, group * panels + panel, decoded)
                with for_(0, ceil_div(count, self.tile_rows)) as tile:
                    run_tile(top, count, group, panel, tile)
