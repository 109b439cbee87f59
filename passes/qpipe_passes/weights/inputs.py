"""Which tensors a weight is multiplied with, and how their values line up with its own."""

from collections.abc import Collection

import numpy as np

from qpipe_dialect.tensors import shape_of, static_shape
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant, name_of
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.hessians import Reading
from qpipe_passes.patterns import window_of
from qpipe_passes.weights.uses import FloatWeight, Use, readers, weight_uses


def _reading(use: Use, visible: Collection[str]) -> tuple[Layout, Reading] | str:
    op, source, shape = use.op, use.op.operands[1 - use.index], static_shape(use.op.operands[use.index])
    if isinstance(op, onnx_ops.Gather):
        return "it is an embedding table, whose values count one by one"
    if is_constant(source) or (name := name_of(source)) is None or name not in visible:
        return "what it multiplies is constant, or is inside an If or a Loop"
    groups = op.group
    if isinstance(op, onnx_ops.Conv):
        if (window := window_of(op, shape[2:])) is None:
            return "its padding depends on a size that is not fixed"
        layout = Layout(use.order, len(shape) - 1, groups)
        return layout, Reading(name, groups, int(np.prod(shape[1:])), window=window)
    if isinstance(op, onnx_ops.ConvTranspose):  # each tap counts as a layer of its own
        if groups > 1:
            return "it is read by a grouped ConvTranspose"
        axis = 1
    elif len(shape_of(source)) == 1:
        axis = 0
    else:
        flipped = op.trans_a if use.index else op.trans_b
        axis = -1 if use.index != flipped else -2
    last = (use.axes.output, use.axes.input)
    layout = Layout((*(each for each in use.order if each not in last), *last))
    return layout, Reading(name, 1, shape[use.order.index(use.axes.input)], axis)


def readings(op: FloatWeight, visible: Collection[str]) -> tuple[Layout, list[Reading]] | str:
    """For the op that gives a weight, or why samples cannot guide its rounding. A probe can return the `visible`."""
    uses, layouts, found = weight_uses(op.output), set(), []
    if set(readers(op.output)) - {use.op for use in uses}:
        return "it is also read as an ordinary tensor"
    for use in uses:
        if isinstance(result := _reading(use, visible), str):
            return result
        layouts.add(result[0])
        found.append(result[1])
    return (layouts.pop(), found) if len(layouts) == 1 else "its readers sum it along different axes"
