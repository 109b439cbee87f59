"""CUDA's kernels, which multiply on the tensor cores."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.lower.cuda import attention, tiling
from qpipe_passes.lower.cuda.architectures import Architecture, Mma
from qpipe_passes.lower.cuda.contraction import MmaContraction
from qpipe_passes.lower.cuda.kernel import Emulated, OnCuda
from qpipe_passes.lower.expr import Index
from qpipe_passes.lower.gpu.contraction import Plan
from qpipe_passes.lower.gpu.kernel import Kernel, Launcher
from qpipe_passes.lower.gpu.select import GpuKernels, is_depthwise, source_of
from qpipe_passes.lower.gpu.weights import QUAD

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class CudaKernels(GpuKernels):
    architecture: Architecture

    lanes = QUAD

    def spelled_out(self) -> "CudaKernels":
        return CudaKernels(self.architecture.spelled_out())

    @property
    def launcher(self) -> Launcher:
        return Emulated() if self.architecture.plain else OnCuda()

    def row_type(self, source: np.dtype) -> np.dtype:
        return source

    def _mma(self, row_type: np.dtype) -> Mma:
        mma = self.architecture.mma(row_type)
        assert mma, "`obstacle` rules this out"
        return mma

    def contraction_kernel(self, plan: Plan, steps: tuple[Step, ...], rows: Index) -> Kernel:
        weights = plan.weights
        sizes = rows, plan.loader.groups, weights.columns, weights.steps
        chosen = tiling.choose(*sizes, two_accumulators=weights.row_type == _FLOAT32)
        return MmaContraction(plan, steps, chosen, self.architecture, self._mma(weights.row_type))

    def attention_kernel(self, op: ops.Attention) -> Kernel:
        return attention.MmaAttention(op.scale, op.tokens_first, op.epilogue, self._mma(_FLOAT32))

    def obstacle(self, op: ir.OpView) -> str | None:
        if not isinstance(op, ops.Contraction | ops.Attention) or is_depthwise(op):
            return None
        row_type = dtype_of(source_of(op)) if isinstance(op, ops.Contraction) else _FLOAT32
        if not self.architecture.mma(row_type):
            return f"the tensor cores of {self.architecture.name} take no {row_type}; those of cuda:sm_80 and later do"
        sizes = [shape_of(each)[3] or 0 for each in (op.query, op.value)] if isinstance(op, ops.Attention) else []
        if any(size % attention.WIDTH or size > attention.MOST_FEATURES for size in sizes):
            return f"the size of its heads is not a multiple of {attention.WIDTH} up to {attention.MOST_FEATURES}"
        return None
