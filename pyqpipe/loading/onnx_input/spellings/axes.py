"""Spells the ops whose axes are chosen at run time with fixed axes and computed sizes."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import INT64, FormError, Maybe, Spelling, Writer, ints

_ONE = np.int64(1)
_END = np.iinfo(np.int64).max


def _is_computed(value: Maybe) -> bool:
    return value is not None and value.const_value is None


def _count(axes: ir.Value) -> int:
    if not isinstance(count := (*dims(axes), 1)[0], int):
        raise FormError(
            "a number of axes that is not fixed, so that its rank depends on the data", "Fix it with --shape."
        )
    return count


def _checked(w: Writer, axes: ir.Value, rank: int) -> ir.Value:
    """Counted from the front. One out of range is an error."""
    return w.op("Gather", np.arange(rank), w.op("Reshape", axes, ints(-1)))


def _flags(w: Writer, axes: ir.Value, rank: int) -> ir.Value:
    """For each axis, whether it is among `axes`."""
    matches = w.cast(w.op("Equal", w.unsqueeze(_checked(w, axes, rank), 1), np.arange(rank)), INT64)
    return w.op("Greater", w.op("ReduceSum", matches, ints(0), keepdims=0), np.int64(0))


def _others_so_far(w: Writer, flags: ir.Value) -> ir.Value:
    return w.op("CumSum", w.cast(w.op("Not", flags), INT64), np.int64(0))


def _without(w: Writer, x: ir.Value, flags: ir.Value, rank: int) -> ir.Value:
    """`x` less the flagged axes, which leaves `rank`."""
    if rank == 0:
        return w.reshape(x)
    passed = w.cast(w.op("LessOrEqual", _others_so_far(w, flags), np.arange(rank)[:, None]), INT64)
    return w.reshape(x, w.op("Gather", w.op("Shape", x), w.op("ReduceSum", passed, ints(1), keepdims=0)))


def _reduce(w: Writer, x: ir.Value, axes: Maybe = None) -> None:
    """Each axis becomes two, of which one has size 1, and the second of each pair is reduced."""
    if axes is None or not _is_computed(axes):
        return
    if dims(axes) == (0,) or not (rank := len(dims(x))):
        w.finish(w.node.op_type, x, ints(), **w.other_attributes())
        return
    flags, shape = _flags(w, axes, rank), w.op("Shape", x)
    if not w.attribute("noop_with_empty_axes"):
        flags = w.op("Or", flags, w.op("Equal", w.op("Size", axes), np.int64(0)))
    pairs = (w.unsqueeze(w.op("Where", flags, *choice), 1) for choice in ((_ONE, shape), (shape, _ONE)))
    parted = w.reshape(x, w.op("Concat", *pairs, axis=1))
    w.give_name(result := w.op(w.node.op_type, parted, np.arange(1, 2 * rank, 2), keepdims=0))
    w.replace(result if w.attribute("keepdims", 1) else _without(w, result, flags, rank - _count(axes)))


def _squeeze(w: Writer, x: ir.Value, axes: Maybe = None) -> None:
    if axes is not None and _is_computed(axes) and (count := _count(axes)):
        w.replace(_without(w, x, _flags(w, axes, len(dims(x))), len(dims(x)) - count))


def _unsqueeze(w: Writer, x: ir.Value, axes: ir.Value) -> None:
    if _is_computed(axes):
        flags = _flags(w, axes, len(dims(x)) + _count(axes))
        sizes = w.op("Gather", w.shape(1, w.op("Shape", x)), _others_so_far(w, flags))
        w.replace(w.reshape(x, w.op("Where", flags, _ONE, sizes)))


def around(w: Writer, shape: ir.Value, rank: int, axis: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Three sizes: of the axes before `axis`, of that one, and of those after it. Also a flag for each axis."""
    chosen = _checked(w, axis, rank)
    sides = [w.op(side, np.arange(rank), chosen) for side in ("Less", "Equal", "Greater")]
    return w.op("Concat", *(w.op("ReduceProd", w.op("Where", side, shape, _ONE)) for side in sides), axis=0), sides[1]


def _accumulate(w: Writer, x: ir.Value, axis: ir.Value) -> None:
    if _is_computed(axis):
        shape = w.op("Shape", x)
        merged = w.reshape(x, around(w, shape, len(dims(x)), axis)[0])
        w.give_name(result := w.op(w.node.op_type, merged, _ONE, **w.other_attributes()))
        w.replace(w.reshape(result, shape))


def _for_all_axes(w: Writer, rank: int, places: ir.Value, values: ir.Value, default: int) -> ir.Value:
    return w.op("ScatterElements", np.full(rank, default), places, w.cast(values, INT64))


def _slice(w: Writer, x: ir.Value, starts: ir.Value, ends: ir.Value, axes: Maybe = None, steps: Maybe = None) -> None:
    if axes is not None and _is_computed(axes):
        rank = len(dims(x))
        places = _checked(w, axes, rank)
        starts, ends = _for_all_axes(w, rank, places, starts, 0), _for_all_axes(w, rank, places, ends, _END)
        w.finish("Slice", x, starts, ends, np.arange(rank), steps and _for_all_axes(w, rank, places, steps, 1))


def _pad(w: Writer, x: ir.Value, pads: ir.Value, fill: Maybe = None, axes: Maybe = None) -> None:
    if axes is not None and _is_computed(axes):
        rank = len(dims(x))
        places = _checked(w, axes, rank)
        places = w.op("Concat", places, w.op("Add", places, np.int64(rank)), axis=0)
        w.finish("Pad", x, _for_all_axes(w, 2 * rank, places, pads, 0), fill, **w.other_attributes())


def _split(w: Writer, x: ir.Value, sizes: Maybe = None) -> None:
    """ONNX's inference gives the parts no rank unless it knows their sizes."""
    if sizes is None or w.node.outputs[0].shape is not None:
        return
    axis, count = range(len(dims(x)))[w.attribute("axis", 0)], len(w.node.outputs)
    lengths = [w.op("Gather", sizes, ints(index)) for index in range(count)]
    starts = [w.constant(ints(0))]
    for length in lengths[:-1]:
        starts.append(w.op("Add", starts[-1], length))
    parts = (
        w.op("Slice", x, start, end, ints(axis))
        for start, end in zip(starts, [*starts[1:], w.constant(ints(_END))], strict=True)
    )
    # The reshapes refuse sizes that do not add up.
    before, after = w.op("Shape", x, end=axis), w.op("Shape", x, start=axis + 1)
    w.replace(*(w.reshape(part, before, length, after) for part, length in zip(parts, lengths, strict=True)))


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
SPELLINGS: dict[str, Spelling] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    **dict.fromkeys(("CumProd", "CumSum"), _accumulate),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
