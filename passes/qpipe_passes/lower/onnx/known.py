"""Small tensors whose elements the host has, so that shapes and conditions are computed without the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from qpipe_passes.lower.expr import Expr, Index, constant, index, ravel, select
from qpipe_passes.lower.tensor import Tensor, builtin_type, elementwise, empty, generate

MOST_ELEMENTS = 32
HOST_TYPES = tuple(map(np.dtype, (bool, np.int32, np.int64, np.float32)))  # what IREE's virtual machine has


@dataclass(frozen=True, eq=False)
class Known(Tensor):
    """`value` is a copy for the device, which is dropped if nothing reads it."""

    elements: tuple[Expr, ...]

    def __getitem__(self, position: Sequence[Index]) -> Expr:
        return _pick(self.elements, ravel(position, self.shape))

    def reshape(self, shape: Sequence[Index]) -> Tensor:
        if not all(isinstance(size, int) for size in shape):
            return super().reshape(shape)
        return known(self.elements, shape)


@dataclass(frozen=True, eq=False)
class Constant(Tensor):
    array: np.ndarray

    def __getitem__(self, position: Sequence[Index]) -> Expr:
        if self.array.size == 1:
            return constant(self.array.item(), self.dtype)
        if all(isinstance(each, int) for each in position):
            return constant(self.array.flat[ravel(position, self.shape)].item(), self.dtype)
        return super().__getitem__(position)


def _pick(elements: Sequence[Expr], offset: Index) -> Expr:
    if isinstance(offset, int):
        return elements[offset]
    picked = elements[0]
    for number, element in enumerate(elements[1:], 1):
        picked = select(offset.equals(number), element, picked)
    return picked


def known(elements: Sequence[Expr], shape: Sequence[Index]) -> Known:
    dtype = elements[0].dtype
    copy = generate(shape, dtype, lambda at: _pick(elements, ravel(at, shape)))
    return Known(copy.value, copy.shape, dtype, tuple(elements))


def on_host(shape: Sequence[int], body: Callable[[list[Expr]], Expr]) -> Known:
    """Like `generate`. The positions are constants, which IREE folds."""
    return known([body([index(each) for each in at]) for at in np.ndindex(*shape)], shape)


def constant_tensor(array: np.ndarray) -> Constant:
    array = np.asarray(array, order="C")
    if not array.size:
        return Constant(empty(array.shape, array.dtype).value, array.shape, array.dtype, array)
    stored = array.view(np.int8) if array.dtype == bool else array.view(array.dtype.name)
    kind = builtin_type(array.shape, stored.dtype)
    dense = Tensor(arith.constant(kind, ir.DenseElementsAttr.get(stored, type=kind)), array.shape, stored.dtype)
    if array.dtype == bool:
        dense = elementwise([dense], bool, lambda byte: byte.equals(1))
    return Constant(dense.value, array.shape, array.dtype, array)
