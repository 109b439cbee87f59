"""Resize, one axis at a time. Points are computed in float32, as ONNX Runtime does, so that ties fall alike."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qpipe_dialect.errors import Error
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, fma, maximum, minimum, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import accumulator, as_float, cast, converted, over, where
from qpipe_passes.lower.onnx.known import Constant
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.sampling import TAPS, as_position, tap_weight
from qpipe_passes.lower.onnx.sizes import clamped, either, equal, every, inside, with_axis
from qpipe_passes.lower.tensor import Tensor, generate

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _quotient(first: Expr, second: Expr) -> Expr:
    """Vulkan's division may miss a whole result by a little, which a floor would make a lot."""
    rough = first / second
    return rough + fma(-rough, second, first) / second


@dataclass(frozen=True)
class _Axis:
    number: int
    length: Index
    count: Index  # of the result
    scale: Expr
    crop: tuple[Expr, Expr] | None

    def point(self, position: Index, mode: str) -> Expr:
        """Where in the input an element of the result lies."""
        x, length, count = as_float(position), as_float(self.length), as_float(self.count)
        if self.crop:
            low, high = self.crop
            spread = low * (length - 1.0) + _quotient(x * (high - low) * (length - 1.0), count - 1.0)
            return select(count > 1, spread, (low + high) * 0.5 * (length - 1.0))
        if mode == "align_corners":
            return select(count > 1, _quotient(x * (length - 1.0), count - 1.0), 0)
        if mode == "asymmetric":
            return _quotient(x, self.scale)
        centre = _quotient(x + 0.5, self.scale)
        if mode == "half_pixel_symmetric":
            return length * 0.5 * (1.0 - _quotient(count, self.scale * length)) + centre - 0.5
        return select(count > 1, centre - 0.5, 0) if mode == "pytorch_half_pixel" else centre - 0.5

    def is_inside(self, position: Index) -> Expr:
        point = self.point(position, "tf_crop_and_resize")
        return (point >= 0) & (point <= as_float(self.length - 1))


def _scaled(length: Index, scale: Expr | float) -> Index:
    if isinstance(scale, float) and scale.is_integer():
        return length * int(scale)
    if isinstance(scale, float) and isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    return (as_float(length) * scale).floor().astype(np.int32).astype(INDEX)


