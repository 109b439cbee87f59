"""What the lowerings of one module share: its parameters, its kernels and its notices."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read
from qpipe_dialect.store import digest
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import INDEX, Expr, maximum, mlir_type
from qpipe_passes.lower.tensor import Tensor, builtin_type, elementwise
from qpipe_passes.program import Program


class Lowering:
    def __init__(self, program: Program) -> None:
        self.program, self._main = program, program.main
        self.parameters: dict[str, str] = {}  # the store's key for each content
        self.kernels: dict[tuple[Any, Hashable], str] = {}  # the name for each kernel and its tensors' types
        self.packings: dict[Hashable, Any] = {}  # of the weights that copies of a contraction share
        top = program.module.regions[0].blocks[0]
        self._has_threads = any(op.operation.name == "util.global" and read(op, "sym_name") == "threads" for op in top)

    @contextmanager
    def at_top(self) -> Iterator[None]:
        """New ops go into the module, beside the function."""
        with ir.InsertionPoint(self._main), ir.Location.unknown():
            yield

    def parameter(self, array: np.ndarray) -> Tensor:
        """A constant that stays outside the IR. Equal arrays are stored once."""
        if array.dtype == bool:  # IREE would leave such a parameter out of the file
            return elementwise([self.parameter(array.view(np.int8))], bool, lambda byte: byte.equals(1))
        kind, content = builtin_type(array.shape, array.dtype), digest([array])
        if content not in self.parameters:
            # IREE's integers have no sign, and it does not check a parameter's type.
            stored = array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
            self.parameters[content] = self.program.store.add(f"parameter.{len(self.parameters)}", stored)
            with self.at_top():
                iree_ops.define_global(self.parameters[content], kind, parameter=True)
        return Tensor(iree_ops.load_global(self.parameters[content], kind), array.shape, array.dtype)

    def packed(self, array: np.ndarray) -> Tensor:
        """A parameter that IREE must not decode ahead of time."""
        parameter = self.parameter(array)
        return Tensor(iree_ops.barrier(parameter.value), parameter.shape, parameter.dtype)

    def threads(self) -> Expr:
        """How many threads the device has, which is known when the module is loaded."""
        if not self._has_threads:
            self._has_threads = True
            with self.at_top():
                iree_ops.define_global("threads", mlir_type(INDEX))
                with iree_ops.initializer():
                    count = iree_ops.query_device("hal.dispatch", "concurrency", np.int32, 1)
                    iree_ops.store_global("threads", maximum(count, 1).astype(INDEX).value)
        return Expr(iree_ops.load_global("threads", mlir_type(INDEX)), INDEX)
