"""What every kernel for a GPU shares: its tensors and its launch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of
from qpipe_passes.lower import codings, iree_ops
from qpipe_passes.lower.expr import INDEX, Expr, Index, index, maximum, product, select
from qpipe_passes.lower.gpu import alignment
from qpipe_passes.lower.gpu.block import THREADS, int32
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes

MOST_ELEMENTS = 2**31 - 2**20  # offsets have 32 bits, and a tile may hang over a tensor's end


@dataclass(frozen=True)
class Layout:
    """A tensor that a kernel takes or makes. `alignment` is what its start is sure to have."""

    shape: tuple[Index, ...]
    dtype: np.dtype
    alignment: int

    @staticmethod
    def of_result(value: ir.Value, shape: Sequence[Index]) -> "Layout":
        return Layout(tuple(shape), dtype_of(value), alignment.of_result(value))

    @property
    def size(self) -> Index:
        """In bytes."""
        return product(self.shape) * self.dtype.itemsize

    def for_buffer(self) -> dict[str, Any]:
        shape = tuple(size if isinstance(size, int) else int32(size) for size in self.shape)
        return {"dtype": self.dtype, "shape": shape, "alignment": self.alignment}


@dataclass(frozen=True)
class Kernel:
    """The fields and the tensors' layouts decide the code, so those that differ only in scales are compiled once."""

    name: ClassVar[str]

    @property
    def threads(self) -> int:
        return THREADS

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        """How many to launch, given the shapes of the inputs and then the outputs."""
        raise NotImplementedError

    def emit(self, block: Any, inputs: list[Any], outputs: list[Any]) -> None:
        """The code of one thread. It gets the `Block` and the `Buffer`s of the GPU that it is made for."""
        raise NotImplementedError


def set_block_size(kernel: Kernel, options: str = "") -> ir.OpView:
    """Of the kernel whose code is being made, which is returned."""
    function = ir.InsertionPoint.current.block.owner
    function.attributes["translation_info"] = ir.Attribute.parse(
        "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
        f"workgroup_size = [{kernel.threads}, 1, 1] {options}>"
    )
    return function


def _if_small_enough(layouts: Sequence[Layout], blocks: Index) -> Expr:
    """Else no block runs, and the call fails at its end. A check between two launches would make the GPU wait."""
    counts = [count for each in layouts if isinstance(count := product(each.shape), Expr)]
    if not counts:
        return index(blocks)
    fits = functools.reduce(maximum, counts) <= MOST_ELEMENTS
    with ir.InsertionPoint.at_block_terminator(ir.InsertionPoint.current.block):
        iree_ops.check(fits, "a tensor has over 2 billion elements; use smaller batches")
    return select(fits, index(blocks), 0)


class Launcher(ABC):
    @abstractmethod
    def emit(self, kernel: Kernel, layouts: Sequence[Layout], inputs: int, bindings: list[ir.Value]) -> None:
        """The kernel's function. The first `inputs` tensors are read, and the others written."""

    def grid(self, blocks: Expr) -> Sequence[Index]:
        return blocks, 1, 1

    def launch(
        self,
        lowering: Lowering,
        kernel: Kernel,
        inputs: Sequence[Tensor],
        outputs: Sequence[Layout],
        blocks: Index | None = None,
    ) -> list[Tensor]:
        layouts = [*(Layout(each.shape, each.dtype, alignment.of_operand(each)) for each in inputs), *outputs]
        blank, words = codings.take_out(kernel)
        passed = [*(size for each in layouts for size in dynamic_sizes(each.shape)), *map(index, words)]

        def body(bindings: list[ir.Value], numbers: list[Expr]) -> None:
            given = iter(numbers)
            shapes = (tuple(size if isinstance(size, int) else next(given) for size in each.shape) for each in layouts)
            inner = [Layout(shape, each.dtype, each.alignment) for shape, each in zip(shapes, layouts, strict=True)]
            self.emit(codings.put_back(blank, given), inner, len(inputs), bindings)

        kinds = tuple((builtin_type(each.shape, each.dtype), each.dtype, each.alignment) for each in layouts)
        if (key := (blank, (self, kinds))) not in lowering.kernels:
            lowering.kernels[key] = f"{kernel.name}_{len(lowering.kernels)}"  # names must differ across executables
            with lowering.at_top():
                iree_ops.define_executable(lowering.kernels[key], len(layouts), len(passed), body, grid=self.grid)
        values = iree_ops.dispatch(
            lowering.kernels[key],
            _if_small_enough(layouts, blocks or kernel.blocks([each.shape for each in layouts])),
            [number.astype(INDEX).value for number in passed] + [each.value for each in inputs],
            [size for each in inputs for size in dynamic_sizes(each.shape)],
            [builtin_type(each.shape, each.dtype) for each in outputs],
            [size for each in outputs for size in dynamic_sizes(each.shape)],
        )
        return [Tensor(value, each.shape, each.dtype) for value, each in zip(values, outputs, strict=True)]
