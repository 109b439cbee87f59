"""Ops that move elements by a rule that the elements have no part in."""

import itertools
from collections.abc import Sequence
from typing import Literal

from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, minimum, select
from qpipe_passes.lower.onnx.general import check_elements, is_column, where
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.shapes import axis_flags
from qpipe_passes.lower.onnx.sizes import choose, clamped, either, equal, every, from_end, inside, modulo, with_axis
from qpipe_passes.lower.tensor import Tensor, empty, generic, masked

_FAR = 1 << 40  # beyond every size. Exporters write the ends of int64, with which arithmetic would overflow.


def per_axis(axes: Sequence[Index], values: Sequence[Index], defaults: Sequence[Index]) -> list[Index]:
    """`values` at their axes, which may be computed, and the defaults elsewhere."""
    spread = list(defaults)
    for axis, value in zip(axes, values, strict=True):
        spread = [choose(equal(from_end(axis, len(spread)), number), value, old) for number, old in enumerate(spread)]
    return spread


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    result = empty([x.shape[axis] for axis in order], x.dtype)
    loops = [list(order).index(axis) for axis in range(x.rank)]
    return generic([(x, loops), (result, range(x.rank))], lambda element, _: element)


@lowers("Transpose", host=True)
def transpose(node: Node, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    if node.on_host:
        return node.generate(
            [x.shape[axis] for axis in order], lambda at: x[[at[order.index(n)] for n in range(x.rank)]]
        )
    return transposed(x, order)


def _cut(node: Node, x: Tensor, starts: Sequence[Index], steps: Sequence[Index], shape: Sequence[Index]) -> Tensor:
    is_apart = is_column(x, shape)
    if not node.on_host and not is_apart and all(step == 1 for step in steps):
        return x.part(starts, shape)

    def element(at: list[Expr]) -> Expr:
        places = map(masked, at) if is_apart else at
        return x[[a * step + start for a, step, start in zip(places, steps, starts, strict=True)]]

    return node.generate(shape, element)


def _span(size: Index, start: Index, end: Index, step: Index) -> tuple[Index, Index]:
    """A slice's first position and its length."""
    if start == 0 and step == 1 and isinstance(end, int) and end >= 2**31 - 1:
        return 0, size
    back = step < 0
    last = size - choose(back, 1, 0)
    first = minimum(maximum(from_end(start, size), 0), last)
    stop = minimum(maximum(from_end(end, size), choose(back, -1, 0)), last)
    stride = maximum(choose(back, 0 - step, step), 1)
    return maximum(first, 0), (maximum(choose(back, first - stop, stop - first), 0) + stride - 1) // stride


@lowers("Slice", host=True)
def cut(
    node: Node, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    lengths = (each.shape[0] for each in (starts, ends, axes, steps) if each is not None)
    count = next((length for length in lengths if isinstance(length, int)), None)
    firsts = node.integers(starts, length=count)
    count = len(firsts)
    chosen = node.integers(axes, range(count), count)
    axis_flags(node, chosen, x.rank)
    given = firsts, node.integers(ends, length=count), node.integers(steps, [1] * count, count)
    firsts, lasts, strides = (
        per_axis(chosen, [minimum(maximum(each, -_FAR), _FAR) for each in values], [default] * x.rank)
        for values, default in zip(given, (0, _FAR, 1), strict=True)
    )
    node.check(every(either(step < 0, step > 0) for step in strides), "has a step of 0")
    spans = list(map(_span, x.shape, firsts, lasts, strides))
    strides = [minimum(maximum(step, -(2**30)), 2**30) for step in strides]  # a GPU's positions have 32 bits
    return _cut(node, x, [first for first, _ in spans], strides, node.shape([length for _, length in spans]))


@lowers("Split", host=True)
def split(node: Node, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    axis, count = axis % x.rank, num_outputs or len(node.op.results)
    each = (x.shape[axis] + count - 1) // count
    lengths = node.integers(sizes, [*[each] * (count - 1), x.shape[axis] - each * (count - 1)], count)
    fits = [equal(sum(lengths), x.shape[axis]), *(length >= 0 for length in lengths)]
    node.check(every(fits), "has parts that do not add up to its input")
    starts, ones = itertools.accumulate(lengths, initial=0), [1] * x.rank
    return [
        _cut(node, x, with_axis([0] * x.rank, axis, start), ones, node.shape(with_axis(x.shape, axis, length), number))
        for number, (start, length) in enumerate(zip(starts, lengths, strict=False))
    ]


@lowers("Concat", host=True)
def concatenate(node: Node, *parts: Tensor, axis: int) -> Tensor:
    axis %= node.rank
    *starts, total = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    sizes = with_axis(parts[0].shape, axis, total)
    for part in parts[1:]:
        node.check_equal(with_axis(part.shape, axis, total), sizes)
    shape = node.shape(sizes)

    def element(at: list[Expr]) -> Expr:
        value = constant(0, node.dtype)
        for start, part in zip(starts, parts, strict=True):
            seen = part[with_axis(at, axis, clamped(at[axis] - start, part.shape[axis]))]
            value = select(at[axis] >= start, seen, value)
        return value

    if node.on_host:
        return node.generate(shape, element)
    whole = empty(shape, node.dtype)
    for start, part in zip(starts, parts, strict=True):
        whole = whole.with_part(with_axis([0] * node.rank, axis, start), part)
    return whole


@lowers("Tile", host=True)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = node.integers(repeats, length=x.rank)
    shape = node.sized([size * count for size, count in zip(x.shape, counts, strict=True)])
    periods = [None if count == 1 else maximum(size, 1) for size, count in zip(x.shape, counts, strict=True)]
    return node.generate(shape, lambda at: x[[a if n is None else a % n for a, n in zip(at, periods, strict=True)]])


def mirrored(position: Expr, size: Index, repeats_edge: bool) -> Expr:
    period = size * 2 if repeats_edge else size * 2 - 2
    position = modulo(position, period)
    return select(position < size, position, index(period) - position - int(repeats_edge))


@lowers("Pad", host=True)
def pad(
    node: Node,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    """Negative pads cut first, so that the other modes repeat only what is left."""
    chosen = node.integers(axes, range(x.rank), pads.shape[0] // 2 if isinstance(pads.shape[0], int) else None)
    axis_flags(node, chosen, x.rank)
    amounts = node.integers(pads, length=2 * len(chosen))
    before, after = (per_axis(chosen, half, [0] * x.rank) for half in (amounts[: len(chosen)], amounts[len(chosen) :]))
    shape = node.sized([size + a + b for size, a, b in zip(x.shape, before, after, strict=True)])
    left = [size + minimum(a, 0) + minimum(b, 0) for size, a, b in zip(x.shape, before, after, strict=True)]

    padded = [axis for axis in range(x.rank) if before[axis] != 0 or after[axis] != 0]

    def filler() -> Expr:
        return constant(0, x.dtype) if value is None or value.is_empty else value[[0] * value.rank]

    if mode != "constant":
        fits = (either(size > 0, equal(whole, 0)) for size, whole in zip(left, shape, strict=True))
        node.check(every(fits), "has nothing to repeat along an axis")
    elif not node.on_host and any(isinstance(left[axis], Expr) for axis in padded):
        # What is left may be empty, and a read from that would divide by its size.
        kept = x.part([-minimum(each, 0) for each in before], [maximum(size, 0) for size in left])
        # The mask ends IREE's search for equal sizes, as it does that for a slice's bounds.
        whole = node.generate(
            [masked(size, 63) if isinstance(size, Expr) else size for size in shape], lambda _: filler()
        )
        return whole.with_part([maximum(each, 0) for each in before], kept)

    def element(at: list[Expr]) -> Expr:
        position, within = list[Index](at), []
        for axis in padded:
            place: Index = at[axis] - maximum(before[axis], 0)
            within.append(inside(place, left[axis]))
            if mode in ("reflect", "wrap"):
                place = (
                    modulo(index(place), left[axis]) if mode == "wrap" else mirrored(index(place), left[axis], False)
                )
            position[axis] = clamped(clamped(place, left[axis]) - minimum(before[axis], 0), x.shape[axis])
        return where(mode != "constant" or every(within), x[position], filler())

    return node.generate(shape, element)


@lowers("Trilu")
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    (shift,) = (minimum(maximum(each, -(2**30)), 2**30) for each in node.integers(k, [0]))
    return node.generate(
        x.shape, lambda at: select(at[-1] - at[-2] >= shift if upper else at[-1] - at[-2] <= shift, x[at], 0)
    )


@lowers("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps = x.shape[time_axis]
    node.check_equal(lengths.shape, [x.shape[batch_axis]])
    check_elements(node, lengths, lambda each, _: inside(each.astype(INDEX), steps + 1), "has a length out of range")

    def element(at: list[Expr]) -> Expr:
        length, time = lengths[at[batch_axis],].astype(INDEX), at[time_axis]
        return x[with_axis(at, time_axis, clamped(select(time < length, length - 1 - time, time), steps))]

    return node.generate(x.shape, element)


@lowers("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, depth, height, width), side = x.shape, blocksize
    channels = depth // side**2
    node.check(equal(depth % side**2, 0), "has channels that its blocks do not divide")
    if mode == "DCR":
        moved = transposed(x.reshape([batch, side, side, channels, height, width]), (0, 3, 4, 1, 5, 2))
    else:
        moved = transposed(x.reshape([batch, channels, side, side, height, width]), (0, 1, 4, 2, 5, 3))
    return moved.reshape(node.shape([batch, channels, height * side, width * side]))


@lowers("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    node.check(every(equal(size % side, 0) for size in (height, width)), "has sizes that its blocks do not divide")
    blocks = x.reshape([batch, channels, height // side, side, width // side, side])
    moved = transposed(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return moved.reshape(node.shape([batch, channels * side**2, height // side, width // side]))
