"""What every CPU kernel shares: its share of the work, and its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_passes.lower import codings, iree_ops
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.expr import Expr, Index, index, maximum, minimum, product, round_up, select
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes

_WORTH_THREADS = 1 << 18  # multiplies; below it, waking a second thread costs more than it saves
_WORTH_A_TURN = 1 << 25  # about 0.1 ms
_MOST_TURNS = 7  # from 8 on, IREE hands workgroups out in batches
_SMALL_SCRATCH = 128 << 10


def share(units: Index) -> tuple[Expr, Expr]:
    """This workgroup's part of the work. It is one run, so that a thread keeps its rows in its own cache."""
    own, count = iree_ops.workgroup("id"), iree_ops.workgroup("count")
    return own * units // count, (own + 1) * units // count


def _workgroups(lowering: Lowering, work: Index, scratch: Index) -> Index:
    """One for each thread, or several if the work is long, so that a faster core can take over from a slower."""
    if isinstance(work, int) and work < _WORTH_THREADS:
        return 1
    threads = lowering.threads()
    if isinstance(scratch, Expr) or scratch > _SMALL_SCRATCH or (isinstance(work, int) and work < 4 * _WORTH_A_TURN):
        return threads
    return select(threads > 1, threads * minimum(maximum(work // _WORTH_A_TURN // threads, 1), _MOST_TURNS), 1)


def light_workgroups(lowering: Lowering, steps: Index, work: int) -> Index:
    """For a pass over a tensor, with `work` multiplies' worth in each step. With free sizes, most such are tiny."""
    if isinstance(steps, int):
        return _workgroups(lowering, steps * work, 0)
    return select(steps < _WORTH_THREADS // work, 1, lowering.threads())


@dataclass(frozen=True)
class Kernel:
    """The fields and the tensors' types decide the code, so equal kernels are compiled once."""

    name: ClassVar[str]
    isa: Isa

    @property
    def packed(self) -> range:
        """The inputs whose sizes the code does not depend on."""
        return range(0)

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
        updated: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Each workgroup gets `scratch` bytes of its own: a thread's stack is too small.

        Tensors that are `updated` in place become its first outputs.
        """
        outputs, read = [*((each.shape, each.dtype) for each in updated), *outputs], [*inputs, *updated]
        workgroups = _workgroups(lowering, work, scratch)
        results = [(tuple(shape), np.dtype(dtype)) for shape, dtype in outputs]
        if has_scratch := isinstance(scratch, Expr) or scratch > 0:
            # IREE reuses this memory only between equal sizes, so there should be few of those.
            size = (
                round_up(scratch, CACHE_LINE) if isinstance(scratch, Expr) else 1 << max(14, (scratch - 1).bit_length())
            )
            results.append(((workgroups, size), np.dtype(np.int8)))
        shapes = (() if number in self.packed else each.shape for number, each in enumerate(inputs))
        layouts = [*zip(shapes, (each.dtype for each in inputs), strict=True), *results]
        blank, words = codings.take_out(self)
        numbers = [*(size for shape, _ in layouts for size in dynamic_sizes(shape)), *map(index, words)]

        def body(bindings: list[ir.Value], arguments: list[Expr]) -> None:
            given = iter(arguments)
            buffers = [_bind(binding, *layout, given) for binding, layout in zip(bindings, layouts, strict=True)]
            own = buffers[-1] + iree_ops.workgroup("id") * buffers[-1].shape[1] if has_scratch else None
            kernel = codings.put_back(blank, given)
            kernel.emit(buffers[: len(inputs)], buffers[len(inputs) : len(inputs) + len(outputs)], own)

        key = blank, tuple((builtin_type(shape, dtype), dtype) for shape, dtype in layouts)
        if key not in lowering.kernels:
            lowering.kernels[key] = f"{self.name}_{len(lowering.kernels)}"
            with lowering.at_top():
                iree_ops.define_executable(lowering.kernels[key], len(layouts), len(numbers), body)
        values = iree_ops.dispatch(
            lowering.kernels[key],
            index(workgroups),
            [each.value for each in numbers] + [each.value for each in read],
            [size for each in read for size in dynamic_sizes(each.shape)],
            [builtin_type(*result) for result in results],
            [size for shape, _ in results for size in dynamic_sizes(shape)],
            in_place=len(updated),
        )
        return [Tensor(value, *result) for value, result in zip(values[: len(outputs)], results, strict=False)]


def _bind(binding: ir.Value, shape: Sequence[Index], dtype: np.dtype, numbers: Iterator[Expr]) -> Buffer:
    sizes = tuple(size if isinstance(size, int) else next(numbers) for size in shape)
    return Buffer.of(iree_ops.bytes_of(binding, index(product(sizes) * dtype.itemsize)), dtype, sizes)
