"""How a kernel is launched on CUDA, or on its emulation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cuda import emulation
from qpipe_passes.lower.cuda.block import Block, Buffer
from qpipe_passes.lower.expr import Index, index
from qpipe_passes.lower.gpu.block import WARP, WIDEST
from qpipe_passes.lower.gpu.kernel import Kernel, Launcher, Layout, set_block_size
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor


def _bytes_of(binding: ir.Value, size: Index) -> ir.Value:
    """Without "offset: ?", IREE's GPU lowering silently ignores where a binding starts."""
    kind = ir.Type.parse("memref<?xi8, strided<[1], offset: ?>>")
    return iree_ops.create("stream.binding.subspan", [binding, index(0).value, index(size).value], [kind]).result


def _memories(layouts: Sequence[Layout], bindings: list[ir.Value]) -> list[ir.Value]:
    return [_bytes_of(binding, each.size) for each, binding in zip(layouts, bindings, strict=False)]


def _emit(kernel: Kernel, block: Block, layouts: Sequence[Layout], inputs: int, memories: list[ir.Value]) -> None:
    pairs = zip(memories, layouts, strict=True)
    buffers = [Buffer(block=block, memory=memory, size=each.size, **each.for_buffer()) for memory, each in pairs]
    kernel.emit(block, buffers[:inputs], buffers[inputs:])


@dataclass(frozen=True)
class OnCuda(Launcher):
    def emit(self, kernel: Kernel, layouts: Sequence[Layout], inputs: int, bindings: list[ir.Value]) -> None:
        function, memories = set_block_size(kernel, f"subgroup_size = {WARP}"), _memories(layouts, bindings)
        # Left to guess how many blocks should run at once, ptxas spills registers to make room for one more.
        function.attributes["nvvm.minctasm"] = ir.Attribute.parse("1 : i32")
        _emit(kernel, Block(), layouts, inputs, memories)


@dataclass(frozen=True)
class Emulated(Launcher):
    """One core runs all the blocks. A last result is the emulator's memory."""

    def emit(self, kernel: Kernel, layouts: Sequence[Layout], inputs: int, bindings: list[ir.Value]) -> None:
        own, memories = layouts[:-1], _memories(layouts[:-1], bindings)
        block = emulation.EmulatedBlock(iree_ops.bytes_of(bindings[-1], index(emulation.MEMORY)))
        with block.each(index(kernel.blocks([each.shape for each in own])), memories):
            _emit(kernel, block, own, inputs, memories)

    def launch(
        self,
        lowering: Lowering,
        kernel: Kernel,
        inputs: Sequence[Tensor],
        outputs: Sequence[Layout],
        blocks: Index | None = None,
    ) -> list[Tensor]:
        memory = Layout((emulation.MEMORY // 4,), np.dtype(np.int32), WIDEST)
        *results, words = super().launch(lowering, kernel, inputs, [*outputs, memory], 1)
        is_sound = words[emulation.FAULTS // 4,].equals(0)
        iree_ops.check(is_sound, f"a {kernel.name} kernel made an access out of bounds or misaligned")
        return results
