"""Ops that read a tensor between its elements, at points that another tensor gives."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, maximum, minimum, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import accumulator, as_float, cast, check_elements, over, where, widened
from qpipe_passes.lower.onnx.indexing import OUT_OF_RANGE
from qpipe_passes.lower.onnx.movement import mirrored
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.sizes import clamped, every, inside
from qpipe_passes.lower.tensor import Tensor

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def as_position(point: Expr) -> Expr:
    """Of a whole number, however large."""
    position: Expr = minimum(maximum(point, -(2.0**29)), 2.0**29).astype(np.int32).astype(INDEX)
    return position


def tap_weight(distance: Expr, mode: str, a: float = -0.75) -> Expr:
    x = abs(distance)
    if mode == "linear":
        return select(x > 1, 0, 1.0 - x)
    near, far = (x * (a + 2) - (a + 3)) * x * x + 1.0, ((x * a - 5 * a) * x + 8 * a) * x - 4 * a
    return select(x <= 1, near, select(x >= 2, 0, far))


def interpolated(
    x: Tensor,
    plane: Sequence[Index],
    points: Sequence[Expr],
    mode: str = "linear",
    padding: str = "zeros",
    corners: int = 0,
) -> Expr:
    """The value at a point of one plane of `x`."""
    firsts = [maths.rounded(point) if mode == "nearest" else point.floor() - (TAPS[mode] / 2 - 1) for point in points]
    lengths = x.shape[len(plane) :]

    def read(taps: Sequence[Index]) -> Expr:
        places = [as_position(first) + tap for first, tap in zip(firsts, taps, strict=True)]
        if padding == "reflection":
            places = [mirrored(place, length, not corners) for place, length in zip(places, lengths, strict=True)]
        within = padding != "zeros" or every(map(inside, places, lengths))
        return where(within, x[[*plane, *map(clamped, places, lengths)]], 0)

    if mode == "nearest":
        return read([0] * len(points))
    dtype = accumulator(x.dtype) if x.dtype.kind == "f" else np.dtype(np.float32)

    def step(taps: list[Index], total: Expr) -> list[Expr]:
        term = cast(read(taps), dtype)
        for point, first, tap in zip(points, firsts, taps, strict=True):
            term = term * cast(tap_weight(point - first - as_float(tap, point.dtype), mode), dtype)
        return [total + term]

    return over([TAPS[mode]] * len(points), [constant(0, dtype)], step)[0]


@lowers("GridSample")
def grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    rank = x.rank - 2
    node.check_equal([grid.shape[0], grid.shape[-1]], [x.shape[0], rank])

    def element(at: list[Expr]) -> Expr:
        points = []
        for axis, length in enumerate(x.shape[2:]):
            share = widened(grid[[at[0], *at[2:], rank - 1 - axis]]) + 1.0
            size = as_float(length, share.dtype)
            points.append(share * 0.5 * (size - 1.0) if align_corners else (share * size - 1.0) * 0.5)
        return cast(interpolated(x, at[:2], points, mode, padding_mode, align_corners), x.dtype)

    return node.read_from(x, node.shape([*x.shape[:2], *grid.shape[1:-1]]), element)


@lowers("RoiAlign")
def region_pool(
    node: Node,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """`max` takes the largest of the weighted corners, as ONNX's reference and ONNX Runtime do."""
    node.check_equal(boxes.shape, [images.shape[0], 4])
    check_elements(node, images, lambda each, _: inside(each.astype(INDEX), x.shape[0]), OUT_OF_RANGE)
    centred, dtype = coordinate_transformation_mode == "half_pixel", accumulator(x.dtype)

    def element(at: list[Expr]) -> Expr:
        starts, widths, counts = [], [], []
        for cell, column, cells in ((at[2], 1, output_height), (at[3], 0, output_width)):
            low, high = (widened(boxes[at[0], n]) * spatial_scale - 0.5 * centred for n in (column, column + 2))
            widths.append((high - low if centred else maximum(high - low, 1.0)) / cells)
            starts.append(low + as_float(cell, dtype) * widths[-1])
            counts.append(sampling_ratio if sampling_ratio > 0 else maximum(as_position(widths[-1].ceil()), 0))
        plane = [clamped(images[at[0],].astype(INDEX), x.shape[0]), at[1]]

        def step(sample: list[Index], total: Expr) -> list[Expr]:
            terms, within = [(plane, constant(1, dtype))], []
            for number, start, width, count, length in zip(sample, starts, widths, counts, x.shape[2:], strict=True):
                point = start + (as_float(number, dtype) + 0.5) * width / as_float(count, dtype)
                within += [point >= -1, point <= as_float(length, dtype)]
                point = minimum(maximum(point, 0.0), as_float(length - 1, dtype))
                low, rest = as_position(point.floor()), point - point.floor()
                sides = [(clamped(low, length), 1.0 - rest), (clamped(low + 1, length), rest)]
                terms = [([*where_, place], weight * share) for where_, weight in terms for place, share in sides]
            for position, weight in terms:
                term = where(every(within), widened(x[position]) * weight, 0)
                total = total + term if mode == "avg" else maximum(total, term)
            return [total]

        (total,) = over(counts, [constant(0 if mode == "avg" else -np.inf, dtype)], step)
        samples = as_float(counts[0] * counts[1], dtype)
        return cast(select(samples > 0, total / samples if mode == "avg" else total, 0), x.dtype)

    return node.read_from(x, node.shape([boxes.shape[0], x.shape[1], output_height, output_width]), element)
