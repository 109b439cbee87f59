"""Arithmetic on MLIR values with Python's operators.

One formula serves a scalar in a linalg body and a vector in a kernel, which is how the two agree bit for bit.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import arith, llvm, math, vector

INDEX = np.dtype("timedelta64")  # stands for MLIR's `index`, which NumPy has no type for


def mlir_type(dtype: DTypeLike, lanes: int | None = None) -> ir.Type:
    dtype = np.dtype(dtype)
    if dtype == INDEX:
        element = ir.IndexType.get()
    elif dtype.kind == "f":
        element = {2: ir.F16Type, 4: ir.F32Type, 8: ir.F64Type}[dtype.itemsize].get()
    else:
        element = ir.IntegerType.get_signless(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType.get([lanes], element)


def dtype_in(kind: ir.Type) -> np.dtype[Any]:
    """Of a scalar type. An integer counts as signed."""
    name = str(kind)
    return INDEX if name == "index" else np.dtype(bool if name == "i1" else f"{name[0]}{int(name[1:]) // 8}")


@dataclass(frozen=True, eq=False)
class Expr:
    """A scalar, or a vector of `lanes`. The dtype keeps the signedness that MLIR's integers lack."""

    value: Any
    dtype: np.dtype[Any]
    lanes: int | None = None

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until the model runs")

    def _binary(self, other: "Operand", on_floats: Any, on_signed: Any, on_unsigned: Any = None) -> "Expr":
        left, right = matched(self, other)
        build = (
            on_floats if self.dtype.kind == "f" else on_signed if self.dtype.kind == "i" else on_unsigned or on_signed
        )
        return Expr(build(left.value, right.value), self.dtype, left.lanes)

    def __add__(self, other: "Operand") -> "Expr":
        return self if isinstance(other, int) and not other else self._binary(other, arith.addf, arith.addi)

    def __sub__(self, other: "Operand") -> "Expr":
        return self if isinstance(other, int) and not other else self._binary(other, arith.subf, arith.subi)

    def __mul__(self, other: "Operand") -> "Expr":
        return self if isinstance(other, int) and other == 1 else self._binary(other, arith.mulf, arith.muli)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Expr":
        return constant(other, self.dtype, self.lanes) - self

    def __truediv__(self, other: "Operand") -> "Expr":
        return self._binary(other, arith.divf, None)

    def __rtruediv__(self, other: float) -> "Expr":
        return constant(other, self.dtype, self.lanes) / self

    def __floordiv__(self, other: "Operand") -> "Expr":
        """Of numbers that are not negative, as is `%`."""
        return self._binary(other, None, arith.divui)

    def __rfloordiv__(self, other: int) -> "Expr":
        return constant(other, self.dtype, self.lanes) // self

    def __mod__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.remui)

    def __rmod__(self, other: int) -> "Expr":
        return constant(other, self.dtype, self.lanes) % self

    def __and__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.andi)

    def __or__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.ori)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __xor__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.xori)

    def __lshift__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.shli)

    def __rshift__(self, other: "Operand") -> "Expr":
        return self._binary(other, None, arith.shrsi, arith.shrui)

    def _compare(self, other: "Operand", relation: str) -> "Expr":
        left, right = matched(self, other)
        if self.dtype.kind == "f":
            result = arith.cmpf(arith.CmpFPredicate[f"O{relation.upper()}"], left.value, right.value)
        else:
            sign = "" if relation == "eq" else "u" if self.dtype.kind == "u" else "s"
            result = arith.cmpi(arith.CmpIPredicate[sign + relation], left.value, right.value)
        return Expr(result, np.dtype(bool), left.lanes)

    def __lt__(self, other: "Operand") -> "Expr":
        return self._compare(other, "lt")

    def __le__(self, other: "Operand") -> "Expr":
        return self._compare(other, "le")

    def __gt__(self, other: "Operand") -> "Expr":
        return self._compare(other, "gt")

    def __ge__(self, other: "Operand") -> "Expr":
        return self._compare(other, "ge")

    def equals(self, other: "Operand") -> "Expr":
        return self._compare(other, "eq")

    def __neg__(self) -> "Expr":
        return Expr(arith.negf(self.value), self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Expr":
        if self.dtype.kind != "f":
            return select(self < 0, -self, self)
        return Expr(math.absf(self.value), self.dtype, self.lanes)

    def floor(self) -> "Expr":
        return Expr(math.floor(self.value), self.dtype, self.lanes)

    def ceil(self) -> "Expr":
        return Expr(math.ceil(self.value), self.dtype, self.lanes)

    def sqrt(self) -> "Expr":
        return Expr(math.sqrt(self.value), self.dtype, self.lanes)

    def astype(self, dtype: DTypeLike) -> "Expr":
        """The same number in another type."""
        source, target = self.dtype, np.dtype(dtype)
        kind = mlir_type(target, self.lanes)
        if kind == self.value.type:
            return Expr(self.value, target, self.lanes)
        if INDEX in (source, target):
            convert = arith.index_castui if source.kind == "u" else arith.index_cast
        elif source.kind == "f":
            convert = arith.fptosi if target.kind != "f" else arith.extf if target > source else arith.truncf
        elif target.kind == "f":
            if source.itemsize < 4:  # processors convert only from int32
                return self.astype(np.int32).astype(target)
            convert = arith.uitofp if source.kind == "u" else arith.sitofp
        elif target.itemsize < source.itemsize:
            convert = arith.trunci
        else:
            convert = arith.extsi if source.kind == "i" else arith.extui
        return Expr(convert(kind, self.value), target, self.lanes)

    def view(self, dtype: DTypeLike) -> "Expr":
        """The same bits in another type."""
        target = np.dtype(dtype)
        lanes = self.lanes and self.lanes * self.dtype.itemsize // target.itemsize
        kind = mlir_type(target, lanes)
        # IREE rewrites a vector.bitcast that is widened next, and gets zeros.
        cast = llvm.bitcast if lanes else arith.bitcast
        return Expr(self.value if kind == self.value.type else cast(kind, self.value), target, lanes)

    def broadcast(self, lanes: int | None) -> "Expr":
        if lanes == self.lanes:
            return self
        return Expr(vector.broadcast(mlir_type(self.dtype, lanes), self.value), self.dtype, lanes)

    def lane(self, index: int) -> "Expr":
        return Expr(vector.extract(self.value, [], [index]), self.dtype)

    def shuffle(self, order: Sequence[int], other: "Expr | None" = None) -> "Expr":
        """Chosen lanes of this vector followed by `other`."""
        second = self if other is None else other
        return Expr(vector.shuffle(self.value, second.value, list(order)), self.dtype, len(order))

    def total(self, combine: Callable[["Expr", "Expr"], "Expr"] = operator.add) -> "Expr":
        """Combines the lanes, by halves."""
        rest = self
        while rest.lanes and rest.lanes > 1:
            half = rest.lanes // 2
            rest = combine(rest.shuffle(range(half)), rest.shuffle(range(half, 2 * half)))
        return rest.lane(0)


Operand = Expr | float
Index = Expr | int  # an int when it is known at compile time


def constant(number: float, dtype: DTypeLike, lanes: int | None = None) -> Expr:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        attribute = ir.FloatAttr.get(mlir_type(dtype), float(number))
    elif dtype.kind == "b":
        attribute = ir.BoolAttr.get(bool(number))
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        attribute = ir.IntegerAttr.get(mlir_type(dtype), (int(number) + half) % (2 * half) - half)
    if lanes is not None:
        attribute = ir.DenseElementsAttr.get_splat(mlir_type(dtype, lanes), attribute)
    return Expr(arith.constant(attribute.type, attribute), dtype, lanes)


def vector_of(array: np.ndarray) -> Expr:
    attribute = ir.DenseElementsAttr.get(np.ascontiguousarray(array), type=mlir_type(array.dtype, len(array)))
    return Expr(arith.constant(attribute.type, attribute), array.dtype, len(array))


def from_lanes(scalars: Sequence[Expr]) -> Expr:
    dtype, lanes = scalars[0].dtype, len(scalars)
    return Expr(vector.from_elements(mlir_type(dtype, lanes), [each.value for each in scalars]), dtype, lanes)


def index(value: Index) -> Expr:
    return value if isinstance(value, Expr) else constant(value, INDEX)


def number_in(value: ir.Value) -> int | None:
    """The number, if the value is an integer constant."""
    return int(value.owner.value.value) if isinstance(value.owner, arith.ConstantOp) else None


def matched(*operands: Operand) -> list[Expr]:
    """The operands in one type: numbers become constants, and scalars are broadcast."""
    known = [operand for operand in operands if isinstance(operand, Expr)]
    dtype, lanes = known[0].dtype if known else INDEX, next((each.lanes for each in known if each.lanes), None)
    return [each.broadcast(lanes) if isinstance(each, Expr) else constant(each, dtype, lanes) for each in operands]


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    first, second = matched(if_true, if_false)
    first, second = (each.broadcast(each.lanes or condition.lanes) for each in (first, second))
    return Expr(arith.select(condition.value, first.value, second.value), first.dtype, first.lanes)


def maximum(first: Any, second: Any) -> Any:
    """Gives `second` if either is NaN, which makes it one instruction on x86. So does `minimum`."""
    if not isinstance(first, Expr) and not isinstance(second, Expr):
        return max(first, second)
    first, second = matched(first, second)
    return select(first > second, first, second)


def minimum(first: Any, second: Any) -> Any:
    if not isinstance(first, Expr) and not isinstance(second, Expr):
        return min(first, second)
    first, second = matched(first, second)
    return select(first < second, first, second)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    """`left * right + addend`, rounded once."""
    operands = matched(left, right, addend)
    return Expr(math.fma(*(each.value for each in operands)), operands[0].dtype, operands[0].lanes)


def set_bits(word: Expr) -> Expr:
    return Expr(math.ctpop(word.value), word.dtype, word.lanes)


def intrinsic(name: str, operands: Sequence[Expr], dtype: DTypeLike, lanes: int) -> Expr:
    result = llvm.call_intrinsic(mlir_type(dtype, lanes), name, [each.value for each in operands], [], [])
    return Expr(result, np.dtype(dtype), lanes)


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


def round_up(count: Any, size: int) -> Any:
    return ceil_div(count, size) * size


def product(sizes: Sequence[Index]) -> Any:
    total: Index = 1
    for size in sizes:
        total = total * size
    return total


def ravel(position: Sequence[Index], shape: Sequence[Index]) -> Any:
    """The row-major offset of a position."""
    offset: Index = 0
    for coordinate, size in zip(position, shape, strict=True):
        offset = offset * size + coordinate
    return offset


def unravel(offset: Expr, shape: Sequence[Index]) -> list[Expr]:
    position = []
    for size in reversed(shape[1:]):
        position.append(offset % size)
        offset = offset // size
    return [offset, *reversed(position)]
