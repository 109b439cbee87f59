"""Palettization: a table for each group of a weight's channels, and an index for each value or vector."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe_dialect.errors import Error
from qpipe_passes.numerics import clustering
from qpipe_passes.numerics.affine import Codes, quantize_weight

TABLE_BITS = (1, 2, 3, 4, 6, 8)

TableFunction = Callable[[np.ndarray], Any]  # from a group's values to its table and their indices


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

    def join(self, indices: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
        layout = (*shape[: self.axis], -1, *shape[self.axis + 1 :])
        return np.concatenate([each.reshape(layout) for each in indices], self.axis)


@dataclass(frozen=True)
class Palette:
    indices: np.ndarray
    tables: np.ndarray  # [group, 2**bits, vector length]
    scales: np.ndarray | None = None  # one for each table, if the tables are int8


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


def _choose(points: np.ndarray, method: str, count: int, *, pruned: bool) -> np.ndarray:
    if pruned:
        kept = points[points[:, 0] != 0]
        zero = np.zeros((1, 1))
        return np.concatenate([zero, _choose(kept, method, count - 1, pruned=False)]) if len(kept) else zero
    if method == "unique":
        return clustering.distinct(points)
    return {"kmeans": clustering.kmeans, "uniform": clustering.uniform}[method](points, count)


def _assign(points: np.ndarray, entries: np.ndarray, *, pruned: bool) -> np.ndarray:
    if not pruned or len(entries) == 1:
        return clustering.nearest(points, entries)
    return (clustering.nearest(points, entries[1:]) + 1) * (points[:, 0] != 0)


def unique_bits(weight: np.ndarray, grouping: Grouping, *, pruned: bool) -> int | None:
    """The fewest bits that tell apart the values of every group."""
    return bits_for(max(len(_choose(points, "unique", 0, pruned=pruned)) for points in grouping.points(weight)))


def palettize(
    weight: np.ndarray, grouping: Grouping, method: str, bits: int, *, pruned: bool = False, int8: bool = False
) -> Palette:
    """Indices go by the tables as they are stored. If `pruned`, entry 0 is exactly 0, and only zeros take it."""
    entries = [_choose(points, method, 2**bits, pruned=pruned) for points in grouping.points(weight)]
    tables = decoded = _stacked(entries, bits, lossless=method == "unique" or int8)
    scales = None
    if int8:
        tables, scales, _ = quantize_weight(tables.astype(np.float32), (1, 0, 0), Codes())
        decoded = tables * scales
    groups = zip(grouping.points(weight), decoded, entries, strict=True)
    indices = [_assign(points, table[: len(used)], pruned=pruned) for points, table, used in groups]
    return Palette(grouping.join(indices, weight.shape), tables, scales)


def _checked(result: Any, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        table, indices = result
        table = np.asarray(table, np.float32).reshape(-1, points.shape[1])
        indices = np.asarray(indices).reshape(len(points))
    except (TypeError, ValueError):
        raise Error(f"the function must return a table and {len(points)} indices.") from None
    if not 0 < len(table) <= 256 or not np.isfinite(table).all():
        raise Error("the function's table must have 1 to 256 entries, all finite.")
    if indices.dtype.kind not in "iub" or indices.min() < 0 or indices.max() >= len(table):
        raise Error(f"the function's indices must be whole numbers from 0 to {len(table) - 1}.")
    return table, indices.astype(np.uint8)


def palettize_with(function: TableFunction, weight: np.ndarray, grouping: Grouping) -> Palette:
    results = [
        _checked(function((points[:, 0] if grouping.length == 1 else points).copy()), points)
        for points in grouping.points(weight)
    ]
    entries, indices = zip(*results, strict=True)
    bits = bits_for(max(map(len, entries))) or 8
    return Palette(grouping.join(indices, weight.shape), _stacked(entries, bits, lossless=True))
