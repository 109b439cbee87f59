"""What every CUDA kernel shares: its bindings and its launch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cuda import alignment, emulation
from qpipe_passes.lower.cuda.architectures import WARP, Architecture
from qpipe_passes.lower.cuda.block import THREADS, Block, Buffer, int32
from qpipe_passes.lower.expr import INDEX, Expr, Index, index, maximum, product, select
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes

MOST_ELEMENTS = 2**31 - 2**20  # offsets have 32 bits, and a tile may hang over a tensor's end

_TRANSLATION = (
    "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
    f"workgroup_size = [{THREADS}, 1, 1] subgroup_size = {WARP}>"
)


@dataclass(frozen=True)
class Layout:
    """A tensor that a kernel takes or makes. `alignment` is what its start is sure to have."""

    shape: tuple[Index, ...]
    dtype: np.dtype
    alignment: int

    @staticmethod
    def of_result(value: ir.Value, shape: Sequence[Index]) -> "Layout":
        return Layout(tuple(shape), dtype_of(value), alignment.of_result(value))


def _bytes_of(binding: ir.Value, size: Index) -> ir.Value:
    """Without "offset: ?", IREE's GPU lowering silently ignores where a binding starts."""
    kind = ir.Type.parse("memref<?xi8, strided<[1], offset: ?>>")
    return iree_ops.create("stream.binding.subspan", [binding, index(0).value, index(size).value], [kind]).result


def _if_small_enough(layouts: Sequence[Layout], blocks: Index) -> Expr:
    """Else no block runs, and the call fails at its end. A check between two launches would make the GPU wait."""
    counts = [count for each in layouts if isinstance(count := product(each.shape), Expr)]
    if not counts:
        return index(blocks)
    fits = functools.reduce(maximum, counts) <= MOST_ELEMENTS
    with ir.InsertionPoint.at_block_terminator(ir.InsertionPoint.current.block):
        iree_ops.check(fits, "a tensor has over 2 billion elements; use smaller batches")
    return select(fits, index(blocks), 0)


@dataclass(frozen=True)
class Kernel:
    """The fields and the tensors' layouts decide the code, so equal kernels are compiled once."""

    name: ClassVar[str]
    isa: Architecture

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        """How many to launch, given the shapes of the inputs and then the outputs."""
        raise NotImplementedError

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        """The code of one thread."""
        raise NotImplementedError

    def _body(self, layouts: Sequence[Layout], inputs: int, bindings: list[ir.Value], numbers: list[Expr]) -> None:
        given = iter(numbers)
        shapes = [tuple(size if isinstance(size, int) else next(given) for size in each.shape) for each in layouts]
        sizes = [product(shape) * each.dtype.itemsize for shape, each in zip(shapes, layouts, strict=True)]
        memories = [_bytes_of(*pair) for pair in zip(bindings, sizes, strict=False)]

        def emit(block: Block) -> None:
            narrow = (tuple(size if isinstance(size, int) else int32(size) for size in shape) for shape in shapes)
            buffers = [
                Buffer(block, memory, each.dtype, size, shape, each.alignment)
                for memory, each, size, shape in zip(memories, layouts, sizes, narrow, strict=False)
            ]
            self.emit(block, buffers[:inputs], buffers[inputs:])

        if self.isa.plain:
            block = emulation.EmulatedBlock(iree_ops.bytes_of(bindings[-1], index(emulation.MEMORY)))
            with block.each(index(self.blocks(shapes)), memories):
                emit(block)
        else:
            attributes = ir.InsertionPoint.current.block.owner.attributes
            attributes["translation_info"] = ir.Attribute.parse(_TRANSLATION)
            # Left to guess how many blocks should run at once, ptxas spills registers to make room for one more.
            attributes["nvvm.minctasm"] = ir.Attribute.parse("1 : i32")
            emit(Block())

    def launch(self, lowering: Lowering, inputs: Sequence[Tensor], outputs: Sequence[Layout]) -> list[Tensor]:
        layouts = [*(Layout(each.shape, each.dtype, alignment.of_operand(each)) for each in inputs), *outputs]
        results = [builtin_type(each.shape, each.dtype) for each in outputs]
        results += [builtin_type([emulation.MEMORY // 4], np.int32)] * self.isa.plain
        sizes = [size for each in layouts for size in dynamic_sizes(each.shape)]
        key = self, tuple((builtin_type(each.shape, each.dtype), each.dtype, each.alignment) for each in layouts)
        if key not in lowering.kernels:
            lowering.kernels[key] = f"{self.name}_{len(lowering.kernels)}"  # names must differ across executables
            with lowering.at_top():
                iree_ops.define_executable(
                    lowering.kernels[key],
                    len(inputs) + len(results),
                    len(sizes),
                    lambda bindings, numbers: self._body(layouts, len(inputs), bindings, numbers),
                )
        values = iree_ops.dispatch(
            lowering.kernels[key],
            _if_small_enough(layouts, 1 if self.isa.plain else self.blocks([each.shape for each in layouts])),
            [size.astype(INDEX).value for size in sizes] + [each.value for each in inputs],
            [size for each in inputs for size in dynamic_sizes(each.shape)],
            results,
            [size for each in outputs for size in dynamic_sizes(each.shape)],
        )
        if self.isa.plain:
            faults = Tensor(values[-1], (emulation.MEMORY // 4,), np.dtype(np.int32))[emulation.FAULTS // 4,]
            iree_ops.check(faults.equals(0), f"{lowering.kernels[key]} made an access out of bounds or misaligned")
        return [Tensor(value, each.shape, each.dtype) for value, each in zip(values, outputs, strict=False)]
