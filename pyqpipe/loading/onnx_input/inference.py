"""Infers types and shapes one node at a time, so that folding and inference can feed each other in one sweep."""

import contextlib

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs, shape_arithmetic
from pyqpipe.loading.onnx_input.graphs import attribute, describe
from pyqpipe.loading.onnx_input.quantized import parameters
from pyqpipe.loading.onnx_input.rank_rules import RANKS
from pyqpipe.loading.onnx_input.shape_rules import RULES, may_broadcast
from pyqpipe.loading.onnx_input.symbols import Size, Symbols, is_static
from pyqpipe.loading.onnx_input.window_rules import WINDOW_RULES
from qpipe_dialect.errors import Error
from qpipe_passes.graph import BROADCASTS

# ONNX has no inference for these, which keep their operand's type and shape.
_LIKE_OPERAND = {"GroupNormalization", "MeanVarianceNormalization"}


def standalone(node: ir.Node) -> onnx.NodeProto:
    """`node` as a proto whose inputs and outputs are named by their positions."""
    inputs = ["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)]
    outputs = [f"o{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    attributes = [ir.serde.serialize_attribute(attr) for attr in node.attributes.values()]
    return onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=attributes)


def _rank(node: ir.Node) -> int | None:
    shapes = [None if value is None else value.shape for value in node.inputs]
    if any(value is not None and shape is None for value, shape in zip(node.inputs, shapes, strict=True)):
        return None
    return RANKS[node.op_type](node, *shapes)


class Inference:
    """Overwrites the types and shapes that a model declares for its nodes' outputs, and changes nothing else."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.symbols = Symbols()

    def infer(self, node: ir.Node) -> None:
        for value in node.outputs:
            value.type = value.shape = None
            self.symbols.set_contents(value, None)
        foreign = node.domain or not onnx.defs.has(node.op_type)  # It is typed once it is spelled out.
        if foreign or any(value is not None and value.type is None for value in node.inputs):
            return
        try:
            if node.op_type in ("If", "Loop", "Scan"):
                self._infer_control_flow(node)
            elif graphs.subgraphs(node):
                raise Error(f"{describe(node)} cannot be compiled. Export the model without it.")
            else:
                self._infer_plain(node)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, LookupError) as error:
            operands = ", ".join(f"{value.dtype}{value.shape or ''}" for value in node.inputs[:6] if value is not None)
            reason = str(error).strip().partition("\n")[0].rpartition("Error] ")[2].rstrip(". ")[:200]
            raise Error(
                f"{describe(node)} is not valid for its inputs ({operands}): {reason}. "
                "Check the inputs' shapes, or export the model again."
            ) from error

    def _infer_plain(self, node: ir.Node) -> None:
        result = node.outputs[0]
        if node.op_type in parameters.ROUNDINGS:
            result.type, result.shape = parameters.result_type(node), graphs.operand(node, 0).shape
            return
        self._ask_onnx(node)
        if node.op_type in _LIKE_OPERAND:
            result.type, result.shape = graphs.operand(node, 0).type, graphs.operand(node, 0).shape
        if node.op_type in WINDOW_RULES and (sizes := WINDOW_RULES[node.op_type](self.symbols, node)) is not None:
            for value in node.outputs:  # ONNX's own inference counts windows that start in the padding.
                self.symbols.set_shape(value, sizes)
        elif node.op_type in RULES and (sizes := RULES[node.op_type](self.symbols, node)) is not None:
            known = self.symbols.shape(result) or sizes
            self.symbols.set_shape(result, [a if is_static(a) else b for a, b in zip(known, sizes, strict=True)])
        if result.shape is None and node.op_type in RANKS and (rank := _rank(node)) is not None:
            for value in node.outputs:
                self.symbols.set_shape(value, [self.symbols.new_size() for _ in range(rank)])
        node.meta[BROADCASTS] = may_broadcast(self.symbols, node)
        if any(is_static(size) and size < 0 for size in self.symbols.shape(result) or ()):
            raise ValueError(f"its output would have the shape {result.shape}")
        if len(node.outputs) == 1 and self.symbols.can_track(result):
            self.symbols.set_contents(result, shape_arithmetic.evaluate(self.symbols, node))

    def _ask_onnx(self, node: ir.Node) -> None:
        types, data = {}, {}
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            assert value.type is not None
            types[f"i{index}"] = proto = ir.serde.serialize_type(value.type)
            if value.shape is not None:
                ir.serde.serialize_shape_into(proto, value.shape)
            if value.const_value is not None and value.const_value.size <= graphs.SMALL:
                data[f"i{index}"] = ir.serde.serialize_tensor(value.const_value)
            elif (array := self.symbols.known_array(value)) is not None:
                data[f"i{index}"] = onnx.numpy_helper.from_array(array)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        if schema.deprecated and node.op_type in _LIKE_OPERAND:
            return
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, standalone(node), types, data, opset_imports=opsets)
        for index, value in enumerate(node.outputs):
            if (result := inferred.get(f"o{index}")) is not None:
                value.type = ir.serde.deserialize_type_proto_for_type(result)
                if result.HasField("tensor_type"):
                    value.shape = ir.serde.deserialize_type_proto_for_shape(result)
                    self.symbols.set_shape(value, self.symbols.shape(value))

    def _infer_control_flow(self, node: ir.Node) -> None:
        if node.op_type != "If":
            self._enter_loop(node)
        else:
            for body in graphs.subgraphs(node):
                self._infer_body(body)
        self.infer_from_bodies(node)

    def _infer_body(self, body: ir.Graph) -> None:
        for node in body:
            # This may be a branch that is never taken. A real fault is raised when the node is simplified.
            with contextlib.suppress(Error):
                self.infer(node)

    def _assign(self, value: ir.Value, type: ir.TypeProtocol | None, sizes: list[Size] | None) -> None:
        value.type = type
        self.symbols.set_shape(value, sizes)
        self.symbols.set_contents(value, None)

    def _enter_loop(self, node: ir.Node) -> None:
        """Give the inputs of a Loop's or Scan's body the shapes that hold in every iteration."""
        body, shape = node.attributes["body"].as_graph(), self.symbols.shape
        states = _states(node)
        if node.op_type == "Loop":
            for value, dtype in zip(body.inputs[:2], (ir.DataType.INT64, ir.DataType.BOOL), strict=True):
                self._assign(value, ir.TensorType(dtype), [1] * len(value.shape or ()))
        else:
            axes = attribute(node, "scan_input_axes", [0] * (len(node.inputs) - len(states)))
            for index, axis in zip(range(len(states), len(node.inputs)), axes, strict=True):
                if (sizes := shape(node.inputs[index])) is not None:
                    del sizes[axis]
                self._assign(body.inputs[index], graphs.operand(node, index).type, sizes)
        for first, before, _ in states:
            self._assign(before, first.type, shape(first))
        varying: set[tuple[ir.Value, int]] = set()
        while True:
            self._infer_body(body)
            count = len(varying)
            for _, before, after in states:
                sizes, later = shape(before), shape(after)
                if sizes is None:
                    continue
                for axis, size in enumerate(sizes):
                    if (before, axis) not in varying and (later is None or later[axis : axis + 1] != [size]):
                        varying.add((before, axis))
                        sizes[axis] = self.symbols.new_size()
                self._assign(before, before.type, sizes)
            if len(varying) == count:
                return

    def infer_from_bodies(self, node: ir.Node) -> None:
        """Type the outputs of an If, Loop or Scan whose subgraphs are already inferred."""
        shape = self.symbols.shape
        if node.op_type == "If":
            first, second = (node.attributes[name].as_graph().outputs for name in ("then_branch", "else_branch"))
            for value, a, b in zip(node.outputs, first, second, strict=True):
                self._assign(value, a.type, self._either(shape(a), shape(b)))
            return
        body, states = node.attributes["body"].as_graph(), _states(node)
        for value, (initial, before, after) in zip(node.outputs, states, strict=False):
            same_rank = self._either(shape(before), shape(after)) is not None
            self._assign(value, initial.type, self._either(shape(initial), shape(before)) if same_rank else None)
        stacked = node.outputs[len(states) :]
        count = self.symbols.new_size()
        if node.op_type == "Scan" and (scanned := shape(node.inputs[len(states)])) is not None:
            count = scanned[attribute(node, "scan_input_axes", [0])[0]]
        axes = attribute(node, "scan_output_axes", [0] * len(stacked))
        for value, item, axis in zip(stacked, body.outputs[len(body.outputs) - len(stacked) :], axes, strict=True):
            if (sizes := shape(item)) is not None:
                sizes.insert(axis % (len(sizes) + 1), count)
            self._assign(value, item.type, sizes)

    def _either(self, a: list[Size] | None, b: list[Size] | None) -> list[Size] | None:
        if a is None or b is None or len(a) != len(b):
            return None
        return [x if x == y else self.symbols.new_size() for x, y in zip(a, b, strict=True)]


def _states(node: ir.Node) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """What a Loop or Scan carries: each value at the start, before an iteration and after it."""
    body = node.attributes["body"].as_graph()
    if node.op_type == "Loop":
        indices, lag = range(2, len(node.inputs)), 1
    else:
        indices, lag = range(len(node.inputs) - node.attributes["num_scan_inputs"].as_int()), 0
    return [(graphs.operand(node, index), body.inputs[index], body.outputs[index - lag]) for index in indices]
