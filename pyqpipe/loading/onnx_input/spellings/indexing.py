"""Spells the rarer ops that pick or place elements by their positions."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import INT64, FormError, Spelling, Writer, dtype_of, ints, like, wide, wide_type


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


SPELLINGS: dict[str, Spelling] = {
    "AffineGrid": _affine_grid,
    "Range": _range,
    "MaxRoiPool": _max_roi_pool,
    "Scatter": _scatter,
    "TensorScatter": _tensor_scatter,
}
