"""Computes, at load, the nodes whose inputs are all constants, unless that would grow the model."""

import math
import warnings
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.inference import standalone
from pyqpipe.loading.onnx_input.tensors import MAPPED

# The most elements that folding may add: room for an attention mask of 256 tokens.
_MAX_GROWTH = 1 << 16
_NEVER = {
    "DequantizeLinear",  # It is the model's compression.
    # The reference is slow for these, and is right only in their common forms.
    *("AveragePool", "Col2Im", "ConvTranspose", "DeformConv", "LpPool", "LRN", "MaxPool", "MaxUnpool", "RoiAlign"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_REARRANGES = {"Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def can_fold(node: ir.Node) -> bool:
    """Whether `node` could be computed now, at no great cost in size, were its weights its own."""
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type in _NEVER or not inputs or any(value.const_value is None for value in inputs):
        return False
    if graphs.subgraphs(node) or not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
        return False
    if any(value.dtype == ir.DataType.STRING for value in (*inputs, *node.outputs)):
        return False
    return sum(map(_elements, node.outputs)) <= max(_MAX_GROWTH, sum(map(_elements, set(inputs))))


def would_copy_weight(node: ir.Node) -> bool:
    """Whether folding would store a second form of a weight that something else still reads, other than its codes."""
    if node.op_type == "QuantizeLinear" or sum(map(_elements, node.outputs)) <= graphs.SMALL:
        return False
    weights = [value for value in node.inputs if value is not None and graphs.is_weight(value)]
    return any(value.is_graph_output() or (len(value.consumers()) > 1 and not _is_cut_up(value)) for value in weights)


def _is_cut_up(weight: ir.Value) -> bool:
    """Whether all its readers take fixed parts of it, which together are no larger."""
    total = 0.0
    for node in weight.consumers():
        fixed = [graphs.constant(value) for value in node.inputs[1:] if value is not None]
        if (
            node.op_type not in ("Slice", "Gather")
            or node.inputs[0] is not weight
            or any(each is None for each in fixed)
        ):
            return False
        total += _part(node, weight, fixed)
    return total <= 1 + 1e-9


def _part(node: ir.Node, weight: ir.Value, fixed: list[Any]) -> float:
    """The share of `weight` that a Slice or a Gather takes, at most. Its result may not be inferred yet."""
    shape: Any = graphs.dims(weight)
    try:
        if node.op_type == "Gather":
            return float(fixed[0].size / shape[graphs.attribute(node, "axis", 0)])
        axes = fixed[2] if graphs.optional_input(node, 3) is not None else range(len(fixed[0]))
        cuts = zip(fixed[0], fixed[1], axes, strict=True)
        return float(math.prod(len(range(shape[axis])[start:end]) / shape[axis] for start, end, axis in cuts)) or 1
    except (LookupError, TypeError, ValueError):  # Inference will say what is wrong.
        return math.inf


def _elements(value: ir.Value) -> float:
    if value.shape is not None and value.shape.is_static():
        return math.prod(value.shape.numpy())
    # Only the result of NonZero and the like is unknown here, and that is about as large as its operand.
    node = value.producer()
    small = node is not None and node.op_type in ("NonZero", "Unique", "Compress")
    return _elements(graphs.operand(node, 0)) if node is not None and small else math.inf


def fold(node: ir.Node, opset: int) -> bool:
    """Replace `node` by its results. It stays, for the compiler, if ONNX's reference cannot compute it."""
    proto = standalone(node)
    if node.op_type == "QuantizeLinear":  # ONNX Runtime's own has the newer types at any opset.
        opset = onnx.defs.onnx_opset_version()
    tensors = {f"i{index}": value.const_value for index, value in enumerate(node.inputs) if value and value.const_value}
    dtypes = [value.dtype.numpy() for value in node.outputs if value.dtype is not None]

    def compute() -> list[ir.TensorProtocol]:
        feeds = {name: tensor.numpy() for name, tensor in tensors.items()}
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feeds)
            return [
                ir.Tensor(np.asarray(array, dtype, order="C")) for array, dtype in zip(results, dtypes, strict=True)
            ]

    first = node.outputs[0]
    if node.op_type in _REARRANGES and MAPPED in tensors["i0"].meta:
        # The weight stays on disk, and is rearranged each time that it is asked for.
        assert first.dtype is not None and first.shape is not None
        lazy = ir.LazyTensor(lambda: compute()[0], first.dtype, first.shape.copy(frozen=True), cache=False)
        lazy.meta[MAPPED] = True
        graphs.replace_with_constants(node, [lazy])
        return True
    try:
        results = compute()
    except Exception:  # The reference raises whatever NumPy does.
        return False
    for value, tensor in zip(node.outputs, results, strict=True):
        if value.shape is not None and value.shape.is_static() and value.shape != tensor.shape:
            return False
    graphs.replace_with_constants(node, results)
    return True