def _counts_and_scales(
    node: Node, lengths: Sequence[Index], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> tuple[list[Index], list[Expr | float]]:
    if sizes is None or sizes.is_empty:
        if scales is None or scales.is_empty:
            raise Error(f"{node} has neither scales nor sizes. Export the model again.")
        fixed = scales.array.tolist() if isinstance(scales, Constant) else None
        factors = fixed or node.elements(node.of_length(scales, len(lengths)))
        node.check(every(factor > 0 for factor in factors), "has a scale that is not positive")
        return list(map(_scaled, lengths, factors)), list(factors)
    counts = node.integers(sizes, length=len(lengths))
    ratios: list[Expr | float] = [
        1.0 if equal(count, length) is True else as_float(count) / as_float(length)
        for count, length in zip(counts, lengths, strict=True)
    ]
    if policy == "stretch":
        return counts, ratios
    ratio = functools.reduce(minimum if policy == "not_larger" else maximum, ratios)
    return [(as_float(length) * ratio + 0.5).floor().astype(np.int32).astype(INDEX) for length in lengths], [
        ratio
    ] * len(counts)


def _nearest(point: Expr, mode: str) -> Expr:
    low = point.floor()
    goes_up = {"floor": point < low, "ceil": point > low, "round_prefer_floor": point - low > 0.5}
    return select(goes_up.get(mode, point - low >= 0.5), low + 1.0, low)


def _picked(x: Tensor, axes: Sequence[_Axis], shape: Sequence[Index], coordinates: str, mode: str) -> Tensor:
    def table(axis: _Axis) -> Tensor:
        def place(at: list[Expr]) -> Expr:
            return as_position(_nearest(axis.point(at[0], coordinates), mode)).astype(np.int32)

        return generate([axis.count], np.int32, place)

    tables = {axis.number: table(axis) for axis in axes}

    def element(at: list[Expr]) -> Expr:
        return x[[clamped(tables[n][a,].astype(INDEX), x.shape[n]) if n in tables else a for n, a in enumerate(at)]]

    return generate(shape, x.dtype, element)


def _blended(x: Tensor, axis: _Axis, coordinates: str, mode: str, a: float, excludes: int, antialias: int) -> Tensor:
    """With `antialias`, the filter is widened by as much as the axis shrinks."""
    shrink = minimum(axis.scale, 1.0) if antialias else 1.0
    half: Index = as_position((TAPS[mode] / 2 / shrink).ceil()) if isinstance(shrink, Expr) else TAPS[mode] // 2

    def element(at: list[Expr]) -> Expr:
        point = axis.point(at[axis.number], coordinates)
        first = as_position(point.floor()) - half + 1

        def step(tap: list[Index], total: Expr, weights: Expr) -> list[Expr]:
            place = first + tap[0]
            weight = tap_weight((point - as_float(place)) * shrink, mode, a)
            weight = cast(where(not excludes or inside(place, axis.length), weight, 0), x.dtype)
            value = x[with_axis(at, axis.number, clamped(place, axis.length))]
            return [total + select(weight.equals(0), 0, value * weight), weights + weight]

        total, weights = over([half * 2], [constant(0, x.dtype)] * 2, step)
        return total / weights if excludes or antialias else total

    return generate(with_axis(x.shape, axis.number, axis.count), x.dtype, element)


@lowers("Resize")
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Tensor:
    numbers, coordinates = [axis % x.rank for axis in axes or range(x.rank)], coordinate_transformation_mode
    counts, factors = _counts_and_scales(node, [x.shape[n] for n in numbers], scales, sizes, keep_aspect_ratio_policy)
    shape = node.sized([dict(zip(numbers, counts, strict=True)).get(n, size) for n, size in enumerate(x.shape)])
    node.check(every(either(x.shape[n] > 0, equal(shape[n], 0)) for n in numbers), "enlarges an empty axis")
    crops: Sequence[tuple[Expr, Expr] | None] = [None] * len(numbers)
    if coordinates == "tf_crop_and_resize":
        if roi is None or roi.is_empty:
            raise Error(f"{node} crops, but has no region. Export the model again.")
        ends = node.elements(converted(node.of_length(roi, 2 * len(numbers)), np.float32))
        crops = list(zip(ends[: len(numbers)], ends[len(numbers) :], strict=True))
    is_stretched = sizes is not None and not sizes.is_empty and keep_aspect_ratio_policy == "stretch"
    changed = [
        _Axis(n, x.shape[n], shape[n], factor if isinstance(factor, Expr) else constant(factor, np.float32), crop)
        for n, factor, crop in zip(numbers, factors, crops, strict=True)
        if crop or not (factor == 1 or (is_stretched and equal(x.shape[n], shape[n]) is True))
    ]
    if mode == "nearest":
        result = _picked(x, changed, shape, coordinates, nearest_mode)
    else:
        result = converted(x, accumulator(x.dtype) if x.dtype.kind == "f" else np.float32)
        for axis in reversed(changed):
            result = _blended(result, axis, coordinates, mode, cubic_coeff_a, exclude_outside, antialias)

    def finished(at: list[Expr]) -> Expr:
        value = where(
            every(axis.is_inside(at[axis.number]) for axis in changed if axis.crop), result[at], extrapolation_value
        )
        if value.dtype.kind == "f" and x.dtype.kind != "f":
            limits = np.iinfo(x.dtype)
            value = minimum(maximum(maths.rounded(value), limits.min), limits.max)
        return cast(value, x.dtype)

    return result if result.dtype == x.dtype and not any(crops) else generate(shape, x.dtype, finished)
