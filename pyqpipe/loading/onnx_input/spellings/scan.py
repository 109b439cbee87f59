"""Spells Scan as a Loop that gathers its own slices."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import forms, graphs
from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import Writer, ints


def spell_out(node: ir.Node) -> list[ir.Node]:
    """Takes a node whose body is simplified, so that the ranks of its results are known."""
    if any(value is None or value.shape is None for value in (*node.inputs, *graphs.subgraphs(node)[0].outputs)):
        return []
    return forms.apply(_scan, node, "Export the model without that.")


def _scan(w: Writer, *inputs: ir.Value) -> None:
    body, count = w.attribute("body"), w.attribute("num_scan_inputs")
    states, scanned = inputs[:-count], inputs[-count:]
    axes, backward = (w.attribute(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    steps = w.size(scanned[0], axes[0])
    items = list(body.outputs[len(states) :])

    turn, going = (ir.Value(name=f"{w.node.name}/{name}") for name in ("turn", "going"))
    start = ir.node("Identity", [going], name=f"{w.node.name}/step")
    start.outputs[0].name = f"{w.node.name}/still_going"
    body.insert_before(body[0], start) if len(body) else body.append(start)
    inner = Writer(start)
    for value, argument, axis, back in zip(scanned, body.inputs[len(states) :], axes, backward, strict=True):
        index = inner.op("Sub", inner.op("Sub", steps, np.int64(1)), turn) if back else turn
        argument.replace_all_uses_with(inner.op("Gather", value, index, axis=axis), replace_graph_outputs=True)
    arguments = [turn, going, *body.inputs[: len(states)]]
    body.inputs.clear()
    body.inputs.extend(arguments)
    body.outputs.insert(0, start.outputs[0])

    del w.node.attributes["body"]
    results = list(w.several(len(w.node.outputs), "Loop", steps, np.True_, *states, body=body))
    w.give_name(results[0])
    axes, backward = (w.attribute(f"scan_output_{name}", [0] * len(items)) for name in ("axes", "directions"))
    for place, (item, axis, back) in enumerate(zip(items, axes, backward, strict=True), len(states)):
        # A Loop's inference does not know how many rows it stacks.
        results[place] = w.reshape(results[place], steps, w.op("Shape", results[place], start=1))
        if back:
            results[place] = w.op("Slice", results[place], ints(-1), ints(-(2**63)), ints(0), ints(-1))
        order = list(range(1, len(dims(item)) + 1))
        order.insert(axis % (len(order) + 1), 0)
        results[place] = w.transpose(results[place], order)
    w.replace(*results)
