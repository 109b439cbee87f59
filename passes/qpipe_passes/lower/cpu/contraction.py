"""The kernel for matmul and convolution: a loader, packed weights with their dot product, and an epilogue.

for each block of rows: load it
    for each panel of columns:
        for each tile of rows: multiply in registers, then apply the epilogue and store
"""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import as_type
from qpipe_passes.lower.control import branch, fold, for_
from qpipe_passes.lower.cpu.kernel import Kernel
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer, on_stack
from qpipe_passes.lower.cpu.panels import Accumulators, Panels, Tile
from qpipe_passes.lower.cpu.results import rows_at_once, store_rows
from qpipe_passes.lower.cpu.shares import slabs
from qpipe_passes.lower.cpu.tiling import FEW_ROWS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, minimum, product, round_up, select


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
    in_place: bool = False  # scratch memory holds each row's addresses, not a copy of it

    @property
    def packed(self) -> range:
        return range(1, 1 + self.weight_buffers)

    @property
    def block_rows(self) -> int:
        return self.tile_rows * self.tiles

    @property
    def row_bytes(self) -> int:
        """A row in scratch memory, followed by its sum if the epilogue needs that."""
        if self.in_place:
            return 8 * self.loader.taps
        return round_up(4 * (self.panels.row_words + (epilogue.ADD_ROW_SUMS in self.steps)), CACHE_LINE)

    @property
    def block_bytes(self) -> int:
        return round_up(self.block_rows * self.row_bytes, CACHE_LINE)

    @property
    def scratch(self) -> int:
        """The block, one tap of padding, and what the panels need."""
        return self._spare_start + (self.panels.block_scratch(self.block_rows) if self.tile_rows > 1 else 0)

    @property
    def _spare_start(self) -> int:
        return self.block_bytes + round_up(4 * self.loader.channels, CACHE_LINE) * (self.in_place and self.loader.pads)

    def _row(self, scratch: Buffer, row: Index) -> Buffer:
        return (scratch + row * self.row_bytes).view(np.int64 if self.in_place else self.panels.dot.row_type)

    def _tile(self, scratch: Buffer, first: Expr, count: int) -> Tile:
        top = scratch + first * self.row_bytes
        rows = [self._row(top, row) for row in range(count)]
        if not self.in_place:
            return Tile(count, 1, lambda _: rows)
        return Tile(
            count, self.loader.taps, lambda tap: [Buffer.at(row[tap], self.panels.dot.row_type) for row in rows]
        )

    def _prefetch(self, tensors: list[Buffer], top: Expr, count: Index, column: Expr) -> None:
        """What a tile's epilogue reads and writes arrives while the tile is multiplied."""
        with for_(0, count) as row:
            for tensor in tensors:
                tensor.prefetch_run((top + row) * tensor.shape[-1] + column, self.panels.width)

    def _store_sum(self, row: Buffer) -> None:
        length, lanes = self.panels.steps * self.panels.dot.depth, 4 * self.isa.lanes
        whole, rest = length - length % lanes, constant(0, np.int32, lanes)
        if whole < length:
            rest = row.load_padded(whole, length - whole, lanes).astype(np.int32)
        [sums] = fold(0, whole, lanes, [rest], lambda at, sums: [sums[0] + row.load(at, lanes).astype(np.int32)])
        row.view(np.int32)[self.panels.row_words] = sums.total()

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        source, weights, rest = inputs[0], inputs[1 : 1 + self.weight_buffers], inputs[1 + self.weight_buffers :]
        run_time, extras = epilogue.split_operands(self.steps, rest)
        [result], width = outputs, self.panels.width
        groups, rows = result.shape[:2] if self.batched else (self.loader.groups, product(result.shape[:-1]))
        panels, pad, spare = ceil_div(self.columns, width), scratch + self.block_bytes, scratch + self._spare_start
        stack = on_stack(self.tile_rows * width, np.int32)
        if self.in_place and self.loader.pads:
            self.loader.write(pad.view(source.dtype), self.loader.channels, None, self.zero_point)

        def load(row: Expr, group: Expr, target: Buffer) -> None:
            if self.in_place:
                self.loader.point(source, result, row, group, target, pad)
                return
            padding: Index = self.zero_point
            if run_time:
                padding = as_type(
                    epilogue.row_parameters(run_time, result, row)[epilogue.ADD_ROW_ZERO_POINTS], target.dtype
                )
            self.loader.copy(source, result, row, group, target, self.panels.steps * self.panels.dot.depth, padding)
            self.panels.arrange(target)
            if epilogue.ADD_ROW_SUMS in self.steps:
                self._store_sum(target)

        def column_of(group: Expr, panel: Expr) -> Expr:
            return panel * width + (0 if self.batched else group * self.columns)

        def store(accumulators: Accumulators, top: Expr, first: Expr, count: Index, group: Expr, panel: Expr) -> None:
            totals = stack.view(accumulators[0].dtype)
            for position, total in enumerate(accumulators):
                totals[position * self.isa.lanes] = total
            column = column_of(group, panel)
            own_extras = [extra + group * self.columns for extra in extras] if self.batched else extras

            def of_row(row: Expr) -> dict[Step, Expr]:
                found = epilogue.row_parameters(run_time, result, top + first + row)
                if epilogue.ADD_ROW_SUMS in self.steps:
                    found[epilogue.ADD_ROW_SUMS] = self._row(scratch, first + row).view(np.int32)[self.panels.row_words]
                return found

            def finish(lanes: int) -> None:
                together = 1 if isinstance(count, int) else rows_at_once(self.isa, lanes)
                with for_(0, count, together) as row:
                    own = [row, *(minimum(row + later, count - 1) for later in range(1, together))]
                    values, places = [totals.load(at * width, lanes) for at in own], [top + first + at for at in own]
                    store_rows(self.isa, values, self.steps, own_extras, result, places, column, [*map(of_row, own)])

            rest = self.columns % width
            branch(not rest or (panels > 1 and panel < panels - 1), lambda: finish(width), lambda: finish(rest))

        with slabs(ceil_div(rows, self.tile_rows), self.tiles, groups, panels) as slab:
            top, group = slab.first * self.tile_rows, slab.group
            count = minimum(rows - top, self.block_rows)
            if self.batched:
                top = top + group * rows
            few = self.tile_rows == 1 or (isinstance(rows, Expr) and not self.loader.window and count <= FEW_ROWS)
            start, stop = (end * self.tile_rows for end in slab.needed)
            # A short last tile repeats its last row.
            with for_(start, select(few, minimum(stop, count), stop) if isinstance(few, Expr) else stop) as row:
                load(top + minimum(row, count - 1), group, self._row(scratch, row))

            def arrange() -> None:
                self.panels.arrange_block(lambda row: self._tile(scratch, row, 1).rows(0)[0], start, stop, spare)

            branch(few, lambda: None, arrange)
            with slab.panels() as (panel, tiles):
                number = group * panels + panel

                def row_by_row() -> None:
                    with for_(tiles[0] * self.tile_rows, minimum(tiles[1] * self.tile_rows, count)) as row:
                        accumulators = self.panels.accumulate_row(weights, number, self._tile(scratch, row, 1))
                        store(accumulators, top, row, 1, group, panel)

                def in_tiles() -> None:
                    self.panels.prepare(weights, number, spare)
                    with for_(*tiles) as tile:
                        first = tile * self.tile_rows
                        loaded, height = (
                            self._tile(scratch, first, self.tile_rows),
                            minimum(count - first, self.tile_rows),
                        )
                        like_result = [each for each in (result, *extras) if len(each.shape) > 1]
                        self._prefetch(like_result, top + first, height, column_of(group, panel))
                        in_block = self.tiles if isinstance(rows, int) else slab.tiles
                        accumulators = self.panels.accumulate(weights, number, spare, loaded, tile, in_block)
                        store(accumulators, top, first, height, group, panel)

                branch(few, row_by_row, in_tiles)
