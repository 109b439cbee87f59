"""Picks and launches the kernel for each op."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Window
from qpipe_dialect.tensors import dtype_of, heads_first, shape_of
from qpipe_dialect.weight_ops import Cast
from qpipe_passes import graph, onnx_ops
from qpipe_passes.graph import producer, users
from qpipe_passes.lower import microkernel, stored
from qpipe_passes.lower.contraction import Contraction, Matrix, check_sizes
from qpipe_passes.lower.cuda import attention, rows
from qpipe_passes.lower.cuda.architectures import Architecture
from qpipe_passes.lower.cuda.contraction import ContractionKernel
from qpipe_passes.lower.cuda.depthwise import DepthwiseKernel
from qpipe_passes.lower.cuda.float16 import FuseFloat16, after_narrowing, before_widening
from qpipe_passes.lower.cuda.kernel import MOST_ELEMENTS, Kernel, Layout
from qpipe_passes.lower.cuda.loader import Loader
from qpipe_passes.lower.cuda.packing import MICROKERNELS
from qpipe_passes.lower.cuda.weights import Dense
from qpipe_passes.lower.expr import Expr, minimum, product, select
from qpipe_passes.lower.kernel_set import KernelSet
from qpipe_passes.lower.matrices import Weights, weights_of
from qpipe_passes.lower.microkernel import Packed
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate

_FLOAT32 = np.dtype(np.float32)


def _is_depthwise(op: ir.OpView) -> bool:
    return isinstance(op, ops.Conv) and Matrix(op).columns == 1 and shape_of(op.weight)[1] == 1


def _source(op: ops.Contraction) -> ir.Value:
    """Two float16 operands are multiplied as they are."""
    return before_widening(op.input) if isinstance(producer(op.weight), Cast) else op.input


def _is_gathered_plainly(op: ops.Contraction) -> bool:
    """Whether ONNX's Gather needs the stored weight too, so that a packed copy would be a second one."""
    values = {op.weight, cast.input} if isinstance(cast := producer(op.weight), Cast) else {op.weight}
    return any(isinstance(user, onnx_ops.Gather) for value in values for user in users(value))


def _launch(
    lowering: Lowering, kernel: Kernel, contraction: Contraction, weights: list[Tensor], extras: tuple[Tensor, ...]
) -> list[Tensor]:
    result = after_narrowing(contraction.op.output)
    inputs = [contraction.source, *weights, *contraction.run_time, *extras]
    [tensor] = kernel.launch(lowering, inputs, [Layout.of_result(result, contraction.shape)])
    if result == contraction.op.output:
        return [tensor]
    graph.replace(result, tensor.to_graph(result))
    return [elementwise([tensor], np.float32, lambda half: half.astype(np.float32))]  # only the dead cast reads it


def _depthwise(lowering: Lowering, isa: Architecture, contraction: Contraction, window: Window) -> list[Tensor]:
    """Compressed or not, these weights are too few to be worth decoding on each call."""
    weights = weights_of(lowering, contraction.op).unshifted()
    steps, extras = weights.scaling(contraction)
    kernel = DepthwiseKernel(isa, window, contraction.groups, contraction.zero_point(np.int32), steps)
    return _launch(lowering, kernel, contraction, [lowering.parameter(weights.numbers[:, 0].T)], extras)


def _pack(isa: Architecture, weights: Weights) -> Packed[Dense] | str:
    if _is_gathered_plainly(weights.op):
        return microkernel.SHARED
    return "it is pruned" if stored.is_pruned(weights.op.weight) else microkernel.pack(MICROKERNELS, isa, weights)


def _packed_at_run_time(weights: Weights, row_type: np.dtype, dtype: np.dtype) -> tuple[Dense, Tensor]:
    layout, element = Dense(row_type, 8 * dtype.itemsize, weights.columns, weights.depth), weights.element()

    def packed(at: list[Expr]) -> Expr:
        column, step = layout.unpacked(at[1:])
        value = element(at[0], minimum(column, layout.columns - 1), minimum(step, layout.depth - 1))
        return select(step < layout.depth, value.astype(dtype), 0)

    return layout, generate((weights.groups, *layout.shape), dtype, packed)


def lower_contraction(lowering: Lowering, isa: Architecture, op: ops.Contraction) -> list[Tensor]:
    extras = tuple(Tensor.of(before_widening(extra)) for extra in op.extras)
    contraction = replace(Contraction.of(op), source=Tensor.of(_source(op)), extras=extras)
    if contraction.window and _is_depthwise(op):
        return _depthwise(lowering, isa, contraction, contraction.window)
    row_type, mma = contraction.source.dtype, isa.mma(contraction.source.dtype)
    assert mma, "why_portable rules this out"
    weights = weights_of(lowering, op, replace(op.accumulation, input=row_type.name))
    if isinstance(packed := _pack(isa, weights), str):
        lowering.program.notice(op, f"its weight is decoded before the kernel on each call, since {packed}")
        layout, *tensors = _packed_at_run_time(weights, row_type, np.dtype(mma.column_type))
        packed = Packed(layout, [])
    else:
        tensors = [lowering.parameter(array) for array in packed.arrays]
    zero_point = contraction.zero_point(row_type)
    steps, extras = packed.scaled(lowering, weights.epilogue(contraction, zero_point))
    height, loader = product(contraction.shape[:-1]), Loader(contraction.window, contraction.groups, contraction.depth)
    tile = packed.layout.tile(height, contraction.groups)
    kernel = ContractionKernel(isa, mma, loader, packed.layout, len(tensors), tile, zero_point, steps)
    return _launch(lowering, kernel, contraction, tensors, extras)


