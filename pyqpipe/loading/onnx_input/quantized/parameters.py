"""Reads the scale and the zero point of a QuantizeLinear or a DequantizeLinear."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, constant, dims, operand, optional_input
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization

ROUNDINGS = ("QuantizeLinear", "DequantizeLinear")
BITS = "pyqpipe.bits"
"""The key, in the `meta` of a tensor of bytes, of the number of bits that its codes need."""
NARROW = "pyqpipe.narrow"
"""The key, in the `meta` of a tensor of int32, of the `NarrowFloat` whose smallest steps it counts."""


def result_type(node: ir.Node) -> ir.TensorType:
    """ONNX's own inference would refuse the types that ONNX Runtime's ops allow at older opsets."""
    x, scale, zero_point = (optional_input(node, index) for index in range(3))
    if x is None or scale is None or len(node.outputs) != 1:
        raise ValueError("it needs an operand, a scale and one result")
    if node.op_type == "DequantizeLinear" and zero_point and zero_point.dtype not in (x.dtype, scale.dtype):
        raise ValueError("the zero point does not have the type of the codes")
    if (precision := attribute(node, "precision", 0)) not in (0, ir.DataType.FLOAT):
        raise Error(
            f"{graphs.describe(node)} divides in {ir.DataType(precision).name.lower()}, and only float32 is supported. "
            "Remove its attribute `precision`."
        )
    source = zero_point if node.op_type == "QuantizeLinear" else scale
    implied = source.dtype if source is not None and source.dtype else ir.DataType.UINT8
    return ir.TensorType(ir.DataType(attribute(node, "output_dtype") or implied))


def is_single(value: ir.Value) -> bool:
    return all(size == 1 for size in dims(value))


def block_of(node: ir.Node) -> tuple[int, ...]:
    """For each axis, how many values share a scale; 0 for all. A scale of full rank may broadcast."""
    shape, scale, zero_point = dims(operand(node, 0)), operand(node, 1), optional_input(node, 2)
    rank, axis, size = len(shape), attribute(node, "axis", 1), attribute(node, "block_size", 0)
    parameters = [each for each in (scale, zero_point) if each is not None and not is_single(each)]
    if not parameters:
        return (0,) * rank
    counts = dims(parameters[0])
    fits = -rank <= axis < rank and size >= 0 and all(len(dims(each)) == len(counts) for each in parameters)
    if fits and len(counts) == 1 and not size:
        block = tuple(int(each == axis % rank) for each in range(rank))
        counts = tuple(counts[0] if each else 1 for each in block)
    elif fits and len(counts) == rank:
        block = tuple(size if size and each == axis % rank else int(counts[each] != 1) for each in range(rank))
    else:
        fits = False
    if not fits or _differ(counts, _counts(shape, block)) or _differ(dims(parameters[0]), dims(parameters[-1])):
        given = " and ".join(str(each.shape) for each in parameters)
        raise Error(
            f"{graphs.describe(node)} has parameters of shape {given}, which do not fit axis {axis} of "
            f"{operand(node, 0).shape}{f' in blocks of {size}' if size else ''}. Quantize the model again."
        )
    return block


def _counts(shape: tuple[object, ...], block: tuple[int, ...]) -> tuple[object, ...]:
    return tuple(
        1 if not size else -(-length // size) if isinstance(length, int) else None
        for length, size in zip(shape, block, strict=True)
    )


def _differ(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in zip(a, b, strict=True))


def fixed_parameters(node: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the zero point, in one shape, if both are constants."""
    scale, given = constant(node.inputs[1]), optional_input(node, 2)
    zero_point = np.zeros((), np.uint8) if given is None else constant(given)
    if scale is None or zero_point is None:
        return None
    scale, zero_point = np.broadcast_arrays(scale, zero_point)
    return scale, zero_point


def quantization_of(node: ir.Node, dtype: ir.DataType) -> Quantization | None:
    """What the dialect needs to round an activation: one fixed, positive scale, and codes of 8 or 16 bits."""
    parameters = fixed_parameters(node)
    if parameters is None or dtype.bitwidth not in (8, 16) or any(np.unique(each).size != 1 for each in parameters):
        return None
    scale, zero_point = float(parameters[0].flat[0]), parameters[1].flat[0]
    if not np.finfo(np.float32).tiny <= scale < np.inf or parameters[1].dtype.kind == "f":
        return None
    return Quantization(dtype.numpy().name, scale, int(zero_point))


def is_dynamic(node: ir.Node) -> bool:
    """Whether `node` undoes a DynamicQuantizeLinear."""
    source = graphs.producer(node.inputs[0], "DynamicQuantizeLinear")
    return source is not None and node.op_type == "DequantizeLinear" and tuple(node.inputs) == tuple(source.outputs)
