"""Reading and building the graph: ONNX ops, names, and who uses what."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.records import Quantization
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.onnx_ops import view
from qpipe_passes.onnx_views import PREFIX

NAMES = "qpipe.names"  # the model's own name for each result; rewrites hand it on
FORMER = "qpipe.former"  # what PyTorch's exporter called a node and its weight, which older recipes may say
SKIP = "qpipe.skip"  # why a weight or a node was left as it is
BROADCASTS = "broadcasts"  # on an ONNX op with free sizes that may be 1 where another operand's are not
CHECKED = "checked"  # on a Gather whose indices are an input's, which the session checks
ORIGINAL = "original"  # on a contraction that is copied into other functions: a number that the copies share
POSITIONS = "position_ids"  # the name of the tensor that numbers a language model's tokens
ONNX_ATTRIBUTE = PREFIX

AnOp = TypeVar("AnOp", bound=ir.OpView)


def kind(op: ir.OpView | None) -> str:
    """The ONNX op type, such as "Conv", or else MLIR's name for the op, such as "qpipe.conv"."""
    if op is None:
        return ""
    name: str = op.operation.name
    return op.attributes["name"].value.removeprefix("onnx.") if name == "torch.operator" else name


def onnx_attribute(op: ir.OpView, name: str, default: Any = None) -> Any:
    return read(op, ONNX_ATTRIBUTE + name, default)


def onnx_attributes(op: ir.OpView) -> dict[str, Any]:
    return onnx_ops.OnnxOp(op.operation).onnx_attributes


def operand(op: ir.OpView, index: int) -> ir.Value | None:
    """An optional operand of an ONNX op."""
    return op.operands[index] if index < len(op.operands) and is_tensor(op.operands[index]) else None


def producer(value: ir.Value) -> ir.OpView | None:
    """The op that defines `value`, or None for an input."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else view(owner)


def defining_op(value: ir.Value) -> ir.OpView:
    """The producer of a value that is known not to be an input."""
    return view(value.owner)


def users(value: ir.Value) -> list[ir.OpView]:
    return [view(op) for op in dict.fromkeys(use.owner for use in value.uses)]


def only_user(value: ir.Value) -> ir.OpView | None:
    """The op that alone uses `value`, if there is one in the same block."""
    found = users(value)
    return found[0] if len(found) == 1 and found[0].parent == value.owner.parent else None


def is_output(value: ir.Value) -> bool:
    return any(isinstance(user, func.ReturnOp) for user in users(value))


def is_constant(value: ir.Value) -> bool:
    op = producer(value)
    if isinstance(op, onnx_ops.Transpose):  # a tied weight is stored once, and read both ways
        return is_constant(op.input)
    return isinstance(op, (onnx_ops.Constant, ops.Weight, *ops.CONSTEXPR))


def _located_name(location: ir.Location) -> str | None:
    return location.name_str if isinstance(location, ir.NameLoc) else None


def node_name(op: ir.OpView) -> str:
    return _located_name(op.location) or kind(op)


def name_of(value: ir.Value) -> str | None:
    op = producer(value)
    if op is None:
        return _located_name(value.location)
    names = read(op, NAMES)
    return names[ir.OpResult(value).result_number] or None if names else None


def set_name(value: ir.Value, name: str | None) -> None:
    op = defining_op(value)
    names = list(read(op, NAMES) or [""] * len(op.results))
    names[ir.OpResult(value).result_number] = name or ""
    write(op, NAMES, names)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Sends the users of `old` to `new`, which takes over the name if it has none."""
    if producer(new) is not None and not name_of(new):
        set_name(new, name_of(old))
    old.replace_all_uses_with(new)


@contextmanager
def before(op: ir.OpView | ir.Operation, *, like: ir.OpView | None = None) -> Iterator[None]:
    """New ops go before `op`, and take its node name, or that of `like`."""
    with ir.InsertionPoint(op), (op if like is None else like).location:
        yield


def onnx_op(op_type: str, operands: Sequence[ir.Value], result: ir.Type, **attributes: object) -> ir.Value:
    named = {ONNX_ATTRIBUTE + name: to_attribute(value, signed=True) for name, value in attributes.items()}
    named["name"] = to_attribute(f"onnx.{op_type}")
    return ir.Operation.create("torch.operator", [result], list(operands), named).result


def literal(array: np.ndarray) -> ir.Value:
    """A small constant that stays in the IR, where IREE can read it."""
    return onnx_op("Constant", [], tensor_type(array.shape, array.dtype), value=array)


def rebuild(op: AnOp, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> AnOp:
    """A copy of an op on other operands. Its results hold other values, so they have no names."""
    attributes = {name: op.attributes[name] for name in op.attributes if not name.startswith("qpipe.")}
    copy = ir.Operation.create(op.operation.name, list(results), list(operands), attributes, loc=op.location)
    return cast(AnOp, view(copy))


def transpose(value: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order):
        return value
    shape = shape_of(value)
    return onnx_op("Transpose", [value], tensor_type([shape[axis] for axis in order], dtype_of(value)), perm=order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def quantize(value: ir.Value, quantization: Quantization) -> ir.Value:
    return ops.Quantize(value, quantization, tensor_type(shape_of(value), quantization.dtype)).output


def dequantize(codes: ir.Value, quantization: Quantization) -> ir.Value:
    return ops.Dequantize(codes, quantization, tensor_type(shape_of(codes), np.float32)).output


def codes_of(value: ir.Value) -> tuple[ir.Value, Quantization | None]:
    """The codes behind a dequantized value and their meaning, or else the value itself."""
    op = producer(value)
    return (op.input, op.quantization) if isinstance(op, ops.Dequantize) else (value, None)
