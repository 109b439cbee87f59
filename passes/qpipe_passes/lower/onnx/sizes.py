"""Arithmetic on sizes and positions, each of which may be known at compile time or only when the model runs."""

import functools
from collections.abc import Iterable, Sequence

from qpipe_passes.lower.expr import Expr, Index, index, maximum, minimum, select, unravel

Truth = Expr | bool


def choose(condition: Truth, if_true: Index, if_false: Index) -> Index:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return select(condition, index(if_true), if_false)


def equal(first: Index, second: Index) -> Truth:
    if first is second or (isinstance(first, int) and isinstance(second, int)):
        return first == second
    return index(first).equals(second)


def every(conditions: Iterable[Truth]) -> Truth:
    open_ones: list[Truth] = [each for each in conditions if each is not True]
    if any(each is False for each in open_ones):
        return False
    return functools.reduce(lambda first, second: first & second, open_ones) if open_ones else True


def either(*conditions: Truth) -> Truth:
    open_ones: list[Truth] = [each for each in conditions if each is not False]
    if any(each is True for each in open_ones):
        return True
    return functools.reduce(lambda first, second: first | second, open_ones) if open_ones else False


def from_end(position: Index, size: Index) -> Index:
    """A negative position counts from the end."""
    return choose(position < 0, position + size, position)


def clamped(position: Index, size: Index) -> Index:
    """The nearest position inside an axis. Every computed read goes through this, so none reaches other memory."""
    nearest: Index = maximum(minimum(position, size - 1), 0)
    return nearest


def inside(position: Index, size: Index) -> Truth:
    return every([position >= 0, position < size])


def modulo(position: Expr, period: Index) -> Expr:
    """Python's `%`, for a position of either sign."""
    period = maximum(period, 1)
    return select(position < 0, index(period) - 1 - (-position - 1) % period, position % period)


def position_of(offset: Expr, shape: Sequence[Index]) -> list[Expr]:
    """From a row-major offset. It does not divide by a size of 0."""
    return unravel(offset, [maximum(size, 1) for size in shape]) if shape else []


def with_axis(sizes: Sequence[Index], axis: int, size: Index) -> list[Index]:
    return [*sizes[:axis], size, *sizes[axis + 1 :]]
