"""Spells DFT and STFT as a product with a basis of cosines and sines, and MelWeightMatrix as arithmetic."""

import math

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import FLOAT, INT64, FormError, Spelling, Writer, dtype_of, ints, wide, wide_type

MAX_BASIS = 2**26
"""The most samples times frequencies, where the model fixes both."""
# Exporters write a phase as Atan(imaginary / real), with tests of the signs. With a sine of exactly 0, a flat frame
# would give 0 / 0, and a negative mean -pi where PyTorch has pi. This one is below the rounding error of any type.
_NO_SINE = -1e-20
_ONE, _TWO = np.int64(1), np.int64(2)


def _scalar(w: Writer, value: ir.Value) -> ir.Value:
    return w.reshape(w.cast(value, INT64))


def _half(w: Writer, length: ir.Value) -> ir.Value:
    return w.op("Add", w.op("Div", length, _TWO), _ONE)


def _transform(w: Writer, source: ir.Value, x: ir.Value, length: ir.Value, inverse: bool, onesided: bool) -> ir.Value:
    """Along the last axis but one of `x`, whose last holds the real part, and the imaginary one if there is one."""
    dtype, to_real = wide_type(source), inverse and onesided
    x = w.op("Slice", x, ints(0), w.shape(_half(w, length) if to_real else length), ints(-2))
    rows, parts = w.size(x, -2), w.size(x, -1)
    columns = _half(w, length) if onesided and not inverse else length
    row = w.unsqueeze(w.count_to(rows), 1, 2, 3)
    steps = w.op("Mod", w.op("Mul", row, w.unsqueeze(w.count_to(columns), 1)), length)  # Exact, however long.
    turn = w.op("Div", wide(source, 2 * math.pi if inverse else -2 * math.pi), w.cast(length, dtype))
    angles = w.op("Mul", w.cast(steps, dtype), turn)

    def on_real_axis(value: ir.Value) -> ir.Value:
        return w.op("Equal", w.op("Mod", w.op("Mul", value, _TWO), length), np.int64(0))

    cos, sin = w.op("Cos", angles), w.op("Where", on_real_axis(steps), wide(source, _NO_SINE), w.op("Sin", angles))
    of_real, of_imaginary = (cos, sin), (w.op("Neg", sin), cos)
    width = 1 if to_real else 2
    basis = w.op("Concat", *(w.op("Concat", *each[:width], axis=3) for each in (of_real, of_imaginary)), axis=1)
    basis = w.op("Slice", basis, ints(0), w.shape(parts), ints(1))
    if to_real:  # A frequency also stands for its conjugate, unless it is its own.
        basis = w.op("Mul", basis, w.op("Where", on_real_axis(row), wide(source, 1), wide(source, 2)))
    if inverse:
        basis = w.op("Div", basis, w.cast(length, dtype))
    outer, depth = w.op("Shape", x, end=-2), w.op("Mul", rows, parts)
    matrix = w.reshape(basis, depth, w.op("Mul", columns, np.int64(width)))
    w.give_name(product := w.op("MatMul", w.reshape(x, outer, depth), matrix))
    return w.cast(w.reshape(product, outer, columns, width), dtype_of(source))


def _check_size(rows: object, length: float | None) -> None:
    if isinstance(rows, int) and rows * (length or rows) > MAX_BASIS:
        raise FormError(f"a length of {int(length or rows):,}", "Transform shorter frames, or do it outside the model.")


