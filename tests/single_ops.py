"""Describes one `qpipe` op, builds and verifies it, and evaluates it in NumPy. It uses only the dialect."""

import inspect
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from qpipe_dialect import ops, reference
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.packing import pack
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import tensor_type


@dataclass(frozen=True)
class Type:
    shape: tuple
    dtype: str


def of(dtype):
    return lambda *shape: Type(shape, dtype)


f32, f16, u8, i8, u16, i64 = map(of, ("float32", "float16", "uint8", "int8", "uint16", "int64"))


class One:
    """A field is a type, an array, another `One`, or an attribute's value. `|` changes fields."""

    def __init__(self, kind, **fields):
        self.kind, self.fields = kind, fields

    def __or__(self, changes):
        return One(self.kind, **self.fields | changes)


@dataclass(frozen=True)
class Packed:
    array: np.ndarray
    bits: int


def _results(kind):
    several = {ops.DynamicQuantize: ("codes", "scale", "zero_point"), ops.LayerNorm: ("output", "codes")}
    return several.get(kind, ("output", "updated"))


def _operand(value, block, store):
    if isinstance(value, Type):
        return block.add_argument(tensor_type(value.shape, value.dtype), ir.Location.unknown())
    if isinstance(value, np.ndarray):
        value = One(ops.Weight, key=store.add("array", value), output=Type(value.shape, value.dtype))
    elif isinstance(value, Packed):
        key, kind = store.add("packed", pack(value.array, value.bits)), Type(value.array.shape, value.array.dtype)
        value = One(ops.Weight, key=key, output=kind, bits=value.bits)
    return _build(value, block, store).results[0]


def _build(one, block, store):
    declared, given = inspect.signature(one.kind.__init__).parameters, {}
    for name in declared.keys() & one.fields.keys():
        value = one.fields[name]
        if value is None or name in _results(one.kind):
            given[name] = value and tensor_type(value.shape, value.dtype)
        elif name in ("vectors", "rotation"):
            given[name] = [_operand(each, block, store) for each in value]
        else:
            is_operand = isinstance(value, Type | np.ndarray | Packed | One)
            given[name] = _operand(value, block, store) if is_operand else to_attribute(value)
    empty = {"vectors": [], "residual": None, "zero_point": None, "mask": None, "codes": None}
    op = one.kind(**{name: value for name, value in empty.items() if name in declared} | given)
    for name in one.fields.keys() - declared.keys():
        write(op, name, one.fields[name])
    return op


def _module(one, store):
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([], []))
    with ir.InsertionPoint(block := main.add_entry_block()):
        op = _build(one, block, store)
        func.ReturnOp([])
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([each.type for each in block.arguments], []))
    module.operation.verify()
    return module, op


@ir_context()
def printed(one):
    """Raises `MLIRError` if the op breaks a rule."""
    return str(_module(one, WeightStore())[0])


@ir_context()
def evaluate(one):
    store = WeightStore()
    _keep, op = _module(one, store)

    def value_of(value):
        return reference.evaluate(value.owner, value_of, store)[0]

    results = reference.evaluate(op, value_of, store)
    assert [tensor_type(each.shape, each.dtype) for each in results] == [each.type for each in op.results]
    return results[0] if len(results) == 1 else results
