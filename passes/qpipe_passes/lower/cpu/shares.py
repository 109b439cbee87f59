"""One workgroup's share of a contraction, whose unit of work is one tile of rows by one panel of columns.

The units are ordered by block, group, panel and tile. So threads split rows when there are many and columns when there
are few, and even a small layer has enough units for many threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qpipe_passes.lower.control import for_
from qpipe_passes.lower.cpu.kernel import share
from qpipe_passes.lower.expr import Expr, Index, ceil_div, maximum, minimum, select

Span = tuple[Expr, Expr]  # a start and a stop


@contextmanager
def _runs(units: Span, size: Index) -> Iterator[tuple[Expr, Span]]:
    """A loop over the runs of `size` that hold any of the units. It gives each one's number, and its own units."""
    start, stop = units
    with for_(start // size, select(start < stop, ceil_div(stop, size), 0)) as number:
        yield number, (maximum(start - number * size, 0), minimum(stop - number * size, size))


@dataclass(frozen=True)
class Slab:
    """The part of one block and one group that falls to this workgroup."""

    first: Expr  # the number of the block's first tile
    tiles: Index  # in the block
    group: Expr
    units: Span

    @property
    def needed(self) -> Span:
        """The block's tiles that the units read."""
        start, stop = self.units
        before = start // self.tiles * self.tiles
        in_one_panel = stop - before <= self.tiles
        return select(in_one_panel, start - before, 0), select(in_one_panel, stop - before, self.tiles)

    @contextmanager
    def panels(self) -> Iterator[tuple[Expr, Span]]:
        """A loop that gives each panel, and the tiles to multiply it with."""
        with _runs(self.units, self.tiles) as found:
            yield found


@contextmanager
def slabs(tiles: Index, block_tiles: int, groups: Index, panels: int) -> Iterator[Slab]:
    strips = maximum(groups * panels, 1)
    with _runs(share(tiles * groups * panels), block_tiles * strips) as (block, units):
        is_even = isinstance(tiles, int) and tiles % block_tiles == 0
        own = block_tiles if is_even else minimum(tiles - block * block_tiles, block_tiles)
        with _runs(units, own * panels) as (group, in_group):
            yield Slab(block * block_tiles, own, group, in_group)
