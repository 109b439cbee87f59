"""Runs the ops that compute shapes on symbols, so that a shape is known in part even where the whole is not."""

import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import sympy  # type: ignore[import-untyped]

from pyqpipe.loading.onnx_input.graphs import attribute, operand
from pyqpipe.loading.onnx_input.shape_rules import static_list
from pyqpipe.loading.onnx_input.symbols import INTEGER_TYPES, Size, Symbols, is_size, is_static, plain

_KEEPS_ORDER = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def _divide(a: Size, b: Size) -> Size | None:
    # ONNX rounds toward zero, which is the floor only for a quotient that is not negative.
    return sympy.floor(sympy.sympify(a) / b) if is_size(a) and is_size(b) and b != 0 else None


def _equal(a: Size, b: Size) -> Size | None:
    difference = sympy.sympify(a - b)
    return None if difference.is_zero is None else int(difference.is_zero)


def _choose(condition: Size, a: Size, b: Size) -> Size | None:
    return (a if condition else b) if is_static(condition) else None


_ELEMENTWISE: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: a if is_size(a) else None,
    "Div": _divide,
    "Equal": _equal,
    "Where": _choose,
}


def evaluate(symbols: Symbols, node: ir.Node) -> np.ndarray | None:
    """The elements of the one output of `node`, in order, or None if they cannot be told."""
    op_type = node.op_type
    if op_type in ("Shape", "Size"):
        if (shape := symbols.shape(node.inputs[0])) is None:
            return None
        sizes = shape[attribute(node, "start") : attribute(node, "end")] if op_type == "Shape" else math.prod(shape)
        return np.array(sizes, object)
    if not node.inputs or (data := symbols.contents(node.inputs[0])) is None:
        return None
    if op_type in _KEEPS_ORDER:
        return data
    if op_type == "Cast" and node.outputs[0].dtype in INTEGER_TYPES:
        # Sizes fit in 32 bits. Other numbers may wrap.
        fits = all(abs(size) < 2**31 if is_static(size) else is_size(size) for size in data.flat)
        return data if fits or node.outputs[0].dtype == ir.DataType.INT64 else None
    if op_type == "ReduceProd" and data.ndim == 1 and not attribute(node, "noop_with_empty_axes"):
        return np.array(math.prod(data), object)
    if op_type == "Gather":
        indices, axis = static_list(symbols, node, 1), attribute(node, "axis", 0)
        if indices is None or not all(-data.shape[axis] <= index < data.shape[axis] for index in indices):
            return None
        return np.take(data, np.array(indices, np.int64), axis)
    if op_type == "Slice" and data.ndim == 1:
        starts, ends = static_list(symbols, node, 1), static_list(symbols, node, 2)
        return data[starts[0] : ends[0]] if starts and ends and static_list(symbols, node, 4, [1]) == [1] else None
    if op_type != "Concat" and op_type not in _ELEMENTWISE:
        return None
    arrays = [array for value in node.inputs if (array := symbols.contents(value)) is not None]
    if len(arrays) != len(node.inputs):
        return None
    if op_type == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    limit = 2**31 if operand(node, -1).dtype == ir.DataType.INT32 else 2**63
    results = [plain(_ELEMENTWISE[op_type](*elements)) for elements in np.broadcast(*arrays)]
    unknown = [size is None or (is_static(size) and abs(size) >= limit) for size in results]
    return np.array(
        [symbols.new_integer() if lost else size for size, lost in zip(results, unknown, strict=True)], object
    )
