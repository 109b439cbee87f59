"""Kernels of plain loops over memory, for work in which one step depends on the last. They run on every target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import memref

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.control import for_
from qpipe_passes.lower.cpu.kernel import light_workgroups, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import Expr, Index, ceil_div, index, maximum, minimum, mlir_type, product, ravel
from qpipe_passes.lower.onnx.general import converted
from qpipe_passes.lower.onnx.node import Graph
from qpipe_passes.lower.tensor import Tensor, dynamic_sizes, empty, filled

_WORKGROUPS = 65535  # all that Vulkan allows, since lavapipe silently ends a thread's loops after so many turns in all
_SCALAR_WORK = 64  # multiplies that a kernel of vectors does in the time of one step
_COPIED = 1024  # elements in a row


@dataclass(frozen=True, eq=False)
class _Elements:
    """Memory on any target."""

    value: ir.Value
    dtype: np.dtype[Any]

    def __getitem__(self, offset: Index) -> Expr:
        return Expr(memref.load(self.value, [index(offset).value]), self.dtype)

    def __setitem__(self, offset: Index, element: Expr) -> None:
        memref.store(element.value, self.value, [index(offset).value])


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor inside a kernel."""

    memory: _Elements | Buffer
    shape: tuple[Index, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, position: Sequence[Index]) -> Expr:
        return self.memory[ravel(position, self.shape)]

    def __setitem__(self, position: Sequence[Index], element: Expr) -> None:
        self.memory[ravel(position, self.shape)] = element.astype(self.dtype)


def _stored(tensor: Tensor) -> Tensor:
    """Booleans become bytes. IREE cannot bind a tensor that is always empty, so an unread one stands in."""
    if tensor.is_empty:
        tensor = filled([1], tensor.dtype)
    return converted(tensor, np.uint8) if tensor.dtype == bool else tensor


def _memory(graph: Graph, binding: ir.Value, length: Index, dtype: np.dtype[Any]) -> _Elements | Buffer:
    if graph.native:
        return Buffer.of(iree_ops.bytes_of(binding, index(length * dtype.itemsize)), dtype)
    return _Elements(iree_ops.elements_of(binding, index(maximum(length, 1)), mlir_type(dtype)), dtype)


def _workgroups(graph: Graph, rows: Index, first: Tensor) -> Index:
    if not graph.native:
        return maximum(minimum(rows, _WORKGROUPS), 1)
    return 1 if rows == 1 else light_workgroups(graph.native, product(first.shape), _SCALAR_WORK)


def in_rows(
    graph: Graph,
    rows: Index,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    body: Callable[..., None],
    numbers: Sequence[Index] = (),
) -> list[Tensor]:
    """Calls `body(row, *inputs, *states, *numbers)` for each row, and returns the states as it leaves them.

    Rows run in parallel, so each writes its own part. The body may use no value from outside but its arguments.
    """
    if rows == 0 or all(state.is_empty for state in states):
        return list(states)
    tensors, name = [*inputs, *states], graph.new_symbol("loops")
    stored = list(map(_stored, tensors))
    passed = list(dict.fromkeys(dynamic_sizes([rows, *numbers, *(size for each in tensors for size in each.shape)])))

    def kernel(bindings: list[ir.Value], arguments: list[Expr]) -> None:
        inner: dict[Index, Index] = dict(zip(passed, arguments, strict=True))
        arrays = []
        for binding, tensor, kept in zip(bindings, tensors, stored, strict=True):
            shape = tuple(inner.get(size, size) for size in tensor.shape)
            arrays.append(Array(_memory(graph, binding, product(shape), kept.dtype), shape, kept.dtype))
        count = inner.get(rows, rows)
        with for_(
            *share(count) if graph.native else (iree_ops.workgroup("id"), count, iree_ops.workgroup("count"))
        ) as row:
            body(row, *arrays, *(inner.get(number, number) for number in numbers))

    with graph.at_top():
        iree_ops.define_executable(name, len(tensors), len(passed), kernel, final=False)
    written = stored[len(inputs) :]
    results = iree_ops.dispatch(
        name,
        index(_workgroups(graph, rows, tensors[0])),
        [*(each.value for each in passed), *(each.value for each in stored)],
        [size for each in stored for size in dynamic_sizes(each.shape)],
        [each.value.type for each in written],
        [size for each in written for size in dynamic_sizes(each.shape)],
        in_place=len(written),
    )
    return [
        state if state.is_empty else converted(Tensor(value, kept.shape, kept.dtype), state.dtype)
        for value, kept, state in zip(results, written, states, strict=True)
    ]


def apart_from(graph: Graph, state: Tensor, source: Tensor) -> Tensor:
    """`source`, in memory that cannot be the state's.

    IREE updates a state in place even if the same kernel reads it as an input, and it drops a copy of its own making.
    """
    if source.dtype != state.dtype:
        return source
    length = product(source.shape)

    def copy(row: Expr, old: Array, new: Array) -> None:
        with for_(row * _COPIED, minimum((row + 1) * _COPIED, new.shape[0])) as at:
            new[at,] = old[at,]

    blank = empty([length], source.dtype)
    return in_rows(graph, ceil_div(length, _COPIED), [source.reshape([length])], [blank], copy)[0].reshape(source.shape)
