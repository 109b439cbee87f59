"""Spells a list to which a Loop appends once in each step, and which is then stacked, as the Loop's own stack.

PyTorch exports `torch.stack(results)` after a scripted loop in that way.
"""

import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, dims, operand
from pyqpipe.loading.onnx_input.writer import Writer, ints


def _appended(loop: ir.Node, place: int) -> ir.Value | None:
    """What each step adds to the Loop's input at `place`, if that starts empty and the body does nothing else to it."""
    body = attribute(loop, "body")
    insert = graphs.only_consumer(body.inputs[place])
    if graphs.producer(loop.inputs[place], "SequenceEmpty") is None or insert is None:
        return None
    appends = insert.op_type == "SequenceInsert" and graphs.optional_input(insert, 2) is None
    if not appends or insert.outputs[0] is not body.outputs[place - 1] or insert.outputs[0].uses():
        return None
    return insert.inputs[1]


def _join(node: ir.Node, stack: ir.Value, rank: int) -> list[ir.Node]:
    """A ConcatFromSequence, on items of `rank` that lie along the first axis of `stack`."""
    w, stacks = Writer(node), attribute(node, "new_axis", 0)
    axis, order = attribute(node, "axis") % max(rank + stacks, 1), list(range(1, rank + 1))
    order.insert(axis, 0)
    moved = w.transpose(stack, order)
    if not stacks:
        length = w.op("ReduceProd", w.op("Shape", moved, start=axis, end=axis + 2), ints(0))
        moved = w.reshape(moved, w.op("Shape", moved, end=axis), length, w.op("Shape", moved, start=axis + 2))
    w.finish("Identity", moved)
    return w.added


def _is_steady(item: ir.Value, loop: ir.Node) -> bool:
    """Whether each size of `item` is fixed, or is that of a value from outside the Loop."""
    graph = graphs.graph_of(loop)
    outer = {size for value in graphs.own_values(graph) if value.producer() is not loop for size in value.shape or ()}
    return all(isinstance(size, int) or (size.value is not None and size in outer) for size in dims(item))


def spell_out(loop: ir.Node) -> list[ir.Node]:
    """Takes a Loop whose body is simplified. Returns the nodes to visit again, if a list has gone."""
    body = attribute(loop, "body")
    for place in range(2, len(loop.inputs)):
        item, result = _appended(loop, place), loop.outputs[place - 2]
        readers = result.consumers()
        if item is None or item.shape is None or result.is_graph_output():
            continue
        joins = all(reader.op_type == "ConcatFromSequence" for reader in readers)
        # Items that are stacked must have one shape. Those that are joined end to end need not.
        if not joins or not (all(attribute(reader, "new_axis") for reader in readers) or _is_steady(item, loop)):
            continue
        insert = body.outputs.pop(place - 1).producer()
        graphs.become(insert, "Identity", [item])
        body.outputs.append(insert.outputs[0])
        body.inputs.pop(place)
        kept = [value for value in loop.outputs if value is not result]
        inputs = [value for index, value in enumerate(loop.inputs) if index != place]
        new = ir.Node("", "Loop", inputs, [loop.attributes.pop("body")], num_outputs=len(kept) + 1, name=loop.name)
        graphs.graph_of(loop).insert_before(loop, new)
        for old, value in zip([*kept, result], new.outputs, strict=True):
            value.name = old.name
            old.replace_all_uses_with(value, replace_graph_outputs=True)
        graphs.erase(loop)
        return [new, *(node for reader in readers for node in _join(reader, operand(reader, 0), len(dims(item))))]
    return []
