"""How a block shares its tile of the result among its four warps."""

from dataclasses import dataclass

from qpipe_passes.lower.expr import Expr, Index, ceil_div, round_up
from qpipe_passes.lower.gpu.weights import BAND

TILE_ROWS = 2 * BAND

_ENOUGH_BLOCKS = 128  # about one for each multiprocessor of a large GPU
_SHORT = 4  # steps. Shorter depths wait for memory, so small tiles do better: more of them run at once


@dataclass(frozen=True)
class Tiling:
    """A warp has `down` by `across` tiles of 16 rows and 8 columns. Warps that lie deep take turns along the depth."""

    down: int
    across: int
    warps_down: int
    warps_across: int
    warps_deep: int

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.down * self.warps_down

    @property
    def columns(self) -> int:
        return BAND * self.across * self.warps_across


LARGEST = Tiling(4, 8, 2, 2, 1)
MIDDLE = Tiling(2, 4, 2, 2, 1)
TILINGS = (  # each reads less memory for its work than the next, and makes fewer blocks
    LARGEST,
    Tiling(4, 4, 2, 2, 1),
    MIDDLE,
    Tiling(2, 4, 4, 1, 1),
    Tiling(2, 2, 4, 1, 1),
    Tiling(2, 4, 1, 2, 2),
    Tiling(2, 4, 1, 1, 4),
    Tiling(1, 4, 1, 1, 4),
    Tiling(1, 2, 1, 1, 4),
)
_SMALLEST_FLAT = Tiling(1, 2, 2, 2, 1)


def choose(rows: Index, groups: int, columns: int, steps: int, *, two_accumulators: bool) -> Tiling:
    """The largest tile that fits and still fills the GPU. With `two_accumulators`, each result takes two registers."""

    def fits(tiling: Tiling) -> bool:
        overhangs = round_up(columns, tiling.columns) > max(1.25 * columns, round_up(columns, 2 * BAND))
        is_too_large = tiling == LARGEST and (two_accumulators or steps <= _SHORT)
        return not overhangs and not is_too_large and tiling.warps_deep <= steps

    fitting = [tiling for tiling in (*TILINGS, _SMALLEST_FLAT) if fits(tiling)]
    if isinstance(rows, Expr):  # a compromise between few rows and many
        return next(tiling for tiling in fitting if tiling.down <= MIDDLE.down)
    for tiling in fitting:
        blocks = ceil_div(rows, tiling.rows) * groups * ceil_div(columns, tiling.columns)
        if blocks >= _ENOUGH_BLOCKS and tiling.rows < 2 * round_up(rows, TILE_ROWS):
            return tiling
    return min(fitting, key=lambda tiling: tiling.rows * tiling.columns)