def lower_tied_gather(lowering: Lowering, isa: Architecture, op: ops.Gather) -> list[Tensor]:
    return microkernel.lower_tied_gather(
        lowering, op, lambda matmul: why_portable(isa, matmul) or _pack(isa, weights_of(lowering, matmul))
    )


def lower_layer_norm(lowering: Lowering, isa: Architecture, op: ops.LayerNorm) -> list[Tensor]:
    inputs = [Tensor.of(value) for value in op.operands]
    kernel = rows.LayerNormKernel(isa, op.epsilon, op.quantization, op.centered)
    return kernel.launch(lowering, inputs, [Layout.of_result(result, inputs[0].shape) for result in op.results])


def lower_dynamic_quantize(lowering: Lowering, isa: Architecture, op: ops.DynamicQuantize) -> list[Tensor]:
    source = Tensor.of(op.input)
    outputs = [Layout.of_result(result, source.shape[: len(shape_of(result))]) for result in op.results]
    return rows.DynamicQuantizeKernel(isa).launch(lowering, [source], outputs)


def lower_attention(lowering: Lowering, isa: Architecture, op: ops.Attention) -> list[Tensor]:
    inputs, tokens_first, mma = [Tensor.of(value) for value in op.operands], op.tokens_first, isa.mma(_FLOAT32)
    assert mma, "why_portable rules this out"

    query, key, value = (heads_first(each.shape, tokens_first[which]) for which, each in enumerate(inputs[:3]))
    check_sizes(op, key[:2] + value[:3], query[:2] + key[:3])
    kernel = attention.AttentionKernel(isa, mma, op.scale, tokens_first, op.epilogue)
    return kernel.launch(
        lowering, inputs, [Layout.of_result(op.output, heads_first((*query[:3], value[3]), tokens_first[3]))]
    )


_KERNELS: dict[type, Callable[..., list[Tensor]]] = {
    ops.MatMul: lower_contraction,
    ops.Conv: lower_contraction,
    ops.LayerNorm: lower_layer_norm,
    ops.DynamicQuantize: lower_dynamic_quantize,
    ops.Attention: lower_attention,
}


def why_portable(isa: Architecture, op: ir.OpView) -> str | None:
    """For an op that does more than map elements, why it has no kernel."""
    if isinstance(op, ops.BatchMatMul):
        return "there is no CUDA kernel for a product of two computed tensors"
    if isinstance(op, ops.MatMul) and op.input_block:
        return "there is no CUDA kernel for activations with a scale for each block"
    if type(op) not in _KERNELS:  # it works element by element, which IREE does well
        return None
    if any(math.prod(size or 1 for size in shape_of(each)) > MOST_ELEMENTS for each in (*op.operands, *op.results)):
        return "one of its tensors has over 2 billion elements"
    if isinstance(op, ops.DynamicQuantize):
        count = math.prod(size or 0 for size in shape_of(op.input)[len(shape_of(op.scale)) :])
        return None if 0 < count <= rows.LONGEST else f"a scale covers over {rows.LONGEST} values, or no fixed number"
    if isinstance(op, ops.LayerNorm):
        is_long = (shape_of(op.input)[-1] or 0) > rows.LONGEST
        return f"its rows are longer than {rows.LONGEST}" if is_long else None
    row_type = dtype_of(_source(op)) if isinstance(op, ops.Contraction) else _FLOAT32
    if not isa.mma(row_type) and not _is_depthwise(op):
        return f"the tensor cores of {isa.name} take no {row_type}; those of cuda:sm_80 and later do"
    sizes = [shape_of(each)[3] or 0 for each in (op.query, op.value)] if isinstance(op, ops.Attention) else []
    if any(size % attention.WIDTH or size > attention.MOST_FEATURES for size in sizes):
        return f"the size of its heads is not a multiple of {attention.WIDTH} up to {attention.MOST_FEATURES}"
    return None


@dataclass(frozen=True)
class CudaKernels(KernelSet):
    architecture: Architecture

    preparation = (FuseFloat16(),)

    def spelled_out(self) -> "CudaKernels":
        return CudaKernels(self.architecture.spelled_out())

    def keeps_whole(self, lowering: Lowering, op: ir.OpView) -> bool:
        """Gives notice of an op that is left to the portable lowering."""
        if reason := why_portable(self.architecture, op):
            subject = "the quantize of its input " if isinstance(op, ops.DynamicQuantize) else ""
            lowering.program.notice(op, f"{subject}takes the portable lowering, since {reason}")
        return not reason and type(op) in _KERNELS

    def lower(self, lowering: Lowering, op: ir.OpView) -> list[Tensor]:
        if isinstance(op, ops.Gather):
            return lower_tied_gather(lowering, self.architecture, op)
        return _KERNELS[type(op)](lowering, self.architecture, op) if self.keeps_whole(lowering, op) else []
