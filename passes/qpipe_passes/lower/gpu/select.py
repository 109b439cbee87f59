"""Picks and launches the kernel for each op."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Accumulation, Step, Window
from qpipe_dialect.tensors import dtype_of, heads_first, shape_of
from qpipe_dialect.weight_ops import Cast
from qpipe_passes import graph, onnx_ops
from qpipe_passes.graph import producer, users
from qpipe_passes.lower import microkernel, stored
from qpipe_passes.lower.contraction import Contraction, Matrix, check_sizes
from qpipe_passes.lower.expr import Expr, Index, minimum, product, select
from qpipe_passes.lower.gpu import rows
from qpipe_passes.lower.gpu.contraction import Plan
from qpipe_passes.lower.gpu.depthwise import DepthwiseKernel
from qpipe_passes.lower.gpu.float16 import FuseFloat16, after_narrowing, before_widening
from qpipe_passes.lower.gpu.kernel import MOST_ELEMENTS, Kernel, Launcher, Layout
from qpipe_passes.lower.gpu.loader import Loader
from qpipe_passes.lower.gpu.packing import MICROKERNELS
from qpipe_passes.lower.gpu.weights import Dense
from qpipe_passes.lower.kernel_set import KernelSet
from qpipe_passes.lower.matrices import BYTES, BlockWeights, Weights, weights_of
from qpipe_passes.lower.microkernel import Packed
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate

_ROW_TYPES = (*BYTES, "float16", "float32")


def is_depthwise(op: ir.OpView) -> bool:
    return isinstance(op, ops.Conv) and Matrix(op).columns == 1 and shape_of(op.weight)[1] == 1


def source_of(op: ops.Contraction) -> ir.Value:
    """Two float16 operands are read as they are."""
    weight = producer(op.weight)
    is_half = isinstance(weight, Cast) and dtype_of(weight.input) == np.float16
    return before_widening(op.input) if is_half and not op.input_block else op.input


class GpuKernels(KernelSet, ABC):
    preparation = (FuseFloat16(),)
    lanes: ClassVar[int]  # that share a column of weights

    @property
    @abstractmethod
    def launcher(self) -> Launcher: ...

    @abstractmethod
    def row_type(self, source: np.dtype) -> np.dtype:
        """The type in which it multiplies the rows of such a source."""

    @abstractmethod
    def contraction_kernel(self, plan: Plan, steps: tuple[Step, ...], rows: Index) -> Kernel: ...

    @abstractmethod
    def attention_kernel(self, op: ops.Attention) -> Kernel: ...

    def obstacle(self, op: ir.OpView) -> str | None:
        """Why this kind of GPU has no kernel for an op that others have one for."""
        return None

    def why_portable(self, op: ir.OpView) -> str | None:
        """For an op that does more than map elements, why it has no kernel."""
        if isinstance(op, ops.BatchMatMul):
            return "there is no GPU kernel for a product of two computed tensors"
        if type(op) not in _KERNELS:  # it works element by element, which IREE does well
            return None
        shapes = [shape_of(each) for each in (*op.operands, *op.results)]
        if any(math.prod(size or 1 for size in shape) > MOST_ELEMENTS for shape in shapes):
            return "one of its tensors has over 2 billion elements"
        if any(0 in shape for shape in shapes):
            return "one of its tensors is empty"
        if isinstance(op, ops.DynamicQuantize):
            count = math.prod(size or 0 for size in shape_of(op.input)[len(shape_of(op.scale)) :])
            if not 0 < count <= rows.LONGEST:
                return f"a scale covers over {rows.LONGEST} values, or no fixed number"
        if isinstance(op, ops.LayerNorm) and not 0 < (shape_of(op.input)[-1] or 0) <= rows.LONGEST:
            return f"its rows are longer than {rows.LONGEST}, or have no fixed length"
        if isinstance(op, ops.Contraction):
            found = op.accumulation
            if found.input not in _ROW_TYPES or found.accumulator not in ("int32", "float32"):
                return f"there is no GPU kernel that sums {found.input} inputs in {found.accumulator}"
        return self.obstacle(op)

    def keeps_whole(self, lowering: Lowering, op: ir.OpView) -> bool:
        """Gives notice of an op that is left to the portable lowering."""
        if reason := self.why_portable(op):
            subject = "the quantize of its input " if isinstance(op, ops.DynamicQuantize) else ""
            lowering.program.notice(op, f"{subject}takes the portable lowering, since {reason}")
        return not reason and type(op) in _KERNELS

    def lower(self, lowering: Lowering, op: ir.OpView) -> list[Tensor]:
        if isinstance(op, ops.Gather | onnx_ops.Gather):
            return microkernel.lower_tied_gather(
                lowering, op, lambda matmul: self.why_portable(matmul) or _pack(self, _weights(self, lowering, matmul))
            )
        return _KERNELS[type(op)](self, lowering, op) if self.keeps_whole(lowering, op) else []


def _launch(
    gpu: GpuKernels, lowering: Lowering, kernel: Kernel, contraction: Contraction, operands: list[Tensor]
) -> list[Tensor]:
    result = after_narrowing(contraction.op.output)
    outputs = [Layout.of_result(result, contraction.shape)]
    [tensor] = gpu.launcher.launch(lowering, kernel, [contraction.source, *operands], outputs)
    if result == contraction.op.output:
        return [tensor]
    graph.replace(result, tensor.to_graph(result))
    return [elementwise([tensor], np.float32, lambda half: half.astype(np.float32))]  # only the dead cast reads it


def _depthwise(gpu: GpuKernels, lowering: Lowering, contraction: Contraction, window: Window) -> list[Tensor]:
    """Compressed or not, these weights are too few to be worth decoding on each call."""
    weights = weights_of(lowering, contraction.op).unshifted()
    steps, extras = weights.scaling(contraction)
    kernel = DepthwiseKernel(window, contraction.groups, contraction.zero_point(np.int32), steps)
    operands = [lowering.parameter(weights.numbers[:, 0].T), *contraction.run_time, *extras]
    return _launch(gpu, lowering, kernel, contraction, operands)


def _weights(gpu: GpuKernels, lowering: Lowering, op: ops.Contraction) -> Weights:
    accumulation: Accumulation = op.accumulation
    if not op.input_block:
        accumulation = replace(accumulation, input=gpu.row_type(dtype_of(source_of(op))).name)
    return weights_of(lowering, op, accumulation)


def _pack(gpu: GpuKernels, weights: Weights) -> Packed[Dense] | str:
    cast = producer(weights.op.weight)
    if isinstance(cast, Cast) and any(isinstance(user, onnx_ops.Gather) for user in users(cast.input)):
        return microkernel.SHARED  # that Gather needs the stored weight, so a packed copy would be a second one
    return "it is pruned" if stored.is_pruned(weights.op.weight) else microkernel.pack(MICROKERNELS, gpu.lanes, weights)


def _packed_at_run_time(lanes: int, weights: Weights, row_type: np.dtype) -> tuple[Dense, Tensor]:
    dtype = row_type if row_type.kind == "f" else np.dtype(np.int8)
    layout, element = Dense(lanes, row_type, 8 * dtype.itemsize, weights.columns, weights.depth), weights.element()

    def packed(at: list[Expr]) -> Expr:
        column, step = layout.unpacked(at[1:])
        value = element(at[0], minimum(column, layout.columns - 1), minimum(step, layout.depth - 1))
        return select(step < layout.depth, value.astype(dtype), 0)

    return layout, generate((weights.groups, *layout.shape), dtype, packed)


def lower_contraction(gpu: GpuKernels, lowering: Lowering, op: ops.Contraction) -> list[Tensor]:
    extras = tuple(Tensor.of(before_widening(extra)) for extra in op.extras)
    contraction = replace(Contraction.of(op), source=Tensor.of(source_of(op)), extras=extras)
    if contraction.window and is_depthwise(op):
        return _depthwise(gpu, lowering, contraction, contraction.window)
    weights, row_type = _weights(gpu, lowering, op), gpu.row_type(contraction.source.dtype)
    if isinstance(weights, BlockWeights):
        contraction = replace(contraction, source=weights.rows(contraction.source))
    if isinstance(packed := _pack(gpu, weights), str):
        lowering.program.notice(op, f"its weight is decoded before the kernel on each call, since {packed}")
        layout, *tensors = _packed_at_run_time(gpu.lanes, weights, row_type)
        packed = Packed(layout, [])
    else:
        tensors = [lowering.parameter(array) for array in packed.arrays]
    steps, extras = packed.scaled(lowering, weights.epilogue(contraction, contraction.zero_point(row_type)))
    loader = Loader(contraction.window, contraction.groups, contraction.depth)
    is_padded = contraction.window and any(contraction.window.before + contraction.window.after)
    plan = Plan(
        loader, packed.layout, len(tensors), contraction.zero_point(contraction.source.dtype) if is_padded else 0
    )
    kernel = gpu.contraction_kernel(plan, steps, product(contraction.shape[:-1]))
    return _launch(gpu, lowering, kernel, contraction, [*tensors, *contraction.run_time, *extras])


def lower_layer_norm(gpu: GpuKernels, lowering: Lowering, op: ops.LayerNorm) -> list[Tensor]:
    inputs = [Tensor.of(value) for value in op.operands]
    outputs = [Layout.of_result(result, inputs[0].shape) for result in op.results]
    return gpu.launcher.launch(
        lowering, rows.LayerNormKernel(op.epsilon, op.quantization, op.centered), inputs, outputs
    )


def lower_dynamic_quantize(gpu: GpuKernels, lowering: Lowering, op: ops.DynamicQuantize) -> list[Tensor]:
    source = Tensor.of(op.input)
    outputs = [Layout.of_result(result, source.shape[: len(shape_of(result))]) for result in op.results]
    return gpu.launcher.launch(lowering, rows.DynamicQuantizeKernel(), [source], outputs)


def lower_attention(gpu: GpuKernels, lowering: Lowering, op: ops.Attention) -> list[Tensor]:
    inputs, tokens_first = [Tensor.of(value) for value in op.operands], op.tokens_first
    query, key, value = (heads_first(each.shape, tokens_first[which]) for which, each in enumerate(inputs[:3]))
    check_sizes(op, key[:2] + value[:3], query[:2] + key[:3])
    result = Layout.of_result(op.output, heads_first((*query[:3], value[3]), tokens_first[3]))
    return gpu.launcher.launch(lowering, gpu.attention_kernel(op), inputs, [result])


_KERNELS: dict[type, Callable[..., list[Tensor]]] = {
    ops.MatMul: lower_contraction,
    ops.Conv: lower_contraction,
    ops.LayerNorm: lower_layer_norm,
    ops.DynamicQuantize: lower_dynamic_quantize,
    ops.Attention: lower_attention,
}
