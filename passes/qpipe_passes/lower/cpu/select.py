"""Picks and launches the kernel for each op."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, heads_first, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant, only_user, producer, users
from qpipe_passes.lower.contraction import check_sizes, windowed_shape
from qpipe_passes.lower.cpu import products
from qpipe_passes.lower.cpu.attention import AttentionKernel, panel_width
from qpipe_passes.lower.cpu.causal_attention import lower_causal_attention
from qpipe_passes.lower.cpu.gather import lower_gather
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.layer_norm import LayerNormKernel
from qpipe_passes.lower.cpu.max_pool import MaxPoolKernel
from qpipe_passes.lower.cpu.rows import DynamicQuantizeKernel, ElementwiseKernel
from qpipe_passes.lower.expr import Index, minimum, product, round_up
from qpipe_passes.lower.kernel_set import KernelSet
from qpipe_passes.lower.portable.quantization import elementwise_operands, elementwise_steps
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, generate
from qpipe_passes.op_table import passes_through

_UNKNOWN_ROWS = "the length of its last axis is not fixed"


def lower_elementwise(lowering: Lowering, isa: Isa, op: ops.Elementwise) -> list[Tensor] | str:
    if not shape_of(op.input)[-1]:
        return _UNKNOWN_ROWS
    inputs, kernel = elementwise_operands(op), ElementwiseKernel(isa, elementwise_steps(op))
    return kernel.launch(lowering, inputs, [(inputs[0].shape, dtype_of(op.output))], work=8 * product(inputs[0].shape))


def _without_factors(value: ir.Value) -> list[ir.Value]:
    """The operands of a product with a factor for each channel, which the kernel applies itself, or else the value."""
    op = producer(value)
    if not isinstance(op, onnx_ops.Mul) or only_user(value) is None or op.left.type != value.type:
        return [value]
    is_vector = is_constant(op.right) and shape_of(op.right)[-1:] == shape_of(value)[-1:]
    return list(op.operands) if is_vector and set(shape_of(op.right)[:-1]) <= {1} else [value]


def lower_dynamic_quantize(lowering: Lowering, isa: Isa, op: ops.DynamicQuantize) -> list[Tensor] | str:
    rank = len(shape_of(op.scale))
    if rank == len(shape_of(op.input)) or not shape_of(op.input)[-1]:
        return _UNKNOWN_ROWS
    source, *factors = map(Tensor.of, _without_factors(op.input))
    outputs = [(source.shape, np.uint8), (source.shape[:rank], np.float32), (source.shape[:rank], np.uint8)]
    return DynamicQuantizeKernel(isa).launch(lowering, [source, *factors], outputs, work=16 * product(source.shape))


def lower_max_pool(lowering: Lowering, isa: Isa, op: ops.MaxPool) -> list[Tensor]:
    source, kernel = Tensor.of(op.input), MaxPoolKernel(isa, op.window)
    shape = windowed_shape(op, source, kernel.window, source.shape[-1])
    return kernel.launch(
        lowering, [source], [(shape, source.dtype)], work=product(shape) * product(kernel.window.sizes)
    )


def lower_layer_norm(lowering: Lowering, isa: Isa, op: ops.LayerNorm) -> list[Tensor]:
    inputs = [Tensor.of(value) for value in op.operands]
    outputs = [(inputs[0].shape, dtype_of(result)) for result in op.results]
    kernel = LayerNormKernel(isa, op.epsilon, op.quantization, op.centered)
    return kernel.launch(lowering, inputs, outputs, work=16 * product(inputs[0].shape))


def _keys_first(mask: Tensor, queries: Index, width: int) -> Tensor:
    batches, heads, rows, keys = mask.shape
    if isinstance(rows, int) and rows == 1:
        return mask.reshape((batches, heads, keys, 1))
    shape = (batches, heads, keys, round_up(queries, width))
    return generate(shape, mask.dtype, lambda at: mask[at[0], at[1], minimum(at[3], rows - 1), at[2]])


def _becomes_bytes(value: ir.Value) -> bool:
    """Whether all that reads it rounds it to 8 bits. Outputs do not count, so that a probe gets the same kernel."""

    def rounds(op: ir.OpView) -> bool:
        if isinstance(op, ops.Quantize | ops.DynamicQuantize):
            return dtype_of(op.results[0]).itemsize == 1
        moves = passes_through(op) or (isinstance(op, onnx_ops.Mul) and is_constant(op.right))
        return moves and _becomes_bytes(op.results[0])

    readers = [op for op in users(value) if not isinstance(op, func.ReturnOp)]
    return bool(readers) and all(map(rounds, readers))


def lower_attention(lowering: Lowering, isa: Isa, op: ops.Attention) -> list[Tensor]:
    tokens_first, width = op.tokens_first, panel_width(isa)
    inputs = [Tensor.of(value) for value in (op.query, op.key, op.value)]

    query, key, value = (heads_first(each.shape, tokens_first[which]) for which, each in enumerate(inputs))
    check_sizes(op, key[:2] + value[:3], query[:2] + key[:3])
    if op.mask is not None:
        inputs.append(_keys_first(Tensor.of(op.mask), query[2], width))
    is_bytes = [step.kind for step in op.epilogue] == ["quantize"] and dtype_of(op.output).itemsize == 1
    becomes_bytes = is_bytes or (not op.epilogue and _becomes_bytes(op.output))
    kernel = AttentionKernel(isa, op.scale, tokens_first, op.epilogue, becomes_bytes)
    outputs = [(heads_first((*query[:3], value[3]), tokens_first[3]), dtype_of(op.output))]
    scratch = kernel.scratch(key[2], query[3], value[3])
    return kernel.launch(lowering, inputs, outputs, work=8 * product(query) * key[2], scratch=scratch)


# Each gives the op's results, or the reason why it has no kernel.
_KERNELS: dict[type, Callable[..., list[Tensor] | str]] = {
    ops.MatMul: products.lower_contraction,
    ops.Conv: products.lower_contraction,
    ops.BatchMatMul: products.lower_batch_matmul,
    ops.Elementwise: lower_elementwise,
    ops.DynamicQuantize: lower_dynamic_quantize,
    ops.MaxPool: lower_max_pool,
    ops.LayerNorm: lower_layer_norm,
    ops.Attention: lower_attention,
    ops.CausalAttention: lower_causal_attention,
}


@dataclass(frozen=True)
class CpuKernels(KernelSet):
    isa: Isa

    by_address = True

    def spelled_out(self) -> "CpuKernels":
        return CpuKernels(self.isa.spelled_out())

    def keeps_whole(self, lowering: Lowering, op: ir.OpView) -> bool:
        return type(op) in _KERNELS

    def lower(self, lowering: Lowering, op: ir.OpView) -> list[Tensor]:
        if isinstance(op, onnx_ops.Gather | ops.Gather):
            tied = products.lower_tied_gather(lowering, self.isa, op)
            return tied or (lower_gather(lowering, self.isa, op) if isinstance(op, ops.Gather) else [])
        results = _KERNELS[type(op)](lowering, self.isa, op) if type(op) in _KERNELS else []
        if isinstance(results, str):
            lowering.program.notice(op, f"takes the portable lowering, since {results}")
            return []
        return results
