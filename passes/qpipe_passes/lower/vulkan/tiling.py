"""How a block shares its tile of the result among its threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpipe_passes.lower.expr import Expr, Index, ceil_div, round_up
from qpipe_passes.lower.gpu.block import THREADS

FEW_ROWS = 4

_FOR_ANY_ROWS = 64 * 64  # results in a tile


@dataclass(frozen=True)
class Tiling:
    """Each thread has `height` by `width` accumulators. Threads that lie deep take turns along the depth."""

    height: int
    width: int
    down: int
    across: int
    deep: int = 1
    shares: bool = True  # whether the operands pass through shared memory

    @property
    def threads(self) -> int:
        return self.down * self.across * self.deep

    @property
    def rows(self) -> int:
        return self.height * self.down

    @property
    def columns(self) -> int:
        return self.width * self.across


TILINGS = (  # each loads less for its work than the next, and makes fewer blocks
    Tiling(8, 8, 8, 16),
    Tiling(8, 4, 8, 16),
    Tiling(4, 4, 16, 8),
    Tiling(2, 4, 16, 8),
    Tiling(2, 4, 32, 4),
    Tiling(1, 4, 32, 4),
)
# In software, loading from shared memory is as slow as from any other, and a thread has no end of registers.
IN_SOFTWARE = (Tiling(16, 16, 2, 8, shares=False), Tiling(16, 16, 4, 4, shares=False))


def for_few_rows(rows: int, steps: int) -> Tiling:
    deep = next(count for count in (32, 16, 8, FEW_ROWS) if count <= max(steps, FEW_ROWS))
    return Tiling(min(rows, FEW_ROWS), 4, 1, THREADS // deep, deep, shares=False)


def _fits(size: Index, tile: int, least: int) -> bool:
    return isinstance(size, Expr) or round_up(size, tile) <= max(1.25 * size, round_up(size, least))


def choose(rows: Index, groups: int, columns: int, tilings: Sequence[Tiling], blocks: int) -> Tiling:
    """The first that hangs little over the result's edges, and makes so many `blocks`."""
    smallest = TILINGS[-1]
    fitting = [
        each
        for each in tilings
        if _fits(columns, each.columns, smallest.columns) and _fits(rows, each.rows, smallest.rows)
    ]
    if isinstance(rows, Expr):  # a compromise between few rows and many
        return next(each for each in fitting if each.rows * each.columns <= _FOR_ANY_ROWS)
    counts = (ceil_div(rows, each.rows) * groups * ceil_div(columns, each.columns) for each in fitting)
    return next((each for each, count in zip(fitting, counts, strict=True) if count >= blocks), fitting[-2:][0])
