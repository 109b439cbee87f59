"""What every CPU kernel shares: its memory, its share of the work, and its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import memref, vector

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.expr import Expr, Index, constant, index, mlir_type, product, round_up
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes

CACHE_LINE = 64
_WORTH_THREADS = 1 << 18  # multiplies; below it, waking a second thread costs more than it saves


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's memory, addressed by flat offsets in elements."""

    memory: Any  # a memref of bytes
    dtype: np.dtype[Any]
    shape: tuple[Index, ...] = ()
    start: Index = 0  # in bytes

    def _at(self, offset: Index) -> list[ir.Value]:
        return [index(offset * self.dtype.itemsize + self.start).value]

    def __add__(self, offset: Index) -> "Buffer":
        return replace(self, start=self.start + offset * self.dtype.itemsize)

    def view(self, dtype: DTypeLike) -> "Buffer":
        return replace(self, dtype=np.dtype(dtype))

    def load(self, offset: Index, lanes: int) -> Expr:
        size = lanes * self.dtype.itemsize
        return Expr(vector.load(mlir_type(np.int8, size), self.memory, self._at(offset)), np.dtype("i1"), size).view(
            self.dtype
        )

    def load_padded(self, offset: Index, count: int, lanes: int) -> Expr:
        """`count` elements, then zeros."""
        loaded = self.load(offset, count)
        return loaded if count == lanes else loaded.shuffle(range(lanes), constant(0, self.dtype, lanes - count))

    def __getitem__(self, offset: Index) -> Expr:
        return self.load(offset, 1).lane(0)

    def __setitem__(self, offset: Index, value: Expr) -> None:
        vector.store(value.broadcast(value.lanes or 1).view(np.int8).value, self.memory, self._at(offset))

    def prefetch(self, offset: Index, *, level: int = 2) -> None:
        """Asks for a line to be brought to that level of cache. Any address is allowed."""
        memref.prefetch(self.memory, self._at(offset), False, 4 - level, True)


def on_stack(count: int, dtype: DTypeLike) -> Buffer:
    kind = ir.MemRefType.get([count * np.dtype(dtype).itemsize], mlir_type(np.int8))
    return Buffer(memref.alloca(kind, [], [], alignment=CACHE_LINE), np.dtype(dtype))


def share(units: Index) -> tuple[Expr, Expr]:
    """This workgroup's part of the work. It is one run, so that a thread keeps its rows in its own cache."""
    own, count = iree_ops.workgroup("id"), iree_ops.workgroup("count")
    return own * units // count, (own + 1) * units // count


@dataclass(frozen=True)
class Kernel:
    """The fields and the tensors' types decide the code, so equal kernels are compiled once."""

    name: ClassVar[str]
    isa: Isa

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Any) -> None:
        raise NotImplementedError

    def launch(
        self,
        lowering: Lowering,
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[Index], DTypeLike]],
        *,
        work: Index,
        scratch: Index = 0,
    ) -> list[Tensor]:
        """Runs one workgroup on each thread, with `scratch` bytes of its own: a thread's stack is too small."""
        threads = 1 if isinstance(work, int) and work < _WORTH_THREADS else lowering.threads()
        results = [(tuple(shape), np.dtype(dtype)) for shape, dtype in outputs]
        if has_scratch := isinstance(scratch, Expr) or scratch > 0:
            results.append(((threads, round_up(scratch, CACHE_LINE)), np.dtype(np.int8)))
        layouts = [*((each.shape, each.dtype) for each in inputs), *results]
        sizes = [size for shape, _ in layouts for size in dynamic_sizes(shape)]

        def body(bindings: list[ir.Value], numbers: list[Expr]) -> None:
            given = iter(numbers)
            buffers = [_bind(binding, *layout, given) for binding, layout in zip(bindings, layouts, strict=True)]
            own = buffers[-1] + iree_ops.workgroup("id") * buffers[-1].shape[1] if has_scratch else None
            self.emit(buffers[: len(inputs)], buffers[len(inputs) : len(inputs) + len(outputs)], own)

        key = self, tuple((builtin_type(shape, dtype), dtype) for shape, dtype in layouts)
        if key not in lowering.kernels:
            lowering.kernels[key] = f"{self.name}_{len(lowering.kernels)}"
            with lowering.at_top():
                iree_ops.define_executable(lowering.kernels[key], len(layouts), len(sizes), body)
        values = iree_ops.dispatch(
            lowering.kernels[key],
            index(threads),
            [size.value for size in sizes] + [each.value for each in inputs],
            [size for each in inputs for size in dynamic_sizes(each.shape)],
            [builtin_type(*result) for result in results],
            [size for shape, _ in results for size in dynamic_sizes(shape)],
        )
        return [Tensor(value, *result) for value, result in zip(values[: len(outputs)], results, strict=False)]


def _bind(binding: ir.Value, shape: Sequence[Index], dtype: np.dtype[Any], numbers: Iterator[Expr]) -> Buffer:
    sizes = tuple(size if isinstance(size, int) else next(numbers) for size in shape)
    return Buffer(iree_ops.bytes_of(binding, index(product(sizes) * dtype.itemsize)), dtype, sizes)
