"""Palettization: a table for each group of a weight's channels, and an index for each value or vector."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from qpipe_dialect.errors import Error
from qpipe_passes.numerics import clustering
from qpipe_passes.numerics.affine import Codes, quantize_weight

TABLE_BITS = (1, 2, 3, 4, 6, 8)

TableFunction = Callable[
    [np.ndarray], tuple[ArrayLike, ArrayLike]
]  # from a group's values to its table and their indices


@dataclass(frozen=True)
class Grouping:
    """`size` channels along `axis` share a table, or all if it is 0. `length` of them form a vector."""

    axis: int
    size: int
    length: int = 1

    def points(self, weight: np.ndarray) -> Iterator[np.ndarray]:
        """Each group as [count, length]. The last channel fills up a short last vector."""
        axis, channels = self.axis, weight.shape[self.axis]
        for group in np.split(weight, range(self.size or channels, channels, self.size or channels), axis):
            if short := -group.shape[axis] % self.length:
                group = np.concatenate([group, group.take([-1] * short, axis)], axis)
            vectors = group.reshape(*group.shape[:axis], -1, self.length, *group.shape[axis + 1 :])
            yield np.moveaxis(vectors, axis + 1, -1).reshape(-1, self.length)

    def table_numbers(self, shape: Sequence[int]) -> np.ndarray:
        """The table of each vector of channels."""
        return np.arange(0, shape[self.axis], self.length) // (self.size or shape[self.axis])

    def join(self, indices: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
        layout = (*shape[: self.axis], -1, *shape[self.axis + 1 :])
        return np.concatenate([each.reshape(layout) for each in indices], self.axis)


@dataclass(frozen=True)
class Tables:
    entries: np.ndarray  # [group, 2**bits, vector length]
    used: tuple[int, ...]  # how many entries each has before its padding
    scales: np.ndarray | None = None  # one for each table, if the entries are int8

    def decoded(self) -> np.ndarray:
        return self.entries if self.scales is None else self.entries * self.scales


def bits_for(entries: int) -> int | None:
    return next((bits for bits in TABLE_BITS if entries <= 2**bits), None)


def _stacked(entries: Sequence[np.ndarray], bits: int, *, lossless: bool) -> np.ndarray:
    """Tables padded with zeros. They are float16 if that moves no entry by much of the space between entries."""
    tables = np.stack([np.pad(each, [(0, 2**bits - len(each)), (0, 0)]) for each in entries]).astype(np.float32)
    with np.errstate(over="ignore"):
        halves = tables.astype(np.float16)
    spacing = np.array([np.ptp(each) for each in entries]) / 2**bits
    slack = 0 if lossless else spacing / 8 + np.abs(tables).max() * 2**-20
    return halves if (np.abs(halves - tables).max((1, 2)) <= slack).all() else tables


def _choose(points: np.ndarray, method: str, count: int, pruned: bool, masses: np.ndarray | None = None) -> np.ndarray:
    if pruned:
        kept, zero = points[:, 0] != 0, np.zeros((1, 1))
        if not kept.any():
            return zero
        masses = None if masses is None else masses[kept]
        return np.concatenate([zero, _choose(points[kept], method, count - 1, False, masses)])
    if method == "unique":
        return clustering.distinct(points)
    return clustering.uniform(points, count) if method == "uniform" else clustering.kmeans(points, count, masses)


def _assign(points: np.ndarray, entries: np.ndarray, *, pruned: bool) -> np.ndarray:
    if not pruned or len(entries) == 1:
        return clustering.nearest(points, entries)
    return (clustering.nearest(points, entries[1:]) + 1) * (points[:, 0] != 0)


def unique_bits(weight: np.ndarray, grouping: Grouping, *, pruned: bool) -> int | None:
    """The fewest bits that tell apart the values of every group."""
    return bits_for(max(len(_choose(points, "unique", 0, pruned)) for points in grouping.points(weight)))


def make_tables(
    weight: np.ndarray,
    grouping: Grouping,
    method: str,
    bits: int,
    importance: np.ndarray | None = None,
    *,
    pruned: bool = False,
    int8: bool = False,
) -> Tables:
    """If `pruned`, entry 0 is exactly 0. k-means gives more entries to values of more `importance`."""
    masses = repeat(None) if importance is None else (each.mean(1) for each in grouping.points(importance))
    groups = zip(grouping.points(weight), masses, strict=False)
    entries = [_choose(points, method, 2**bits, pruned, mass) for points, mass in groups]
    stacked, used = _stacked(entries, bits, lossless=method == "unique" or int8), tuple(map(len, entries))
    if not int8:
        return Tables(stacked, used)
    codes, scales, _ = quantize_weight(stacked.astype(np.float32), (1, 0, 0), Codes())
    return Tables(codes, used, scales)


def nearest_indices(weight: np.ndarray, grouping: Grouping, tables: Tables, *, pruned: bool = False) -> np.ndarray:
    """By the tables as they are stored. If `pruned`, only zeros take entry 0."""
    groups = zip(grouping.points(weight), tables.decoded(), tables.used, strict=True)
    return grouping.join([_assign(points, table[:used], pruned=pruned) for points, table, used in groups], weight.shape)


def _checked(result: tuple[ArrayLike, ArrayLike], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        entries, places = result
        table = np.asarray(entries, np.float32).reshape(-1, points.shape[1])
        indices = np.asarray(places).reshape(len(points))
    except (TypeError, ValueError):
        raise Error(f"the function must return a table and {len(points)} indices.") from None
    if not 0 < len(table) <= 256 or not np.isfinite(table).all():
        raise Error("the function's table must have 1 to 256 entries, all finite.")
    if indices.dtype.kind not in "iub" or indices.min() < 0 or indices.max() >= len(table):
        raise Error(f"the function's indices must be whole numbers from 0 to {len(table) - 1}.")
    return table, indices.astype(np.uint8)


def palettize_with(function: TableFunction, weight: np.ndarray, grouping: Grouping) -> tuple[np.ndarray, Tables]:
    results = [
        _checked(function((points[:, 0] if grouping.length == 1 else points).copy()), points)
        for points in grouping.points(weight)
    ]
    entries, indices = zip(*results, strict=True)
    bits = bits_for(max(map(len, entries))) or 8
    return grouping.join(indices, weight.shape), Tables(
        _stacked(entries, bits, lossless=True), tuple(map(len, entries))
    )
