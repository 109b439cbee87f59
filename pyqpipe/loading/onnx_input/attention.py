"""Brings attention, as exporters write it, to `softmax(query @ key + mask) @ value`, which the passes fuse."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, constant, dims, operand, producer
from pyqpipe.loading.onnx_input.writer import Writer

_MOVERS = ("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def tidy(graph: ir.Graph) -> bool:
    """Returns whether there are new nodes to infer."""
    added = False
    sums: dict[tuple[object, ...], ir.Value] = {}
    for node in graphs.all_nodes(graph):
        if node.op_type == "Reshape":
            _swap_last_axes(node)
        elif node.op_type == "Softmax":
            _join_masks(node, sums)
        elif node.op_type == "Where":
            added |= _drop_guard(node)
    return added or bool(sums)


def _swap_last_axes(last: ir.Node) -> None:
    """The first axes are merged for a transpose of the last two, and parted again."""
    swap = producer(last.inputs[0], "Transpose")
    first = swap and producer(swap.inputs[0], "Reshape")
    if swap is None or first is None or tuple(attribute(swap, "perm", ())) != (0, 2, 1):
        return
    before, merged, after = dims(operand(first, 0)), dims(first.outputs[0]), dims(last.outputs[0])
    named = all(isinstance(size, int) or size.value for size in before)
    if named and len(before) > 2 and merged[1:] == before[-2:] and after == (*before[:-2], before[-1], before[-2]):
        rank = len(before)
        graphs.become(last, "Transpose", first.inputs[:1], perm=[*range(rank - 2), rank - 1, rank - 2])


def _is_finite(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and node.op_type in _MOVERS:
        value = operand(node, 0)
    choices = node.inputs[1:] if node is not None and node.op_type == "Where" else [value]
    return all((array := constant(choice)) is not None and np.isfinite(array).all() for choice in choices)


def _is_scores(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in ("Mul", "Div") and graphs.scalar(node.inputs[1]):
        node = operand(node, 0).producer()
    return node is not None and node.op_type == "MatMul"


def _join_masks(softmax: ir.Node, sums: dict[tuple[object, ...], ir.Value]) -> None:
    """`(scores + bias) + mask` becomes `scores + (bias + mask)`, and layers with the same two share that sum."""
    last = producer(softmax.inputs[0], "Add")
    first = last and producer(last.inputs[0], "Add")
    if last is None or first is None or graphs.only_consumer(first.outputs[0]) is not last:
        return
    scores, bias = operand(first, 0), operand(first, 1)
    if _is_scores(scores) and len(dims(scores)) == 4 and scores.shape == last.outputs[0].shape:
        if (key := (last.graph, bias, last.inputs[1])) not in sums:
            sums[key] = Writer(last).op("Add", bias, last.inputs[1])
            sums[key].type, sums[key].shape = scores.type, scores.shape  # until they are inferred
        graphs.set_inputs(last, [scores, sums[key]])


def _drop_guard(guard: ir.Node) -> bool:
    """`Where(IsNaN(p), 0, p)` gives zeros for a row of scores that a mask of -inf hides in full.

    A finite mask needs no guard. In any other, such rows are unmasked, and cleared after the second product.
    """
    test, softmax = producer(guard.inputs[0], "IsNaN"), producer(guard.inputs[2], "Softmax")
    if test is None or softmax is None or test.inputs[0] is not guard.inputs[2] or graphs.scalar(guard.inputs[1]) != 0:
        return False
    scores, weights, product = operand(softmax, 0), softmax.outputs[0], graphs.only_consumer(guard.outputs[0])
    if product is None or product.op_type != "MatMul" or product.inputs[0] is not guard.outputs[0]:
        return False
    add = producer(scores, "Add")
    if len(dims(guard.outputs[0])) != len(dims(weights)) or not _is_scores(operand(add, 0) if add else scores):
        return False
    if add is None or _is_finite(mask := operand(add, 1)):
        product.replace_input_with(0, weights)
        return False
    private = graphs.only_consumer(scores) is softmax and len(weights.uses()) == 2 and not weights.is_graph_output()
    along_rows = attribute(softmax, "axis", -1) in (-1, len(dims(weights)) - 1) and len(dims(operand(product, 1))) > 1
    if not (private and along_rows and dims(mask) and mask.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)):
        return False
    lowest, array = np.finfo(mask.dtype.numpy()).min, constant(mask)
    product.replace_input_with(0, weights)
    if array is not None and (array >= lowest).any(-1).all():
        return False
    before, w = Writer(add), Writer(product)
    seen = before.op("GreaterOrEqual", before.op("ReduceMax", mask, np.array([-1])), lowest)
    add.replace_input_with(1, before.op("Where", seen, mask, np.zeros_like(lowest)))
    w.give_name(context := w.op("MatMul", *product.inputs))
    w.finish("Mul", context, w.op("CastLike", seen, mask))
    return True
