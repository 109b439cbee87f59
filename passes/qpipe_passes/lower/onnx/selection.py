"""Ops that sort or select. The size of a result may depend on the data, so the host waits for a count."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.control import fold, for_, while_
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, minimum, product, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import converted, widened
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.serial import Array, in_rows
from qpipe_passes.lower.onnx.sizes import every, position_of, with_axis
from qpipe_passes.lower.tensor import Tensor, empty, filled, generate


def _flagged(node: Node, flags: Tensor) -> tuple[Tensor, Index]:
    """The offsets of the true elements, and their count."""
    length = product(flags.shape)
    if flags.is_empty:
        return empty([0], np.int32), 0

    def collect(_: Expr, source: Array, offsets: Array, count: Array) -> None:
        def step(at: Expr, found: list[Expr]) -> list[Expr]:
            offsets[found] = at
            return [found[0] + source[at,].astype(INDEX)]

        count[0,] = fold(0, source.shape[0], 1, [index(0)], step)[0]

    states = [empty([length], np.int32), empty([1], np.int32)]
    offsets, count = in_rows(node.graph, 1, [flags.reshape([length])], states, collect)
    return offsets, count[0,].astype(INDEX)


@lowers("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    offsets, count = _flagged(node, converted(x, bool))

    def element(at: list[Expr]) -> Expr:
        first, *rest = position_of(offsets[at[1],].astype(INDEX), x.shape)
        for axis, place in enumerate(rest, 1):
            first = select(at[0].equals(axis), place, first)
        return first.astype(np.int64)

    return node.generate(node.shape([x.rank, count]), element)


@lowers("Compress")
def compress(node: Node, x: Tensor, flags: Tensor, *, axis: int | None = None) -> Tensor:
    source = x.reshape([product(x.shape)]) if axis is None else x
    along = (axis or 0) % source.rank
    offsets, count = _flagged(node, flags.part([0], [minimum(flags.shape[0], source.shape[along])]))
    shape = node.shape(with_axis(source.shape, along, count))
    return node.generate(shape, lambda at: source[with_axis(at, along, offsets[at[along],].astype(INDEX))])


@dataclass(frozen=True)
class _Heap:
    """Hands out the numbers below `size` in order. It lives in one row of `order`, and ties keep their order."""

    order: Array
    row: Index
    size: Index
    compare: Callable[[Expr, Expr], tuple[Expr, Expr]]  # whether the first goes before the second, and whether after

    def _at(self, place: Index) -> Expr:
        return self.order[self.row, place].astype(INDEX)

    def _precedes(self, first: Expr, second: Expr) -> Expr:
        before, after = self.compare(first, second)
        return before | (~after & (first < second))

    def _sink(self, item: Expr, start: Index, end: Index) -> None:
        def step(place: Expr, _: Expr) -> list[Expr]:
            left = place * 2 + 1
            right = minimum(left + 1, end - 1)
            child = select(self._precedes(self._at(right), self._at(left)), right, left)
            rises = self._precedes(self._at(child), item)
            self.order[self.row, place] = self._at(child)
            return [select(rises, child, place), rises]

        place, _ = while_([index(start), constant(True, bool)], lambda at, going: going & (at * 2 + 1 < end), step)
        self.order[self.row, place] = item

    def build(self) -> None:
        with for_(0, self.size) as step:
            place = index(self.size) - 1 - step
            self._sink(place, place, self.size)

    def pop(self, taken: Expr) -> Expr:
        """The next, after so many."""
        first, left = self._at(0), index(self.size) - 1 - taken
        self._sink(self._at(left), 0, left)
        return first


def _order(first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """Whether the first is smaller, and whether larger. NaN is the largest."""
    first, second = widened(first), widened(second)
    if first.dtype.kind != "f":
        return first < second, first > second
    one, other = maths.is_nan(first), maths.is_nan(second)
    return (first < second) | (other & ~one), (first > second) | (one & ~other)


@lowers("TopK")
def top(node: Node, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """The results are sorted, which an op that does not ask for it allows."""
    axis %= x.rank
    (count,), length = node.integers(k, length=1), x.shape[axis]
    node.check(every([count >= 0, count <= length]), "asks for more elements than there are")
    shape = node.shape(with_axis(x.shape, axis, minimum(maximum(count, 0), length)))
    outer, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])

    def line(row: Expr, source: Array, order: Array, places: Array) -> None:
        major, minor = position_of(row, source.shape[::2])

        def compare(first: Expr, second: Expr) -> tuple[Expr, Expr]:
            smaller, larger = _order(source[major, first, minor], source[major, second, minor])
            return (larger, smaller) if largest else (smaller, larger)

        heap = _Heap(order, row, source.shape[1], compare)
        heap.build()
        with for_(0, places.shape[1]) as taken:
            places[major, taken, minor] = heap.pop(taken)

    states = [empty([outer * inner, length], np.int32), empty([outer, shape[axis], inner], np.int32)]
    places = in_rows(node.graph, outer * inner, [x.reshape([outer, length, inner])], states, line)[1].reshape(shape)
    values = node.generate(shape, lambda at: x[with_axis(at, axis, places[at].astype(INDEX))])
    return [values, converted(places, np.int64)]


@lowers("Unique")
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    source = x.reshape([product(x.shape)]) if axis is None else x
    along = (axis or 0) % source.rank
    length = source.shape[along]

    def group(_: Expr, items: Array, order: Array, found: Array, total: Array) -> None:
        """The rows of `found`: each kind's first place, each item's kind, and each kind's count."""
        outer, size, inner = items.shape

        def compare(first: Expr, second: Expr) -> tuple[Expr, Expr]:
            def step(at: Expr, decided: list[Expr]) -> list[Expr]:
                major, minor = position_of(at, [outer, inner])
                verdicts = _order(items[major, first, minor], items[major, second, minor])
                return [old | (new & ~(decided[0] | decided[1])) for old, new in zip(decided, verdicts, strict=True)]

            smaller, larger = fold(0, outer * inner, 1, [constant(False, bool)] * 2, step)
            return smaller, larger

        def number(item: Expr, leader: Expr, kinds: Expr) -> Expr:
            """A leader is the first of its kind, and comes before the others in either order."""
            is_new = item.equals(leader)
            kind = select(is_new, kinds, found[1, leader].astype(INDEX))
            found[0, kind], found[1, item], found[2, kind] = leader, kind, found[2, kind] + 1
            return kinds + select(is_new, index(1), 0)

        def take(taken: Expr, carried: list[Expr]) -> list[Expr]:
            item = heap.pop(taken)
            leader = order[1, item] = select(taken.equals(0) | compare(carried[0], item)[0], item, carried[0])
            return [leader, number(item, leader, carried[1]) if sorted else carried[1]]

        heap = _Heap(order, 0, size, compare)
        heap.build()
        kinds = fold(0, size, 1, [index(0)] * 2, take)[1:]
        if not sorted:
            kinds = fold(0, size, 1, kinds, lambda item, count: [number(item, order[1, item].astype(INDEX), count[0])])
        total[0,] = kinds[0]

    items = source.reshape([product(source.shape[:along]), length, product(source.shape[along + 1 :])])
    states = [empty([2, length], np.int32), filled([3, length], np.int32), empty([1], np.int32)]
    _, found, total = in_rows(node.graph, 1, [items], states, group)
    count = 0 if length == 0 else total[0,].astype(INDEX)
    shape = node.shape(with_axis(source.shape, along, count))
    values = node.generate(shape, lambda at: source[with_axis(at, along, found[0, at[along]].astype(INDEX))])

    def row(number: int, size: Index) -> Tensor:
        return generate([size], np.int64, lambda at: found[number, at[0]].astype(np.int64))

    return [values, row(0, count), row(1, length), row(2, count)]


