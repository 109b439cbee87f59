"""Finds the groups of ops that stand for a float op on dequantized operands."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, dims, operand, optional_input, producer
from pyqpipe.loading.onnx_input.quantized.parameters import block_of, is_single
from pyqpipe.loading.onnx_input.writer import FLOAT, Operand, Writer

INTEGER_OPS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def rewrite(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if node.op_type in INTEGER_OPS:
            _scaled_sums(node)
        elif node.op_type == "DequantizeLinear":
            _gathered_codes(node)


def _scaled_sums(node: ir.Node) -> None:
    """`Cast(integer op) * scales` is the float op on operands that each take their own scale."""
    cast = graphs.only_consumer(node.outputs[0])
    if cast is None or cast.op_type != "Cast" or attribute(cast, "to") != FLOAT:
        return
    last = graphs.only_consumer(cast.outputs[0])
    if last is None or last.op_type != "Mul":
        return
    x, weight, scales = operand(node, 0), operand(node, 1), graphs.other_operand(last, cast.outputs[0])
    x_zero, zero_point = optional_input(node, 2), optional_input(node, 3)
    is_conv = node.op_type == "ConvInteger"
    if len(dims(weight)) < 2 or not _over_channels(scales, node.outputs[0], 1 if is_conv else -1):
        return
    if (x_zero is not None and not is_single(x_zero)) or (zero_point is not None and len(dims(zero_point)) > 1):
        return
    if (split := _split(scales, x)) is None:
        return
    w = Writer(last)
    last.name, node.name = node.name, None
    scale = w.op("Reshape", split[1], np.array([-1]))
    operands = w.dequantize(x, split[0], x_zero), w.dequantize(weight, scale, zero_point, axis=0 if is_conv else -1)
    w.finish(INTEGER_OPS[node.op_type], *operands, **node.attributes)


def _over_channels(scales: ir.Value, sums: ir.Value, axis: int) -> bool:
    rank = len(dims(sums))
    aligned = (1,) * (rank - len(dims(scales))) + dims(scales)
    return len(aligned) == rank and all(
        size == 1 or (index == axis % rank and size == dims(sums)[index]) for index, size in enumerate(aligned)
    )


def _split(scales: ir.Value, x: ir.Value) -> tuple[Operand, Operand] | None:
    """The input's scale and the weight's, from their product."""
    if (product := graphs.constant(scales)) is not None:
        rounding = producer(x, "QuantizeLinear")
        own = np.float32((rounding and graphs.scalar(rounding.inputs[1])) or 1)
        return own, product / own
    rounding, multiply = producer(x, "DynamicQuantizeLinear"), producer(scales, "Mul")
    if rounding is None or multiply is None or rounding.outputs[1] not in multiply.inputs:
        return None
    return rounding.outputs[1], graphs.other_operand(multiply, rounding.outputs[1])


def _table(value: ir.Value | None, indices: ir.Value | None) -> ir.Value | None:
    """The constant whose rows at `indices` are `value`."""
    node = producer(value, "Gather")
    if node is None or node.inputs[1] is not indices or attribute(node, "axis", 0) != 0:
        return None
    table = operand(node, 0)
    return table if table.const_value is not None and len(dims(table)) == 2 else None


def _gathered_codes(node: ir.Node) -> None:
    """Dequantized rows of codes are rows of a compressed table."""
    gather = producer(node.inputs[0], "Gather")
    if gather is None or (codes := _table(node.inputs[0], gather.inputs[1])) is None:
        return
    indices, block = gather.inputs[1], block_of(node)
    given = [value for value in node.inputs[1:] if value is not None]
    if all(value.const_value is not None and len(dims(value)) < 2 for value in given) and not any(block[:-1]):
        parameters: list[ir.Value | None] = [*given]
    else:
        parameters = [_table(value, indices) for value in given]
        if None in parameters or attribute(node, "axis", 1) not in (-1, len(block) - 1):
            return
    w = Writer(node)
    table = w.op("DequantizeLinear", codes, *parameters, **{**node.attributes, "axis": 1})
    node.name, gather.name = gather.name, node.name
    w.finish("Gather", table, indices)
