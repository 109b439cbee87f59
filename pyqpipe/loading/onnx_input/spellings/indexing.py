"""Spells the rarer ops that pick or place elements by their positions."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import (
    INT64,
    FormError,
    Maybe,
    Spelling,
    Writer,
    dtype_of,
    ints,
    like,
    wide,
    wide_type,
)


def _tensor_scatter(w: Writer, cache: ir.Value, update: ir.Value, starts: ir.Value | None = None) -> None:
    rank, mode = len(dims(cache)), w.attribute("mode", "linear")
    axis = range(rank)[w.attribute("axis", -2)]
    if mode not in ("linear", "circular") or axis == 0:
        raise FormError(f"mode={mode!r} on axis {axis}", "Export the model again.")
    places = w.unsqueeze(w.count_to(w.size(update, axis)), *(each for each in range(rank) if each != axis))
    places = w.sum(places, starts and w.unsqueeze(starts, *range(1, rank)))
    if mode == "circular":
        places = w.op("Mod", places, w.size(cache, axis))
    w.finish("ScatterElements", cache, w.op("Expand", places, w.op("Shape", update)), update, axis=axis)


def _scatter(w: Writer, data: ir.Value, indices: ir.Value, updates: ir.Value) -> None:
    w.finish("ScatterElements", data, indices, updates, axis=w.attribute("axis", 0))


def _max_roi_pool(w: Writer, x: ir.Value, regions: ir.Value) -> None:
    """A bin is a mask along each axis, so the width is pooled and then the height. An empty bin gives 0."""
    image, *corners = w.several(5, "Split", w.to_float(regions), axis=1, num_outputs=5)
    scaled = (w.op("Mul", each, np.float32(w.attribute("spatial_scale", 1.0))) for each in corners)
    left, top, right, bottom = (
        w.op("Mul", w.op("Sign", each), w.op("Floor", w.op("Add", w.op("Abs", each), np.float32(0.5))))
        for each in scaled
    )
    rows, columns = w.attribute("pooled_shape")
    pooled = w.op("Gather", x, w.cast(w.op("Squeeze", image, ints(1)), INT64))
    for axis, bins, first, last in ((3, columns, left, right), (2, rows, top, bottom)):
        length = w.op("Max", w.op("Add", w.op("Sub", last, first), np.float32(1)), np.float32(1))
        step, counts = w.op("Div", length, np.float32(bins)), np.arange(bins, dtype=np.float32)
        start = w.unsqueeze(w.op("Add", first, w.op("Floor", w.op("Mul", step, counts))), 1, 2, 4)
        end = w.unsqueeze(w.op("Add", first, w.op("Ceil", w.op("Mul", step, counts + 1))), 1, 2, 4)
        places = w.to_float(w.count_to(w.size(x, axis)))
        inside = w.op("And", w.op("GreaterOrEqual", places, start), w.op("Less", places, end))
        candidates = w.op("Where", inside, w.unsqueeze(pooled, 3), like(x, -np.inf))
        pooled = w.transpose(w.op("ReduceMax", candidates, ints(4), keepdims=0), [0, 1, 3, 2])
    w.finish("Where", w.op("Equal", pooled, like(x, -np.inf)), like(x, 0), pooled)


def _range(w: Writer, *bounds: ir.Value) -> None:
    """ONNX Runtime also takes lists of one number, and exporters rely on that."""
    if any(dims(bound) for bound in bounds):
        w.finish("Range", *(w.op("Reshape", bound, ints()) for bound in bounds), **w.other_attributes())


def _affine_grid(w: Writer, theta: ir.Value, size: ir.Value) -> None:
    """ONNX's own function body loses the rank where the batch is free."""
    count = next((n - less for n, less in ((dims(size)[0], 2), (dims(theta)[1], 0)) if isinstance(n, int)), None)
    if count is None:
        raise FormError("a number of axes that is not fixed", "Fix it with --shape.")
    dtype, one, aligned = wide_type(theta), wide(theta, 1), w.attribute("align_corners")
    matrix, sizes = w.cast(theta, dtype), w.op("Slice", size, ints(2), ints(2 + count))
    lines = []
    for axis in range(count):
        length = w.op("Gather", sizes, np.int64(axis))
        doubled, length = w.op("Mul", w.cast(w.count_to(length), dtype), wide(theta, 2)), w.cast(length, dtype)
        if aligned:
            line = w.op("Div", doubled, w.op("Max", w.op("Sub", length, one), one))
        else:
            line = w.op("Div", w.op("Add", doubled, one), length)
        lines.append(w.unsqueeze(w.op("Sub", line, one), *range(1, count - axis + 1)))
    *columns, grid = (
        w.unsqueeze(w.op("Gather", matrix, np.int64(n), axis=2), *range(1, count + 1)) for n in range(count + 1)
    )
    for line, column in zip(reversed(lines), columns, strict=True):
        grid = w.op("Add", grid, w.op("Mul", line, column))
    w.finish("Cast", grid, to=int(dtype_of(theta)))


def look_up(w: Writer, table: ir.Value, places: ir.Value) -> ir.Value:
    """Rows of a table that must stay exact. A Gather would mark it as an embedding, which recipes compress."""
    return w.op("GatherND", table, w.unsqueeze(w.cast(places, INT64), -1))


def _rotary_embedding(w: Writer, x: ir.Value, cos: ir.Value, sin: ir.Value, places: Maybe = None) -> None:
    """ONNX's function body does the rest."""
    if places is not None:
        w.finish("RotaryEmbedding", x, look_up(w, cos, places), look_up(w, sin, places), **w.other_attributes())


def _causal_conv(w: Writer, x: ir.Value, weight: ir.Value, bias: Maybe = None, past: Maybe = None) -> None:
    """For a free number of channels. ONNX's function body needs that for the groups of a Conv."""
    if isinstance(dims(x)[1], int):
        return
    dtype, length, step = wide_type(x), w.size(x, 2), np.int64(w.attribute("dilation", 1))
    taps = w.op("Mul", w.count_to(w.size(weight, 2)), step)
    history = w.op("Mul", w.op("Sub", w.size(weight, 2), np.int64(1)), step)
    padded = w.op("Concat", past or w.op("Expand", like(x, 0), w.shape(w.op("Shape", x, end=2), history)), x, axis=2)
    windows = w.op("Gather", w.cast(padded, dtype), w.op("Add", w.unsqueeze(w.count_to(length), 1), taps), axis=2)
    y = w.op("ReduceSum", w.op("Mul", windows, w.cast(weight, dtype)), ints(3), keepdims=0)
    y = w.sum(y, bias and w.unsqueeze(w.cast(bias, dtype), 1))
    if {"none": False, "silu": True, "swish": True}[w.attribute("activation", "none")]:
        y = w.op("Mul", y, w.op("Sigmoid", y))
    w.replace(w.cast(y, dtype_of(x)), w.op("Slice", padded, w.shape(length), ints(2**62), ints(2)))


SPELLINGS: dict[str, Spelling] = {
    "AffineGrid": _affine_grid,
    "CausalConvWithState": _causal_conv,
    "Range": _range,
    "RotaryEmbedding": _rotary_embedding,
    "MaxRoiPool": _max_roi_pool,
    "Scatter": _scatter,
    "TensorScatter": _tensor_scatter,
}