def _overlap(boxes: Array, image: Expr, first: Expr, second: Expr, centred: int) -> Expr:
    """Intersection over union."""
    shared = one = other = constant(1, np.float32)
    for axis in range(2):
        spans = []
        for box in (first, second):
            a, b = boxes[image, box, axis], boxes[image, box, axis + 2]
            spans.append((a - b * 0.5, a + b * 0.5) if centred else (minimum(a, b), maximum(a, b)))
        (low, high), (other_low, other_high) = spans
        shared = shared * maximum(minimum(high, other_high) - maximum(low, other_low), 0.0)
        one, other = one * (high - low), other * (other_high - other_low)
    return select((shared > 0) & (one > 0) & (other > 0), shared / (one + other - shared), 0)


@lowers("NonMaxSuppression")
def suppress(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    images, classes, count = scores.shape
    node.check_equal(boxes.shape, [images, count, 4])
    limit = minimum(maximum(node.integers(most, [0], 1)[0], 0), count)

    def threshold(given: Tensor | None, default: float) -> Tensor:
        return filled([1], np.float32, default) if given is None or given.is_empty else given.reshape([1])

    def line(row: Expr, corners: Array, values: Array, allowed: Array, least: Array, order: Array, kept: Array) -> None:
        image, kind = position_of(row, values.shape[:2])
        heap = _Heap(order, row, values.shape[2], lambda a, b: _order(values[image, kind, b], values[image, kind, a]))

        def step(taken: Expr, found: Expr, _: Expr) -> list[Expr]:
            box = heap.pop(taken)
            score = values[image, kind, box]

            def against(other: Expr, free: list[Expr]) -> list[Expr]:
                share = _overlap(corners, image, box, kept[row, other].astype(INDEX), center_point_box)
                return [free[0] & ~(share > allowed[0,])]

            (free,) = fold(0, found, 1, [(score > least[0,]) | (least_score is None)], against)
            kept[row, found] = select(free, box, -1)
            return [taken + 1, select(free, found + 1, found), ~(score < least[0,])]

        heap.build()
        start = [index(0), index(0), constant(True, bool)]
        while_(start, lambda taken, found, going: going & (taken < heap.size) & (found < kept.shape[1]), step)

    inputs = [boxes, scores, threshold(overlap, 0), threshold(least_score, -np.inf)]
    states = [empty([images * classes, count], np.int32), filled([images * classes, limit], np.int32, -1)]
    kept = in_rows(node.graph, images * classes, inputs, states, line)[1]
    offsets, total = _flagged(node, generate(kept.shape, bool, lambda at: kept[at] >= 0))

    def element(at: list[Expr]) -> Expr:
        image, kind, place = position_of(offsets[at[0],].astype(INDEX), [images, classes, limit])
        box = kept[image * classes + kind, place].astype(INDEX)
        return select(at[1].equals(0), image, select(at[1].equals(1), kind, box)).astype(np.int64)

    return node.generate(node.shape([total, 3]), element)
