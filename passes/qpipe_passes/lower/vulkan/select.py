"""Vulkan's kernels, for each size of device."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.records import Step
from qpipe_passes.lower.expr import Index
from qpipe_passes.lower.gpu.contraction import Plan
from qpipe_passes.lower.gpu.kernel import Kernel, Launcher
from qpipe_passes.lower.gpu.select import GpuKernels
from qpipe_passes.lower.gpu.weights import Dense
from qpipe_passes.lower.vulkan import tiling
from qpipe_passes.lower.vulkan.attention import SharedAttention
from qpipe_passes.lower.vulkan.block import OnVulkan
from qpipe_passes.lower.vulkan.contraction import DotContraction

_DEEP = 128  # shorter sums do not repay the time that lavapipe takes to compile a large tile


@dataclass(frozen=True)
class VulkanKernels(GpuKernels):
    """The fields change only the speed, but the kernels for software need 64-bit integers."""

    accumulators: int  # that fit a thread's registers
    blocks: int  # that keep the device busy
    in_software: bool = False

    lanes = 1

    @property
    def launcher(self) -> Launcher:
        return OnVulkan(8 if self.in_software else 4)  # lavapipe loads 64 bits as fast as 32

    def row_type(self, source: np.dtype) -> np.dtype:
        """More GPUs have an instruction for signed codes. x86 has a faster one for unsigned ones."""
        return np.dtype(np.float32 if source.kind == "f" else np.uint8 if self.in_software else np.int8)

    def contraction_kernel(self, plan: Plan, steps: tuple[Step, ...], rows: Index) -> Kernel:
        loader, weights = plan.loader, plan.weights
        has_words = weights.row_type.kind == "f" or loader.channels % 4 == 0  # or each thread would gather bytes
        if isinstance(rows, int) and rows <= 3 * tiling.FEW_ROWS and has_words:
            return DotContraction(plan, steps, tiling.for_few_rows(rows, weights.steps))
        tilings = [each for each in tiling.TILINGS if each.height * each.width <= self.accumulators]
        if self.in_software and has_words and type(weights) is Dense and weights.depth >= _DEEP:
            tilings[:0] = tiling.IN_SOFTWARE
        return DotContraction(plan, steps, tiling.choose(rows, loader.groups, weights.columns, tilings, self.blocks))

    def attention_kernel(self, op: ops.Attention) -> Kernel:
        return SharedAttention(op.scale, op.tokens_first, op.epilogue, 8 if self.in_software else 4, self.accumulators)


VULKAN_KERNELS = {
    "vulkan-small": VulkanKernels(accumulators=32, blocks=32),
    "vulkan-large": VulkanKernels(accumulators=64, blocks=128),
    "vulkan-software": VulkanKernels(accumulators=64, blocks=4, in_software=True),
}
