"""One sweep, in order, that infers each node's shapes and then folds or removes it if it can."""

import math

import onnx_ir as ir

from pyqpipe.loading.onnx_input import branches, constants, forms, graphs, opset, structure
from pyqpipe.loading.onnx_input.graphs import attribute, operand
from pyqpipe.loading.onnx_input.inference import Inference
from pyqpipe.loading.onnx_input.shape_rules import listed
from pyqpipe.loading.onnx_input.spellings import filled_lists, scan, table
from pyqpipe.loading.onnx_input.spellings.sequences import unpack_sequence
from pyqpipe.loading.onnx_input.symbols import is_static
from qpipe_dialect.errors import Error

MAX_COPIED = 5_000
"""The most nodes that are copied into the branches of Ifs."""


def simplify(model: ir.Model) -> list[str]:
    """Returns notices."""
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
    return list(dict.fromkeys(sweep.notices))


class _Sweep:
    def __init__(self, version: int) -> None:
        self.inference = Inference(version)
        self.passed_over: list[ir.Node] = []
        self.notices: list[str] = []
        self.copied = 0

    def visit_graph(self, graph: ir.Graph) -> None:
        pending = list(reversed(graph))
        while pending:
            again = self._visit(node := pending.pop())
            if again and node.op_type == "If":  # It may have taken in later nodes, or passed them.
                queued = set(again)
                pending = [each for each in pending if each.graph is not None and each not in queued]
            pending += reversed(again)

    def _visit(self, node: ir.Node) -> list[ir.Node]:
        """Returns the nodes, new or changed, to visit next."""
        if node.op_type == "If" and (condition := graphs.scalar(graphs.optional_input(node, 0))) is not None:
            return branches.inline(node, "then_branch" if condition else "else_branch")
        if node.op_type in table.LENIENT and (changed := table.spell_out(node, self.inference.opset)):
            return changed
        self.inference.infer(node)
        if node.op_type == "CastLike" and (dtype := operand(node, 1).dtype) is not None:
            graphs.become(node, "Cast", node.inputs[:1], **node.attributes, to=int(dtype))
        if changed := table.spell_out(node, self.inference.opset):
            return changed
        if node.domain or (
            any(value.type is None for value in node.outputs if value.name) and not graphs.subgraphs(node)
        ):
            return []
        if changed := opset.finish_softmax(node) or unpack_sequence(node):
            return changed
        if node.op_type == "If":
            return self._visit_if(node)
        if bodies := graphs.subgraphs(node):
            for body in bodies:
                self.visit_graph(body)
            self.inference.infer_from_bodies(node)
            return scan.spell_out(node) if node.op_type == "Scan" else filled_lists.spell_out(node)
        if _changes_nothing(node):
            _bypass(node)
        elif not self._fold(node) and node.op_type == "Reshape":
            self._fix_reshape_target(node)
        return []

    def _visit_if(self, node: ir.Node) -> list[ir.Node]:
        faults: dict[str, str] = {}
        for name in branches.NAMES:
            try:
                self.visit_graph(attribute(node, name))
            except Error as error:
                if faults or isinstance(error, forms.UnsupportedError) or not branches.has_sunk(node):
                    raise
                faults[name] = str(error).partition(". ")[0]
        if faults:
            ((name, fault),) = faults.items()
            self.notices.append(f"{node.name}: inputs that take its {name} are an error, since there {fault}")
            return branches.require(node, next(each for each in branches.NAMES if each != name))
        self.inference.infer_from_bodies(node)
        if not (moved := branches.continuation(node)):
            return []
        self.copied += sum(1 + sum(len(graphs.all_nodes(body)) for body in graphs.subgraphs(each)) for each in moved)
        if self.copied > MAX_COPIED:
            raise forms.UnsupportedError(
                f"the branches of {graphs.describe(node)} give different ranks, on which more than {MAX_COPIED:,} "
                "nodes depend. Fix the inputs' dimensions with --shape, so that its condition is known."
            )
        return branches.sink(node, moved)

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
        if target.count(-1) == 1:  # A -1 must not hide a size that does not fit.
            given = listed(symbols, node, 1)
            if math.prod(source) != math.prod(result) and not (given and given[target.index(-1)] == -1):
                return
            if 0 in target and attribute(node, "allowzero"):  # Beside a size of 0, a -1 could be anything.
                return
        if target.count(-1) <= 1:
            graphs.become(node, "Reshape", [node.inputs[0], graphs.add_ints(node, "target", target)])


def _changes_nothing(node: ir.Node) -> bool:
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
