"""Stores the constants that only kernels read in the form that IREE compiles fastest.

It spends milliseconds on each global, and looks at every element of a tensor of integers. So constants share pools, and
all pass for floats. A pool is a copy, so the largest constants stay apart, as do all once the pools are full.
"""

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.memory import CACHE_LINE
from qpipe_passes.lower.expr import round_up
from qpipe_passes.lower.native.values import made_by, memory_of
from qpipe_passes.lower.tensor import builtin_type
from qpipe_passes.program import PARAMETERS, Program, named

_SMALL, _LARGE, _POOL, _ALL_POOLS = 64 << 10, 4 << 20, 32 << 20, 96 << 20  # bytes


class Constants:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._places: dict[str | ir.Attribute, tuple[int, int]] = {}
        self._parts: list[list[np.ndarray]] = []  # of each new parameter
        self._pool, self._filled, self._pooled = -1, _POOL, 0
        self._names: list[tuple[str, ir.Type]] = []

    def place(self, value: ir.Value) -> tuple[int, int] | None:
        """The number of the parameter that will hold a constant, and its offset there in bytes."""
        op = made_by(memory_of(value), "util.global.load", "arith.constant")
        if op is None or not value.type.has_static_shape or str(value.type.element_type) == "i1":
            return None
        key = op.attributes["value"] if op.name == "arith.constant" else op.attributes["global"].value
        if key not in self._places:
            array = self._program.store[key] if isinstance(key, str) else np.array(key)
            self._places[key] = self._add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return self._places[key]

    def _add(self, content: np.ndarray) -> tuple[int, int]:
        if content.size > (_LARGE if self._pooled < _ALL_POOLS else _SMALL):
            self._parts.append([np.pad(content, (0, -content.size % 4)) if content.size % 4 else content])
            return len(self._parts) - 1, 0
        if self._filled >= _POOL:
            self._pool, self._filled = len(self._parts), 0
            self._parts.append([])
        offset, size = self._filled, round_up(content.size, CACHE_LINE)
        self._parts[self._pool] += [content, np.zeros(size - content.size, np.uint8)]
        self._filled, self._pooled = offset + size, self._pooled + size
        return self._pool, offset

    def define(self) -> None:
        """Once all have their places."""
        for number, parts in enumerate(self._parts):
            floats = (np.concatenate(parts) if len(parts) > 1 else parts[0]).view(np.float32)
            self._names.append(
                (self._program.store.add(f"constants.{number}", floats), builtin_type(floats.shape, "f4"))
            )
            with ir.InsertionPoint(self._program.main):
                iree_ops.define_global(*self._names[-1], parameter=True)

    def load(self, number: int) -> ir.Value:
        return iree_ops.load_global(*self._names[number])

    def drop_unread(self) -> None:
        """The parameters that now only have a new name."""
        module = self._program.module
        self._program.sweep(keep=(name for name, _ in self._names))
        hosts = [op.operation for op in module.regions[0].blocks[0] if op.operation.name != "hal.executable"]
        loaded = {load.attributes["global"].value for op in hosts for load in named(op, "util.global.load")}
        keys = [*read(module, PARAMETERS, ()), *(name for name, _ in self._names)]
        unread = set(keys) - loaded
        for op in hosts:
            if op.name == "util.global" and op.attributes["sym_name"].value in unread:
                op.erase()
        write(module, PARAMETERS, [key for key in keys if key in loaded])
