"""The kernel for matmul and convolution: a loader, packed weights with their dot product, and an epilogue.

for each block of rows: load it
    for each panel of columns:
        for each tile of rows: multiply in registers, then apply the epilogue and store
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import as_type
from qpipe_passes.lower.control import branch, fold, for_
from qpipe_passes.lower.cpu.kernel import CACHE_LINE, Buffer, Kernel, on_stack, share
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.panels import Panels, Totals
from qpipe_passes.lower.cpu.tiling import FEW_ROWS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, maximum, minimum, product, round_up, select


def store_results(
    totals: Expr,
    steps: Sequence[Step],
    extras: Sequence[Buffer],
    result: Buffer,
    row: Expr,
    column: Index,
    of_row: Mapping[Step, Expr] | None = None,
) -> None:
    """Applies the epilogue to adjacent channels of one row."""
    at = row * result.shape[-1] + column
    operands = [extra.load(column if len(extra.shape) == 1 else at, totals.lanes or 1) for extra in extras]
    result[at] = epilogue.apply(totals, steps, operands, of_row)


@dataclass(frozen=True)
class ContractionKernel(Kernel):
    """Its inputs are the source, the packed weights, the run-time zero points and scales if any, and the extras.

    With `batched`, the first axis of the source and of the result counts matrices, each with weights of its own.
    """

    name = "contraction"

    loader: Loader
    panels: Panels
    weight_buffers: int
    columns: int  # of each group
    tile_rows: int
    tiles: int  # in a block
    zero_point: int
    steps: tuple[Step, ...]
    batched: bool = False

    @property
    def block_rows(self) -> int:
        return self.tile_rows * self.tiles

    @property
    def row_bytes(self) -> int:
        """A row in scratch memory, followed by its sum if the epilogue needs that."""
        return round_up(4 * (self.panels.row_words + (epilogue.ADD_ROW_SUMS in self.steps)), CACHE_LINE)

    @property
    def scratch(self) -> int:
        return self.block_rows * self.row_bytes + (self.panels.scratch if self.tile_rows > 1 else 0)

    def _row(self, scratch: Buffer, row: Index) -> Buffer:
        return (scratch + row * self.row_bytes).view(self.panels.dot.row_type)

    def _store_sum(self, row: Buffer) -> None:
        length, lanes = self.panels.steps * self.panels.dot.depth, 4 * self.isa.lanes
        whole, rest = length - length % lanes, constant(0, np.int32, lanes)
        if whole < length:
            rest = row.load_padded(whole, length - whole, lanes).astype(np.int32)
        [sums] = fold(0, whole, lanes, [rest], lambda at, sums: [sums[0] + row.load(at, lanes).astype(np.int32)])
        row.view(np.int32)[self.panels.row_words] = sums.total()

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        source, weights, rest = inputs[0], inputs[1 : 1 + self.weight_buffers], inputs[1 + self.weight_buffers :]
        run_time, extras = (rest[:2], rest[2:]) if epilogue.MUL_ROW_SCALES in self.steps else ([], rest)
        [result], width = outputs, self.panels.width
        groups, rows = result.shape[:2] if self.batched else (self.loader.groups, product(result.shape[:-1]))
        panels, decoded = ceil_div(self.columns, width), scratch + self.block_rows * self.row_bytes
        totals = on_stack(self.tile_rows * width, self.panels.dot.sum_type)

        def parameters_of(row: Expr) -> dict[Step, Expr]:
            steps = zip((epilogue.ADD_ROW_ZERO_POINTS, epilogue.MUL_ROW_SCALES), run_time, strict=False)
            return {step: each[row // product(result.shape[len(each.shape) : -1])] for step, each in steps}

        def load(row: Expr, group: Expr, target: Buffer) -> None:
            padding: Index = self.zero_point
            if run_time:
                padding = as_type(parameters_of(row)[epilogue.ADD_ROW_ZERO_POINTS], target.dtype)
            self.loader.load(source, result, row, group, target, self.panels.steps * self.panels.dot.depth, padding)
            self.panels.arrange(target)
            if epilogue.ADD_ROW_SUMS in self.steps:
                self._store_sum(target)

        def store(sums: Totals, top: Expr, first: Expr, count: Index, group: Expr, panel: Expr) -> None:
            for position, total in enumerate(sums):
                totals[position * self.isa.lanes] = total
            column, own_extras = group * self.columns + panel * width, extras
            if self.batched:
                column, own_extras = panel * width, [extra + group * self.columns for extra in extras]

            def finish(lanes: int) -> None:
                with for_(0, count) as row:
                    of_row = parameters_of(top + first + row)
                    if epilogue.ADD_ROW_SUMS in self.steps:
                        of_row[epilogue.ADD_ROW_SUMS] = self._row(scratch, first + row).view(np.int32)[
                            self.panels.row_words
                        ]
                    values = totals.load(row * width, lanes)
                    store_results(values, self.steps, own_extras, result, top + first + row, column, of_row)

            rest = self.columns % width
            branch(not rest or (panels > 1 and panel < panels - 1), lambda: finish(width), lambda: finish(rest))

        # A unit of work is one block by one panel, so that threads split rows when there are many and columns when few.
        start, stop = share(ceil_div(rows, self.block_rows) * groups * panels)
        with for_(start // panels, ceil_div(stop, panels)) as slab:
            top, group = slab // groups * self.block_rows, slab % groups
            count = minimum(rows - top, self.block_rows)
            if self.batched:
                top = top + group * rows
            few = self.tile_rows == 1 or (isinstance(rows, Expr) and not self.loader.window and count <= FEW_ROWS)
            # A short last tile repeats its last row.
            whole = round_up(count, self.tile_rows)
            with for_(0, select(few, count, whole) if isinstance(few, Expr) else whole) as row:
                load(top + minimum(row, count - 1), group, self._row(scratch, row))
            with for_(maximum(start - slab * panels, 0), minimum(stop - slab * panels, panels)) as panel:
                number = group * panels + panel

                def row_by_row() -> None:
                    with for_(0, count) as row:
                        store(self.panels.row_sums(weights, number, self._row(scratch, row)), top, row, 1, group, panel)

                def in_tiles() -> None:
                    self.panels.prepare(weights, number, decoded)
                    with for_(0, ceil_div(count, self.tile_rows)) as tile:
                        first = tile * self.tile_rows
                        loaded = [self._row(scratch, first + row) for row in range(self.tile_rows)]
                        sums = self.panels.sums(weights, number, decoded, loaded, tile, self.tiles)
                        store(sums, top, first, minimum(count - first, self.tile_rows), group, panel)

                branch(few, row_by_row, in_tiles)
