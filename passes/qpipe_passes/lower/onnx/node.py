"""One ONNX op as its lowering sees it, and the table of lowerings."""

import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import node_name, producer
from qpipe_passes.lower import iree_ops, state
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, maximum, product
from qpipe_passes.lower.onnx.known import HOST_TYPES, MOST_ELEMENTS, Constant, Known, constant_tensor, on_host
from qpipe_passes.lower.onnx.sizes import Truth, either, equal, every
from qpipe_passes.lower.tensor import Tensor, generate
from qpipe_passes.onnx_ops import OnnxOp
from qpipe_passes.program import Program

Results = Tensor | Sequence[Tensor]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Lowering:
    """A function that takes the node, then its operands, then its attributes by name."""

    function: Callable[..., Results]
    attributes: Mapping[str, tuple[object, ...]]  # each with the values that it may have, if they are few
    host: bool  # whether the host can compute it, on small tensors that it has


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *op_types: str, host: bool = False, like: Callable[..., object] | None = None
) -> Callable[[Function], Function]:
    """Registers a lowering. Its keyword parameters, and those of `like`, are the attributes that the op may have."""

    def register(function: Function) -> Function:
        attributes = {
            name: typing.get_args(each.annotation) if typing.get_origin(each.annotation) is Literal else ()
            for source in (function, like or function)
            for name, each in inspect.signature(source).parameters.items()
            if each.kind is each.KEYWORD_ONLY
        }
        LOWERINGS.update(dict.fromkeys(op_types, Lowering(function, attributes, host)))
        return function

    return register


@dataclass
class Graph:
    """What the nodes of one module share."""

    program: Program
    lower_block: Callable[["Graph", ir.Block], None]
    prefix: str = "onnx"  # of the symbols that it defines
    native: state.Lowering | None = None  # if the passes of `lower/native` follow
    tensors: dict[ir.Value, Tensor] = field(default_factory=dict)
    symbols: int = 0

    def tensor(self, value: ir.Value) -> Tensor:
        if value in self.tensors:
            return self.tensors[value]
        op = producer(value)
        return constant_tensor(op.value) if isinstance(op, onnx_ops.Constant) else Tensor.of(value)

    def bind(self, old: ir.Value, tensor: Tensor) -> None:
        """The users of `old` get `tensor`, and those that are lowered here also get what is known of it."""
        is_unsigned = isinstance(tensor, Constant) and tensor.dtype.kind == "u"  # IREE would fold it to a signed one
        new = (replace(tensor, value=iree_ops.barrier(tensor.value)) if is_unsigned else tensor).to_graph(old)
        self.tensors[new] = tensor
        old.replace_all_uses_with(new)

    def new_symbol(self, stem: str) -> str:
        self.symbols += 1
        return f"{self.prefix}_{stem}_{self.symbols}"

    def at_top(self) -> ir.InsertionPoint:
        return ir.InsertionPoint(self.program.main)


class Node:
    def __init__(self, graph: Graph, op: OnnxOp) -> None:
        self.graph, self.op, self.op_type = graph, op, op.op_type
        self.inputs = [graph.tensor(value) if is_tensor(value) else None for value in op.operands]
        given = [each for each in self.inputs if each is not None]
        results = [result for result in op.results if is_tensor(result)]
        self.on_host = (
            LOWERINGS[self.op_type].host
            and all(isinstance(each, Known | Constant) and each.dtype in HOST_TYPES for each in given)
            and all(dtype_of(result) in HOST_TYPES for result in results)
            and all(0 < math.prod(size or 0 for size in shape_of(result)) <= MOST_ELEMENTS for result in results)
        )

    def __str__(self) -> str:
        return f"node {node_name(self.op)!r} ({self.op_type})"

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the first result."""
        return dtype_of(self.op.results[0])

    @property
    def rank(self) -> int:
        return len(shape_of(self.op.results[0]))

    def check(self, holds: Truth, fault: str) -> None:
        """Stops the call unless the condition holds. `fault` says what the node then has or does."""
        if holds is False and self.op.operation.block == self.graph.program.body:
            raise Error(f"{self} {fault}. Check its attributes and the inputs' shapes.")
        if holds is not True:
            iree_ops.check(constant(False, bool) if holds is False else holds, f"{self} {fault}")

    def check_equal(self, first: Sequence[Index], second: Sequence[Index]) -> None:
        self.check(every(map(equal, first, second)), "has operands that differ in size")

    def shape(self, sizes: Sequence[Index], number: int = 0) -> list[Index]:
        """A result's sizes. Those that its type fixes are taken from there, once they are seen to agree."""
        declared = shape_of(self.op.results[number])
        pairs = list(zip(sizes, declared, strict=True))
        fits = every(equal(size, fixed) for size, fixed in pairs if fixed is not None)
        self.check(fits, f"cannot give its shape {[size or '?' for size in declared]} from these inputs")
        return [size if fixed is None else fixed for size, fixed in pairs]

    def sized(self, sizes: Sequence[Index], number: int = 0) -> list[Index]:
        """The same, for sizes that a bad input could make negative."""
        self.check(every(size >= 0 for size in sizes), "would have a negative size")
        return self.shape([maximum(size, 0) for size in sizes], number)

    def generate(
        self, shape: Sequence[Index], body: Callable[[list[Expr]], Expr], dtype: DTypeLike | None = None
    ) -> Tensor:
        """A result whose every element is computed from its position."""
        if self.on_host:
            return on_host([size for size in shape if isinstance(size, int)], body)
        return generate(shape, self.dtype if dtype is None else dtype, body)

    def read_from(
        self, source: Tensor, shape: Sequence[Index], body: Callable[[list[Expr]], Expr], dtype: DTypeLike | None = None
    ) -> Tensor:
        """The same, for a body that reads `source` at clamped positions. IREE's read divides by the source's sizes."""
        self.check(either(product(source.shape) > 0, equal(product(shape), 0)), "reads from an empty tensor")
        return self.generate(shape, body, dtype)

    def elements(self, tensor: Tensor) -> list[Expr]:
        """All of a tensor of a fixed size, on the host."""
        shape = [size for size in tensor.shape if isinstance(size, int)]
        if len(shape) < tensor.rank:
            raise Error(f"{self} has a list of parameters whose length is not fixed. Fix it with --shape.")
        return [tensor[at] for at in np.ndindex(*shape)]

    def integers(self, tensor: Tensor | None, default: Sequence[Index] = (), length: int | None = None) -> list[Index]:
        """A list of sizes, axes or positions. `length` is the one that it must have."""
        if tensor is None:
            return list(default)
        if isinstance(tensor, Constant):
            return [int(each) for each in tensor.array.flat]
        return [each.astype(INDEX) for each in self.elements(self.of_length(tensor, length))]

    def of_length(self, tensor: Tensor, length: int | None) -> Tensor:
        if length is None or all(isinstance(size, int) for size in tensor.shape):
            return tensor
        self.check(equal(tensor.shape[0], length), f"needs a list of {length} parameters")
        return tensor.reshape([length])
