"""Writes the nodes that stand for one op. The next sweep of `simplify` types them, and folds what it can."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs

MICROSOFT = "com.microsoft"
FLOAT = int(ir.DataType.FLOAT)
INT64 = int(ir.DataType.INT64)
Operand = ir.Value | np.ndarray | np.generic | None
Maybe = ir.Value | None
"""An optional input."""
Spelling = Callable[..., None]
"""Takes a `Writer` and the node's inputs. `forms.apply` refuses the inputs and attributes that it does not read."""


class FormError(Exception):
    """A form of an op that has no spelling. `form` follows the words "the node has"."""

    def __init__(self, form: str, remedy: str = "") -> None:
        self.form, self.remedy = form, remedy


def ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def like(x: ir.Value, number: float) -> np.ndarray:
    return np.array(number, dtype_of(x).numpy())


def wide_type(x: ir.Value) -> ir.DataType:
    """The type in which a chain of arithmetic on `x` is done."""
    return ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


def wide(x: ir.Value, number: float) -> np.ndarray:
    return np.array(number, wide_type(x).numpy())


class Writer:
    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.added: list[ir.Node] = []
        self._attributes = dict(node.attributes)
        self.unread = dict(node.attributes)
        self.wrote = False

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.pop(name, None)
        return self._attributes[name].value if name in self._attributes else default

    def ignore(self, *names: str) -> None:
        """For attributes that are hints, or that repeat what the shapes say."""
        for name in names:
            self.attribute(name)

    def other_attributes(self) -> dict[str, Any]:
        """Those not read so far, for an op that takes them over. Its own schema then judges them."""
        others, self.unread = self.unread, {}
        return others

    def constant(self, array: np.ndarray | np.generic) -> ir.Value:
        return graphs.add_constant(self.node, "constant", np.asarray(array))

    def _values(self, operands: tuple[Operand, ...]) -> list[Maybe]:
        return [self.constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in operands]

    def several(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        role = f"{op_type}_{len(self.added)}" if any(node.op_type == op_type for node in self.added) else op_type
        self.added.append(graphs.add_before(self.node, role, op_type, self._values(operands), count, **attributes))
        return self.added[-1].outputs

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *operands, **attributes)[0]

    def finish(self, op_type: str, *operands: Operand, **attributes: Any) -> None:
        """The node itself becomes the last op, so that its result keeps its name."""
        graphs.become(self.node, op_type, self._values(operands), **attributes)
        self.node.domain, self.wrote = "", True

    def replace(self, *results: ir.Value | None) -> None:
        """Removes the node. New values take over its outputs and their names; a missing one must not be in use."""
        taken = set()
        for old, new in itertools.zip_longest(self.node.outputs, results[: len(self.node.outputs)]):
            if graphs.is_used(old):
                if new is None:
                    raise FormError(f"the output {old.name!r}")
                if new.producer() not in self.added or new in taken:
                    new = self.op("Identity", new)
                taken.add(new)
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        graphs.erase(self.node)
        self.wrote = True

    def give_name(self, value: ir.Value) -> None:
        """Hands the node's name to the op that does its work, which is the one that recipes and reports mean."""
        worker = value.producer()
        assert worker is not None
        worker.name, self.node.name = self.node.name, f"{self.node.name}/result"

    def cast(self, value: Operand, dtype: int | ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=int(dtype))

    def to_float(self, value: Operand) -> ir.Value:
        return self.cast(value, FLOAT)

    def sum(self, x: ir.Value, *others: Operand) -> ir.Value:
        """Leaves out those that are None."""
        for other in others:
            x = x if other is None else self.op("Add", x, other)
        return x

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """One dimension, as a scalar."""
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def shape(self, *sizes: Operand | int) -> ir.Value:
        """Scalars and lists of sizes, joined."""
        lists = (ints(size) if isinstance(size, int) else self.op("Reshape", size, ints(-1)) for size in sizes)
        return self.op("Concat", *lists, axis=0)

    def reshape(self, x: Operand, *sizes: Operand | int) -> ir.Value:
        return self.op("Reshape", x, self.shape(*sizes) if sizes else ints(), allowzero=1)

    def count_to(self, limit: Operand) -> ir.Value:
        return self.op("Range", np.int64(0), limit, np.int64(1))

    def unsqueeze(self, x: Operand, *axes: int) -> ir.Value:
        return self.op("Unsqueeze", x, ints(*axes))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def dequantize(self, codes: Operand, scale: Operand, zero_point: Operand = None, *, axis: int = 1) -> ir.Value:
        return self.op("DequantizeLinear", codes, scale, zero_point, axis=axis, output_dtype=FLOAT)
