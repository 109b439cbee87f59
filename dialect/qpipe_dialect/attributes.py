"""The `qpipe` dialect's attributes, and conversion between attributes and Python values."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Generic, TypeVar, cast, overload

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import ext

from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization, Step, Window

T = TypeVar("T")


class Qpipe(ext.Dialect, name="qpipe"):
    pass


class QuantizationAttr(Qpipe.Attribute, name="quant"):
    dtype: ir.StringAttr
    scale: ir.FloatAttr
    zero_point: ir.IntegerAttr


class StepAttr(Qpipe.Attribute, name="step"):
    kind: ir.StringAttr
    numbers: ir.ArrayAttr
    quantization: Any  # a #qpipe.quant, or unit


class WindowAttr(Qpipe.Attribute, name="window"):
    sizes: ir.ArrayAttr
    strides: ir.ArrayAttr
    dilations: ir.ArrayAttr
    before: ir.ArrayAttr
    after: ir.ArrayAttr


_RECORDS: dict[type, Any] = {Quantization: QuantizationAttr, Step: StepAttr, Window: WindowAttr}


def to_attribute(value: Any, *, signed: bool = False) -> ir.Attribute:
    """The attribute for a Python value. ONNX ops need `signed` integers."""
    if isinstance(value, ir.Attribute):
        return value
    if value is None:
        return ir.UnitAttr.get()
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int | np.integer):
        return ir.IntegerAttr.get(ir.IntegerType.get_signed(64) if signed else ir.IntegerType.get_signless(64), value)
    if isinstance(value, float | np.floating):
        return ir.FloatAttr.get_f32(float(value))
    if isinstance(value, str | bytes):
        return ir.StringAttr.get(value)
    if isinstance(value, np.ndarray):
        element = ir.IntegerType.get_signless(1) if value.dtype == np.bool_ else None
        native = np.array(value, order="C").view(value.dtype.name)  # The bindings refuse an explicit byte order.
        return ir.DenseElementsAttr.get(native, signless=False, type=element, shape=value.shape)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: to_attribute(item, signed=signed) for key, item in value.items()})
    if type(value) in _RECORDS:
        return _RECORDS[type(value)].get(*(to_attribute(getattr(value, field.name)) for field in fields(value)))
    return ir.ArrayAttr.get([to_attribute(item, signed=signed) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    """The Python value of an attribute. Arrays become tuples, so that values can be hashed."""
    attribute = attribute.maybe_downcast()
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.UnitAttr):
        return None
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute).reshape(attribute.type.shape)
    for record, kind in _RECORDS.items():
        if isinstance(attribute, kind):
            return record(*map(from_attribute, attribute.params))
    raise Error(f"the attribute {str(attribute)[:80]} cannot be read")


def read(op: ir.OpView | ir.Operation, name: str, default: Any = None) -> Any:
    return from_attribute(op.attributes[name]) if name in op.attributes else default


def write(op: ir.OpView | ir.Operation, name: str, value: object) -> None:
    """Sets an attribute, or removes it when `value` is None."""
    if value is not None:
        op.attributes[name] = to_attribute(value)
    elif name in op.attributes:
        del op.attributes[name]


class Attribute(Generic[T]):
    """An attribute as a typed field of an op's class. It has the field's name, unless `name` gives another."""

    @overload
    def __init__(self, *, name: str = "") -> None: ...
    @overload
    def __init__(self, default: T, name: str = "") -> None: ...
    def __init__(self, default: T | None = None, name: str = "") -> None:
        self.default, self.name = default, name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, op: ir.OpView | None, owner: type) -> T:
        return cast(T, self if op is None else read(op, self.name, self.default))

    def __set__(self, op: ir.OpView, value: T) -> None:
        write(op, self.name, value)
