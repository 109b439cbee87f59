"""Turns sequences of a known length, and optionals of known content, back into tensors."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, operand, optional_input


def unpack_sequence(node: ir.Node) -> list[ir.Node]:
    """Rewrite a sequence's maker as a SequenceConstruct, or its reader to take the items of one.

    Returns the nodes that now stand for `node`, or none if it stays as it was.
    """
    if node.op_type == "SplitToSequence":
        return _split(node)
    if node.op_type in ("OptionalGetElement", "OptionalHasElement"):
        return _optional(node)
    if node.op_type not in ("SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength", "ConcatFromSequence"):
        return []
    maker = operand(node, 0).producer()
    if maker is None or maker.op_type not in ("SequenceConstruct", "SequenceEmpty"):
        return []
    items = [value for value in maker.inputs if value is not None]
    added = []
    if node.op_type == "SequenceLength":
        graphs.become(node, "Identity", [graphs.add_ints(node, "length", len(items))])
    elif node.op_type == "SequenceAt":
        position = graphs.scalar(node.inputs[1])
        if position is None or not -len(items) <= position < len(items):
            return []
        graphs.become(node, "Identity", [items[int(position)]])
    elif node.op_type == "SequenceErase":
        position = -1 if optional_input(node, 1) is None else graphs.scalar(node.inputs[1])
        if position is None or not -len(items) <= position < len(items) or len(items) == 1:
            return []
        del items[int(position)]
        graphs.become(node, "SequenceConstruct", items)
    elif node.op_type == "SequenceInsert":
        position = len(items) if optional_input(node, 2) is None else graphs.scalar(node.inputs[2])
        if position is None or abs(position) > len(items):
            return []
        items.insert(int(position), operand(node, 1))
        graphs.become(node, "SequenceConstruct", items)
    else:
        axis = attribute(node, "axis")
        if attribute(node, "new_axis"):
            added = _on_each(node, "Unsqueeze", items, axis)
            items = [each.outputs[0] for each in added]
        graphs.become(node, "Concat", items, axis=axis)
    return [*added, node]


def _optional(node: ir.Node) -> list[ir.Node]:
    content = optional_input(node, 0)
    if (maker := graphs.producer(content, "Optional")) is not None:
        content = optional_input(maker, 0)
    elif content is not None and isinstance(content.type, ir.OptionalType):
        return []
    if node.op_type == "OptionalHasElement":
        content = graphs.add_constant(node, "has_element", np.array(content is not None))
    elif content is None:
        return []
    graphs.become(node, "Identity", [content])
    return [node]


def _split(node: ir.Node) -> list[ir.Node]:
    x, split, axis = operand(node, 0), optional_input(node, 1), attribute(node, "axis", 0)
    sizes = np.array(1) if split is None else graphs.constant(split)
    if sizes is not None and sizes.ndim == 0:
        total, step = None if x.shape is None else x.shape[axis], int(sizes)
        if not isinstance(total, int) or step <= 0:
            return []
        sizes = np.array([min(step, total - start) for start in range(0, total, step)])
    if sizes is None or not sizes.size:
        return []
    inputs = [x, graphs.add_ints(node, "sizes", sizes.tolist())]
    added = [graphs.add_before(node, "split", "Split", inputs, sizes.size, axis=axis)]
    items = list(added[0].outputs)
    if split is None and not attribute(node, "keepdims", 1):
        added += _on_each(node, "Squeeze", items, axis)
        items = [each.outputs[0] for each in added[1:]]
    graphs.become(node, "SequenceConstruct", items)
    return [*added, node]


def _on_each(node: ir.Node, op_type: str, items: list[ir.Value], axis: int) -> list[ir.Node]:
    axes = graphs.add_ints(node, "axes", [axis])
    return [graphs.add_before(node, f"item_{index}", op_type, [item, axes]) for index, item in enumerate(items)]
