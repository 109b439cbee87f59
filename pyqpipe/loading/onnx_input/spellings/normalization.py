"""Spells the normalizations in reductions and arithmetic. Half-precision statistics are kept in float32."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import forms, graphs
from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import FormError, Spelling, Writer, dtype_of, ints, wide, wide_type


def _moments(w: Writer, x: ir.Value, axes: np.ndarray) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, `x` less that, and the variance. The mean of squares less the squared mean would lose digits."""
    mean = w.op("ReduceMean", x, axes) if axes.size else x
    centred = w.op("Sub", x, mean)
    squares = w.op("Mul", centred, centred)
    return mean, centred, w.op("ReduceMean", squares, axes) if axes.size else squares


def _channels(w: Writer, parameter: ir.Value, x: ir.Value) -> ir.Value:
    """A value for each channel, laid along axis 1 of `x`."""
    return w.op("Reshape", w.cast(parameter, wide_type(x)), ints(-1, *[1] * (len(dims(x)) - 2)))


def _factor(w: Writer, x: ir.Value, gain: ir.Value, variance: ir.Value) -> ir.Value:
    return w.op("Div", gain, w.op("Sqrt", w.op("Add", variance, wide(x, w.attribute("epsilon", 1e-5)))))


def _instance(w: Writer, x: ir.Value, gain: ir.Value, offset: ir.Value) -> None:
    _, centred, variance = _moments(w, w.cast(x, wide_type(x)), ints(*range(2, len(dims(x)))))
    scaled = w.op("Mul", centred, _factor(w, x, _channels(w, gain, x), variance))
    w.finish("Cast", w.op("Add", scaled, _channels(w, offset, x)), to=int(dtype_of(x)))


def _batch(w: Writer, x: ir.Value, gain: ir.Value, offset: ir.Value, mean: ir.Value, variance: ir.Value) -> None:
    values, momentum = w.cast(x, wide_type(x)), w.attribute("momentum", 0.9)
    stored = [_channels(w, each, x) for each in (mean, variance)]
    gain, offset, running = _channels(w, gain, x), _channels(w, offset, x), []
    if w.attribute("training_mode"):
        own_mean, values, own_variance = _moments(w, values, ints(0, *range(2, len(dims(x)))))
        factor = _factor(w, x, gain, own_variance)
        for old, new in zip(stored, (own_mean, own_variance), strict=True):
            mixed = w.op("Add", w.op("Mul", old, wide(x, momentum)), w.op("Mul", new, wide(x, 1 - momentum)))
            running.append(w.cast(w.op("Reshape", mixed, ints(-1)), dtype_of(mean)))
    else:
        factor = _factor(w, x, gain, stored[1])
        offset = w.op("Sub", offset, w.op("Mul", stored[0], factor))
    w.give_name(result := w.op("Add", w.op("Mul", values, factor), offset))
    w.replace(w.cast(result, dtype_of(x)), *running)


def spell_batch_norms(graph: ir.Graph) -> bool:
    """For those that no convolution took in. Returns whether there are new nodes to infer."""
    nodes = [node for node in graphs.all_nodes(graph) if node.op_type == "BatchNormalization"]
    for node in nodes:
        forms.apply(_batch, node, "Export the model in evaluation mode.")
    return bool(nodes)


def _group(w: Writer, x: ir.Value, gain: ir.Value, offset: ir.Value) -> None:
    w.ignore("stash_type")
    groups, rank = w.attribute("num_groups"), len(dims(x))
    batch, width, rest = w.size(x, 0), w.op("Div", w.size(x, 1), np.int64(groups)), w.op("Shape", x, start=2)
    grouped = w.reshape(w.cast(x, wide_type(x)), batch, groups, width, rest)
    _, centred, variance = _moments(w, grouped, ints(*range(2, rank + 1)))
    # Until opset 21 these had a value for each group, and since then one for each channel.
    layout = ints(groups, -1, *[1] * (rank - 2))
    gain, offset = (w.op("Reshape", w.cast(each, wide_type(x)), layout) for each in (gain, offset))
    result = w.op("Add", w.op("Mul", centred, _factor(w, x, gain, variance)), offset)
    w.finish("Cast", w.reshape(result, w.op("Shape", x)), to=int(dtype_of(x)))


def _mean_variance(w: Writer, x: ir.Value) -> None:
    axes = w.attribute("axes", (0, 2, 3)) or range(len(dims(x)))
    _, centred, variance = _moments(w, w.cast(x, wide_type(x)), ints(*axes))
    deviation = w.op("Add", w.op("Sqrt", variance), wide(x, w.attribute("epsilon", 1e-9)))
    w.finish("Cast", w.op("Div", centred, deviation), to=int(dtype_of(x)))


def _lp(w: Writer, x: ir.Value) -> None:
    if (p := w.attribute("p", 2)) not in (1, 2):
        raise FormError(f"p={p}", "ONNX defines it for 1 and 2: export the norm as arithmetic.")
    values = w.cast(x, wide_type(x))
    norm = w.op(f"ReduceL{p}", values, ints(w.attribute("axis", -1)))
    divisor = w.op("Where", w.op("Equal", norm, wide(x, 0)), wide(x, np.inf), norm)
    w.finish("Cast", w.op("Div", values, divisor), to=int(dtype_of(x)))


def scale_by_root_mean_square(w: Writer, x: ir.Value, gain: ir.Value, axes: np.ndarray, epsilon: float) -> ir.Value:
    """In the type of `gain`. The type of `x` need not be known yet."""
    source = graphs.operand(w.node, 0)
    x = w.cast(x, wide_type(source))
    mean = w.op("Add", w.op("ReduceMean", w.op("Mul", x, x), axes), wide(source, epsilon))
    return w.op("Mul", w.cast(w.op("Div", x, w.op("Sqrt", mean)), dtype_of(gain)), gain)


def root_mean_square(w: Writer, x: ir.Value, gain: ir.Value) -> None:
    w.ignore("stash_type")
    axes = ints(*range(len(dims(x)))[w.attribute("axis", -1) :])
    w.give_name(result := scale_by_root_mean_square(w, x, gain, axes, w.attribute("epsilon", 1e-5)))
    w.replace(result)


SPELLINGS: dict[str, Spelling] = {
    "GroupNormalization": _group,
    "InstanceNormalization": _instance,
    "LpNormalization": _lp,
    "MeanVarianceNormalization": _mean_variance,
    "RMSNormalization": root_mean_square,
}
