"""One sweep, in order, that infers each node's shapes and then folds or removes it if it can."""

import onnx_ir as ir

from pyqpipe.loading.onnx_input import constants, definitions, fused_ops, graphs, opset, recurrent, structure
from pyqpipe.loading.onnx_input.graphs import attribute, operand
from pyqpipe.loading.onnx_input.inference import Inference
from pyqpipe.loading.onnx_input.sequences import unpack_sequence
from pyqpipe.loading.onnx_input.symbols import is_static
from qpipe_dialect.errors import Error


def simplify(model: ir.Model) -> None:
    sweep = _Sweep(model.opset_imports[""])
    symbols = sweep.inference.symbols
    for value in model.graph.inputs:
        symbols.set_shape(value, symbols.shape(value))
    sweep.visit_graph(model.graph)
    structure.remove_unused(model.graph)
    # A weight's other readers, such as a Shape, may have gone since its node was passed over.
    if any(node.graph is not None and not constants.would_copy_weight(node) for node in sweep.passed_over):
        sweep.visit_graph(model.graph)
        structure.remove_unused(model.graph)
    for graph in graphs.all_graphs(model.graph):
        for value in graphs.own_values(graph):
            symbols.forget_anonymous(value)


class _Sweep:
    def __init__(self, version: int) -> None:
        self.inference = Inference(version)
        self.passed_over: list[ir.Node] = []

    def visit_graph(self, graph: ir.Graph) -> None:
        pending = list(reversed(graph))
        while pending:
            pending += reversed(self._visit(pending.pop()))

    def _visit(self, node: ir.Node) -> list[ir.Node]:
        """Returns the nodes, new or changed, to visit next."""
        if node.op_type == "If" and (condition := graphs.scalar(graphs.optional_input(node, 0))) is not None:
            return _inline_branch(node, "then_branch" if condition else "else_branch")
        if fused_ops.is_known(node) and all(value is None or value.shape is not None for value in node.inputs):
            return fused_ops.spell_out(node)
        self.inference.infer(node)
        if any(value.type is None for value in node.outputs if value.name) and not graphs.subgraphs(node):
            return []
        if recurrent.is_known(node):
            return recurrent.spell_out(node)
        version = self.inference.opset
        if changed := opset.finish_softmax(node) or unpack_sequence(node) or definitions.spell_out(node, version):
            return changed
        if bodies := graphs.subgraphs(node):
            for body in bodies:
                self.visit_graph(body)
            self.inference.infer_from_bodies(node)
            return []
        if node.op_type == "CastLike":
            dtype = operand(node, 1).dtype
            assert dtype is not None
            graphs.become(node, "Cast", node.inputs[:1], **node.attributes, to=int(dtype))
        if _changes_nothing(node):
            _bypass(node)
        elif not self._fold(node) and node.op_type == "Reshape":
            self._fix_reshape_target(node)
        return []

    def _fold(self, node: ir.Node) -> bool:
        if (array := self.inference.symbols.known_array(node.outputs[0])) is not None:
            graphs.replace_with_constants(node, [ir.Tensor(array)])
            return True
        if not constants.can_fold(node):
            return False
        if constants.would_copy_weight(node):
            self.passed_over.append(node)
            return False
        return constants.fold(node, self.inference.opset)

    def _fix_reshape_target(self, node: ir.Node) -> None:
        """Spell a computed target as a constant, with 0 for a dimension that is kept and -1 for the rest."""
        symbols = self.inference.symbols
        source, result = symbols.shape(node.inputs[0]), symbols.shape(node.outputs[0])
        if operand(node, 1).const_value is not None or source is None or result is None or 0 in result:
            return
        target = [
            size if is_static(size) else 0 if source[axis : axis + 1] == [size] else -1
            for axis, size in enumerate(result)
        ]
        if target.count(-1) <= 1:
            graphs.become(node, "Reshape", [node.inputs[0], graphs.add_ints(node, "target", target)])


def _changes_nothing(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        training = graphs.optional_input(node, 2)
        if training is not None and graphs.scalar(training) and graphs.scalar(graphs.optional_input(node, 1)) != 0:
            raise Error(f"{graphs.describe(node)} is in training mode. Export the model in evaluation mode.")
        return len(node.outputs) == 1 and (training is None or training.const_value is not None)
    if node.op_type == "Cast":
        return operand(node, 0).dtype == attribute(node, "to")
    if node.op_type in ("Reshape", "Expand"):
        return node.outputs[0].shape is not None and operand(node, 0).shape == node.outputs[0].shape
    return node.op_type == "Identity"


def _bypass(node: ir.Node) -> None:
    """Remove a node that passes its operand on. An Identity stays where an output has no other node to come from."""
    source, result = operand(node, 0), node.outputs[0]
    if result.is_graph_output():
        origin = source.producer()
        if origin is None or origin.graph is not node.graph or source.is_graph_output():
            graphs.become(node, "Identity", [source])
            return
        source.name = result.name
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    graphs.erase(node)


def _inline_branch(node: ir.Node, name: str) -> list[ir.Node]:
    """Replace an If by the branch that it always takes, and return the nodes that stand in its place."""
    graph, branch = graphs.graph_of(node), attribute(node, name)
    if not isinstance(branch, ir.Graph) or len(branch.outputs) != len(node.outputs):
        raise Error(f"{graphs.describe(node)} has no {name} that fits it. Export the model again.")
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for key in list(branch.initializers):
        graphs.register(graph, branch.initializers.pop(key))
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    for index, (old, result) in enumerate(zip(node.outputs, results, strict=True)):
        nodes.append(graphs.add_before(node, f"result_{index}", "Identity", [result]))
        nodes[-1].outputs[0].name = old.name
        old.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    graphs.erase(node)
    return nodes
