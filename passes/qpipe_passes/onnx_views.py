"""Typed views of the importer's `torch.operator "onnx.*"` ops. `onnx_ops` has a class for each op type."""

from typing import Any, TypeVar

from torch_mlir import ir
from torch_mlir.dialects import torch

from qpipe_dialect import attributes
from qpipe_dialect.tensors import is_tensor

PREFIX = "torch.onnx."
T = TypeVar("T")

_CLASSES: dict[str, type["OnnxOp"]] = {}


class Operand:
    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, op: ir.OpView, owner: type) -> ir.Value:
        return op.operands[self.index]

    def __set__(self, op: ir.OpView, value: ir.Value) -> None:
        op.operands[self.index] = value


class OptionalOperand:
    """ONNX leaves an operand out with a shorter list or with an empty name, which the importer makes a `none`."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, op: ir.OpView, owner: type) -> ir.Value | None:
        operands = op.operands
        return operands[self.index] if self.index < len(operands) and is_tensor(operands[self.index]) else None


class Attribute(attributes.Attribute[T]):
    """An ONNX attribute, with the default that ONNX gives it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = PREFIX + (self.name or name)

    def __set__(self, op: ir.OpView, value: T) -> None:
        op.attributes[self.name] = attributes.to_attribute(value, signed=True)


class OnnxOp(ir.OpView):
    """Any ONNX op. A subclass with an op type's name is the view of that type. The bindings allow it one base."""

    input = Operand(0)

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    @property
    def op_type(self) -> str:
        return _op_type(self)

    @property
    def onnx_attributes(self) -> dict[str, Any]:
        """Those that the node has, by ONNX's names."""
        names = (name for name in self.attributes if name.startswith(PREFIX))
        return {name.removeprefix(PREFIX): attributes.read(self, name) for name in names}


def _op_type(op: ir.OpView) -> str:
    return op.attributes["name"].value.removeprefix("onnx.")


def view(op: ir.OpView | ir.Operation) -> ir.OpView:
    """The op as an instance of its class. The bindings do this themselves for all but ONNX's ops."""
    op = op.opview if isinstance(op, ir.Operation) else op
    return _CLASSES.get(_op_type(op), OnnxOp)(op.operation) if isinstance(op, torch.OperatorOp) else op
