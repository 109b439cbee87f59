"""Replaces every `qpipe` op, leaving a module that IREE compiles. The store then holds only its parameters."""

from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.errors import Error, suggest
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, kind, replace, users
from qpipe_passes.lower import generation, guards, size_checks, variants
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.cpu.select import CpuKernels
from qpipe_passes.lower.cuda.architectures import ARCHITECTURES
from qpipe_passes.lower.cuda.select import CudaKernels
from qpipe_passes.lower.kernel_set import KernelSet
from qpipe_passes.lower.portable import causal_attention, constants, contraction, expand, quantization, windows
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.lower.vulkan.select import VULKAN_KERNELS
from qpipe_passes.program import PARAMETERS, Program

PORTABLE = "portable"
KERNEL_SETS: dict[str, KernelSet] = {
    PORTABLE: KernelSet(),
    **{name: CpuKernels(isa) for name, isa in ISAS.items()},
    **{name: CudaKernels(architecture) for name, architecture in ARCHITECTURES.items()},
    **VULKAN_KERNELS,
}

_LINALG: dict[type, Callable[..., Tensor | list[Tensor]]] = {
    ops.Quantize: quantization.lower_conversion,
    ops.Dequantize: quantization.lower_conversion,
    ops.DynamicQuantize: quantization.lower_dynamic_quantize,
    ops.DynamicDequantize: quantization.lower_dynamic_dequantize,
    ops.RoundBlocks: quantization.lower_round_blocks,
    ops.Elementwise: quantization.lower_elementwise,
    ops.BatchMatMul: contraction.lower_batch_matmul,
    ops.Gather: constants.lower_gather,
    ops.MatMul: contraction.lower_contraction,
    ops.Conv: contraction.lower_contraction,
    ops.MaxPool: windows.lower_max_pool,
}
_EXPANSIONS: dict[type, Callable[..., list[ir.Value]]] = {  # one may give ops that a later one expands
    ops.CausalAttention: causal_attention.expand_causal_attention,
    ops.LayerNorm: expand.expand_layer_norm,
    ops.Attention: expand.expand_attention,
}


def _parts(option: str) -> list[str]:
    return option.split("+") if option else []


@dataclass(frozen=True)
class Lower(Pass):
    name = "lower"

    isa: str = PORTABLE  # or the instruction set or kind of GPU to generate kernels for
    plain: bool = False  # spell the instruction set's own instructions in plain arithmetic
    guard: str = ""  # processor features to check at load, joined by "+"
    faster: str = ""  # further instruction sets to pick from at load, slowest first, joined by "+"
    subgroup: int = 0  # the width of a GPU's subgroups, to check at load

    def __post_init__(self) -> None:
        for name in (*_parts(self.faster), *([] if self.isa in KERNEL_SETS else [self.isa])):
            if name not in ISAS:
                raise Error(f"there is no instruction set {name!r}. {suggest(name, KERNEL_SETS)}")

    def _kernels_at(self, op: ir.OpView) -> KernelSet:
        kernels = KERNEL_SETS[(self.faster and variants.isa_name_at(op)) or self.isa]
        return kernels.spelled_out() if self.plain else kernels

    def __call__(self, program: Program) -> None:
        lowering = Lowering(program)
        faster = [ISAS[name].spelled_out() if self.plain else ISAS[name] for name in _parts(self.faster)]
        if self.guard:
            guards.require_features(lowering, _parts(self.guard))
        if self.subgroup:
            guards.require_subgroups(lowering, self.subgroup)
        if faster:
            variants.split(lowering, faster)

        def substitute(op: ir.OpView, tensors: Tensor | list[Tensor]) -> None:
            for result, tensor in zip(op.results, tensors if isinstance(tensors, list) else [tensors], strict=True):
                replace(result, tensor.to_graph(result))

        for expanded, expansion in _EXPANSIONS.items():
            for op in program.all_ops():
                if type(op) is expanded and not self._kernels_at(op).keeps_whole(lowering, op):
                    with before(op):
                        for old, new in zip(op.results, expansion(op), strict=True):
                            replace(old, new)
        for op in program.all_ops():
            with before(op):
                size_checks.check_operands(op)
                if tensors := self._kernels_at(op).lower(lowering, op):
                    substitute(op, tensors)
                elif type(op) in _LINALG:
                    substitute(op, _LINALG[type(op)](lowering, op))
        # Most weights are packed by now. What is still read by other ops is decoded in full, users first.
        program.sweep(keep=lowering.parameters.values())
        for op in reversed(program.all_ops()):
            if isinstance(op, (ops.Weight, *ops.CONSTEXPR)):
                readers = [user for user in users(op.output) if not isinstance(user, ops.CONSTEXPR)]
                if readers and isinstance(op, ops.CONSTEXPR):
                    reader = "a fused op" if readers[0].operation.name.startswith("torch_c.") else kind(readers[0])
                    program.notice(op, f"is decoded in full on each call, since {reader} reads it")
                if readers:
                    with before(op):
                        substitute(op, constants.lower_constant(lowering, op))
        for function in program.functions:
            if function != program.main:
                generation.take_buffers(function)
        if faster:
            variants.mark_kernels(lowering, faster)
        write(program.module, PARAMETERS, list(lowering.parameters.values()))
