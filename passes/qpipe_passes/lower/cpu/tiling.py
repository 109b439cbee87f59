"""Chooses the sizes of tiles, which live in registers, and of blocks, which live in cache."""

from qpipe_passes.lower.cpu.isa import Dot, Isa
from qpipe_passes.lower.expr import Index, ceil_div, round_up

FEW_ROWS = 3  # up to here, decoding a weight again for each row beats storing it decoded
_TALLEST = 12
# By the steps that go together. More hide no more latency, and their rows' addresses no longer fit in registers.
_MOST_ACCUMULATORS = {1: 24, 2: 16}
_SMALL_WEIGHTS = 128 << 10  # these stay in a core's own cache from one block to the next
_SMALL_BLOCK = 16 << 10
_LARGE_BLOCK = 32 << 10  # for each lane: processors with wider vectors have larger caches
_DECODED_BLOCK = 2 << 20
_DYNAMIC_ROWS = 128  # what a block is sized for when the number of rows is not known


def panel_vectors(isa: Isa, columns: int) -> int:
    """The widest panel that adds little padding."""
    needed = ceil_div(columns, isa.lanes)
    return min(
        range(min(2, needed), min(isa.vectors, needed) + 1), key=lambda count: ceil_div(needed, count) * (count + 0.3)
    )


def fitted_vectors(isa: Isa, dot: Dot, columns: int, rows: Index, together: int = 1) -> int:
    """The same, or one vector less if the taller tiles that this allows repeat fewer rows."""
    widest, known = panel_vectors(isa, columns), rows if isinstance(rows, int) else _DYNAMIC_ROWS

    def work(vectors: int) -> int:
        return round_up(known, tile_rows(isa, dot, vectors, rows, together=together)) * round_up(
            columns, vectors * isa.lanes
        )

    return widest - 1 if widest > 3 and work(widest - 1) < 0.98 * work(widest) else widest


def tile_rows(isa: Isa, dot: Dot, vectors: int, rows: Index, copies: int = 1, together: int = 1) -> int:
    """The height with the least work, counting the rows that the last tile repeats and the loads of weights.

    Each result takes `copies` accumulators, and the operands of `together` steps are in registers at once.
    """
    free = isa.registers - together * (vectors + 1) - dot.spare
    tallest = min(_TALLEST, free // vectors, _MOST_ACCUMULATORS[together] // copies // vectors)
    if not isinstance(rows, int):
        return tallest
    return min(range(1, tallest + 1), key=lambda height: ceil_div(rows, height) * (height + 0.5))


def block_tiles(isa: Isa, rows: Index, height: int, row_bytes: int, weight_bytes: int, decodes: bool) -> int:
    """Large weights are read once for each block, and compressed ones decoded, so they get large blocks."""
    dense = _SMALL_BLOCK if weight_bytes <= _SMALL_WEIGHTS else _LARGE_BLOCK * isa.lanes
    budget = _DECODED_BLOCK if decodes else dense
    return even_blocks(rows, height, min(budget // row_bytes, 2 * _DYNAMIC_ROWS))


def even_blocks(rows: Index, height: int, most_rows: int) -> int:
    """The tiles in each of the fewest blocks."""
    tiles = ceil_div(rows if isinstance(rows, int) else _DYNAMIC_ROWS, height)
    return ceil_div(tiles, ceil_div(tiles, max(2, most_rows // height)))