def _around(w: Writer, shape: ir.Value, rank: int, axis: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Three sizes: of the axes before `axis`, of that one, and of those after it. Also a flag for each axis."""
    sides = [w.op(side, np.arange(rank), axis) for side in ("Less", "Equal", "Greater")]
    sizes = (w.op("ReduceProd", w.op("Where", side, shape, np.int64(1))) for side in sides)
    return w.op("Concat", *sizes, axis=0), sides[1]


def _dft(w: Writer, source: ir.Value, length: ir.Value | None = None, axis: ir.Value | None = None) -> None:
    inverse, onesided, rank = bool(w.attribute("inverse")), bool(w.attribute("onesided")), len(dims(source))
    fixed = -2 if axis is None else graphs.scalar(axis)
    x, shape = w.cast(source, wide_type(source)), w.op("Shape", source, end=-1)

    def along(x: ir.Value, axis: int, rank: int) -> ir.Value:
        size = w.size(x, axis)
        whole = w.op("Mul", w.op("Sub", size, _ONE), _TWO) if inverse and onesided else size
        order = [*(each for each in range(rank - 1) if each != axis), axis, rank - 1]
        result = _transform(
            w, source, w.transpose(x, order), _scalar(w, length) if length else whole, inverse, onesided
        )
        return w.transpose(result, np.argsort(order).tolist())

    if fixed is not None:
        place = range(rank)[int(fixed)]
        _check_size(dims(source)[:-1][place], graphs.scalar(length))
        w.replace(along(x, place, rank))
        return
    # The axes on each side of one that is chosen at run time are merged.
    assert axis is not None
    sizes, chosen = _around(w, shape, rank - 1, w.op("Mod", _scalar(w, axis), np.int64(rank)))
    result = along(w.reshape(x, sizes, w.size(x, -1)), 1, 4)
    w.replace(w.reshape(result, w.op("Where", chosen, w.size(result, 1), shape), w.size(result, -1)))


def _stft(
    w: Writer, signal: ir.Value, step: ir.Value, window: ir.Value | None = None, length: ir.Value | None = None
) -> None:
    x = w.cast(signal, wide_type(signal))
    x = w.unsqueeze(x, 2) if len(dims(signal)) == 2 else x
    fixed = dims(window)[0] if window else graphs.scalar(length)
    _check_size(int(fixed) if isinstance(fixed, float) else fixed, None)
    size = _scalar(w, length) if length else w.size(window, 0) if window else w.size(x, 1)
    starts = w.op("Range", np.int64(0), w.op("Add", w.op("Sub", w.size(x, 1), size), _ONE), _scalar(w, step))
    frames = w.op("Gather", x, w.op("Add", w.unsqueeze(starts, 1), w.count_to(size)), axis=1)
    if window is not None:
        frames = w.op("Mul", frames, w.unsqueeze(w.cast(window, wide_type(signal)), 1))
    w.replace(_transform(w, signal, frames, size, False, bool(w.attribute("onesided", 1))))


def _mel_matrix(w: Writer, bands: ir.Value, length: ir.Value, rate: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Triangles between whole bins, whose corners lie evenly on the mel scale."""
    # A corner is the floor of a power, so float64 decides it wherever that costs nothing at run time.
    real = np.float64 if all(each.const_value is not None for each in (bands, length, rate, low, high)) else np.float32
    dtype, one = ir.DataType.from_numpy(np.dtype(real)), np.ones((), real)
    points, length = w.op("Add", _scalar(w, bands), _TWO), _scalar(w, length)
    low, high = (w.op("Add", w.op("Div", w.cast(edge, dtype), real(700)), one) for edge in (low, high))
    shares = w.op("Div", w.cast(w.count_to(points), dtype), w.cast(points, dtype))
    hertz = w.op("Mul", w.op("Sub", w.op("Mul", low, w.op("Pow", w.op("Div", high, low), shares)), one), real(700))
    corners = w.op("Div", w.op("Mul", hertz, w.cast(w.op("Add", length, _ONE), dtype)), w.cast(rate, dtype))
    result_type = w.attribute("output_datatype", FLOAT)
    dtype = ir.DataType.DOUBLE if result_type == ir.DataType.DOUBLE else ir.DataType.FLOAT
    corners, one = w.cast(w.op("Floor", corners), dtype), np.ones((), dtype.numpy())
    left, centre, right = (
        w.op("Slice", corners, ints(start), ints(end)) for start, end in ((0, -2), (1, -1), (2, 2**62))
    )
    bins = w.unsqueeze(w.cast(w.count_to(_half(w, length)), dtype), 1)
    rising = w.op("Div", w.op("Sub", bins, left), w.op("Max", w.op("Sub", centre, left), one))
    falling = w.op("Div", w.op("Sub", right, bins), w.op("Max", w.op("Sub", right, centre), one))
    sides = w.op("Max", w.op("Where", w.op("Less", bins, centre), rising, falling), np.zeros_like(one))
    w.finish("Cast", w.op("Where", w.op("Equal", bins, centre), one, sides), to=result_type)


SPELLINGS: dict[str, Spelling] = {"DFT": _dft, "MelWeightMatrix": _mel_matrix, "STFT": _stft}
