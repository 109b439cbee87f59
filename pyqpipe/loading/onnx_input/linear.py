"""Turns a Gemm between a flattening and its inverse into a MatMul and an Add.

The reshapes would keep the product from fusing with the activation or the residual that follows.
"""

import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, dims, operand


def fuse(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if node.op_type == "Gemm":
            _unflatten(node)


def _same_rows(source: ir.Value, result: ir.Value) -> bool:
    """Both have equally many rows, so one dimension that is not known follows from the others."""
    a, b = dims(source)[:-1], dims(result)[:-1]
    if len(a) != len(b):
        return False
    return sum(x != y or (isinstance(x, ir.SymbolicDim) and x.value is None) for x, y in zip(a, b, strict=True)) <= 1


def _in_rows_of(last: ir.Node, x: ir.Value, depth: int) -> ir.Value | None:
    """`x` with the first axes of the result. An exporter may have merged the flattening with a reshape before it."""
    result, target = last.outputs[0], graphs.constant(last.inputs[1])
    if dims(x)[-1:] == (depth,) and _same_rows(x, result):
        return x
    if target is None or not target.all():
        return None
    rows = graphs.add_ints(last, "rows", [*target[:-1], depth])
    reshaped = graphs.add_before(last, "rows", "Reshape", [x, rows]).outputs[0]
    reshaped.type, reshaped.shape = x.type, ir.Shape([*dims(result)[:-1], depth])
    return reshaped


def _unflatten(gemm: ir.Node) -> None:
    first, last = operand(gemm, 0).producer(), graphs.only_consumer(gemm.outputs[0])
    if first is None or first.op_type not in ("Reshape", "Flatten") or last is None or last.op_type != "Reshape":
        return
    if attribute(gemm, "transA") or attribute(gemm, "alpha", 1) != 1 or attribute(gemm, "beta", 1) != 1:
        return
    x, weight, bias, result = operand(first, 0), operand(gemm, 1), graphs.optional_input(gemm, 2), last.outputs[0]
    depth, columns = dims(weight)[::-1] if attribute(gemm, "transB") else dims(weight)
    if not isinstance(depth, int) or len(dims(result)) < 3 or dims(result)[-1] != columns:
        return
    if (bias and dims(bias)[:-1] not in ((), (1,))) or (rows := _in_rows_of(last, x, depth)) is None:
        return
    if attribute(gemm, "transB"):
        weight = graphs.add_before(gemm, "transpose", "Transpose", [weight], perm=[1, 0]).outputs[0]
        weight.type, weight.shape = x.type, ir.Shape([depth, columns])
    if bias is None:
        graphs.become(last, "MatMul", [rows, weight])
        last.name = gemm.name
        return
    product = graphs.add_before(last, "product", "MatMul", [rows, weight])
    product.outputs[0].type, product.outputs[0].shape = x.type, result.shape
    graphs.become(last, "Add", [product.outputs[0], bias])
    product.name, last.name = gemm.name, f"{gemm.name}/bias"
