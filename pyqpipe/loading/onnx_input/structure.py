"""Tidying that changes no arithmetic: functions, order, names, constants and unused nodes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.tensors import DIGEST
from qpipe_dialect.errors import Error

# Ops whose later outputs are by-products, which can go when nothing reads them.
_ONE_RESULT = {"BatchNormalization", "Dropout", "LayerNormalization", "MaxPool"}
_LITERAL_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        sort(function.graph)
    try:
        InlinePass()(model)
    except (ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Error(f"its local functions cannot be inlined ({reason}). Export it without functions.") from error


def sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        raise Error("the graph has a cycle. Export the model again.") from None


def drop_constant_inputs(model: ir.Model) -> list[str]:
    """Take initializers off the list of inputs, and return a notice if the user might have meant to feed them."""
    names = [value.name for value in model.graph.inputs if value.is_initializer()]
    for graph in graphs.all_graphs(model.graph):
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(inputs)
    if not names or model.ir_version < 4:  # Until then the format demanded the listing.
        return []
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return [f"Inputs that have a stored value are taken as constants: {names[0]!r}{others}."]


def lift_constants(root: ir.Graph) -> None:
    """Turn Constant nodes into initializers. The stock pass leaves those that are outputs."""
    for node in graphs.all_nodes(root):
        if node.op_type != "Constant":
            continue
        if len(node.attributes) != 1 or len(node.outputs) != 1:
            raise Error(f"{graphs.describe(node)} does not have exactly one value. Export the model again.")
        (attr,) = node.attributes.values()
        if attr.type != ir.AttributeType.TENSOR and attr.name not in _LITERAL_TYPES:
            raise Error(f"{graphs.describe(node)} holds no numbers. Export the model without it.")
        graphs.replace_with_constants(node, [tensor_of(attr)])


def tensor_of(attr: ir.Attr) -> ir.TensorProtocol:
    """The value in the one attribute of a Constant."""
    if attr.type != ir.AttributeType.TENSOR:
        return ir.Tensor(np.array(attr.value, _LITERAL_TYPES[attr.name]))
    if not isinstance(attr.value, ir.Tensor):
        return attr.as_tensor()
    # The calls of an inlined function share one tensor, which cannot carry all their names.
    tensor = ir.Tensor(attr.value.numpy(), attr.value.dtype)
    tensor.meta.update(attr.value.meta)
    return tensor


def merge_equal_weights(root: ir.Graph) -> None:
    """Keep one of each set of identical large initializers, by the digests made while reading."""
    first: dict[str, ir.Value] = {}
    for graph in graphs.all_graphs(root):
        for value in list(graph.initializers.values()):
            tensor = value.const_value
            if tensor is None or tensor.size <= graphs.SMALL or DIGEST not in tensor.meta or value.is_graph_output():
                continue
            kept = first.setdefault(tensor.meta[DIGEST], value)
            if kept is value:
                continue
            if kept.graph is not graph and kept.graph is not root:
                assert kept.graph is not None and kept.name is not None
                graphs.register(root, kept.graph.initializers.pop(kept.name))
            value.replace_all_uses_with(kept)
            graphs.release(value)


def remove_unused(graph: ir.Graph) -> None:
    """Remove the nodes and initializers that no output needs. The stock pass keeps what a dead subgraph reads."""
    for node in reversed(graph):
        if not any(graphs.is_used(value) for value in node.outputs):
            graphs.erase(node)
            continue
        if node.op_type in _ONE_RESULT and not graphs.attribute(node, "training_mode"):
            while not graphs.is_used(node.outputs[-1]):
                node.resize_outputs(len(node.outputs) - 1)
        for body in graphs.subgraphs(node):
            remove_unused(body)
    for value in list(graph.initializers.values()):
        graphs.release(value)


def make_names_unique(root: ir.Graph) -> None:
    """Give each node and value a name of its own in the whole model, subgraphs included."""
    nodes = graphs.all_nodes(root)
    _rename(nodes, [node.name or node.op_type for node in nodes])
    inner = (value for graph in graphs.all_graphs(root) for value in graphs.own_values(graph))
    values = list(dict.fromkeys([*root.inputs, *root.outputs, *inner]))
    _rename(values, [value.name or "value" for value in values])


def _rename(items: Sequence[ir.Node | ir.Value], stems: list[str]) -> None:
    """The first bearer of a name keeps it; the others get a number that takes no name from anyone."""
    taken = {item.name for item in items}
    seen: set[str | None] = {None, ""}
    counts: Counter[str] = Counter()
    for item, stem in zip(items, stems, strict=True):
        if item.name in seen:
            name = item.name
            while name in taken:
                counts[stem] += 1
                name = f"{stem}_{counts[stem]}"
            item.name = name
            taken.add(name)
        seen.add(item.name)
