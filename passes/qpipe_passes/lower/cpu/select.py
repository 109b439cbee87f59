"""Picks and launches the kernel for each op."""

from typing import Any

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import Contraction, IntegerWeights, check_sizes, windowed_shape, zero_point_as
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.attention import AttentionKernel, panel_width
from qpipe_passes.lower.cpu.channelwise import DepthwiseKernel, MaxPoolKernel
from qpipe_passes.lower.cpu.contraction import ContractionKernel
from qpipe_passes.lower.cpu.isa import FLOAT, Isa
from qpipe_passes.lower.cpu.layer_norm import LayerNormKernel
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.panels import Panels, PanelsWithExtras, risky_pairs, saturates_often
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS
from qpipe_passes.lower.expr import ceil_div, minimum, product, round_up
from qpipe_passes.lower.portable import contraction as portable
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, generate


def _pack(isa: Isa, weights: np.ndarray) -> tuple[Panels, tuple[np.ndarray, ...]]:
    dot = FLOAT if weights.dtype == np.float32 else isa.dot
    if dot.saturates and saturates_often(weights, isa):
        dot = isa.exact_dot
    layout = isa, dot, tiling.panel_vectors(isa, weights.shape[1]), ceil_div(weights.shape[2], dot.depth)
    if dot.saturates and risky_pairs(weights).any():
        panels = PanelsWithExtras(*layout)
        return panels, panels.split(panels.pack(weights))
    return Panels(*layout), (Panels(*layout).pack(weights),)


def _general(
    lowering: Lowering,
    isa: Isa,
    contraction: Contraction,
    weights: np.ndarray,
    steps: tuple[Step, ...],
    extras: tuple[Tensor, ...],
) -> list[Tensor]:
    panels, arrays = _pack(isa, weights)
    padding = zero_point_as(contraction.quantization, np.uint8) if contraction.quantization else 0
    loader = Loader(contraction.window, contraction.groups, contraction.depth, padding, 4 * isa.lanes)
    rows = product(contraction.shape[:-1])
    height = tiling.tile_rows(isa, panels.dot, panels.vectors, rows)
    tiles = tiling.block_tiles(rows, height, 4 * panels.steps, sum(array.nbytes for array in arrays))
    kernel = ContractionKernel(isa, loader, panels, len(arrays), contraction.columns, height, tiles, steps)
    inputs = [contraction.source, *map(lowering.parameter, arrays), *extras]
    outputs = [(contraction.shape, contraction.dtype)]
    return kernel.launch(lowering, inputs, outputs, work=(rows + 4) * weights.size, scratch=kernel.scratch)


def lower_contraction(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    if not read(op, "quantization") and not isinstance(producer(op.weight), ops.Weight):
        lowering.program.notice(op, "takes the portable lowering: no kernel decodes its weight")
        return [portable.lower_contraction(lowering, op)]
    contraction = Contraction.of(op)
    quantization, window = contraction.quantization, contraction.window
    depthwise = window is not None and contraction.columns == 1 and contraction.depth == product(window.sizes)
    if quantization:
        integers = IntegerWeights.of(lowering, contraction, 0) if depthwise else None
        if integers is None or ADD_ROW_SUMS in integers.steps:
            integers, depthwise = IntegerWeights.of(lowering, contraction, zero_point_as(quantization, np.uint8)), False
        weights, steps, extras = integers.codes, integers.steps, integers.extras
    else:
        weights, steps, extras = (
            contraction.arrange(lowering.program.array(op.weight)),
            contraction.steps,
            contraction.extras,
        )
    if window is None or not depthwise:
        return _general(lowering, isa, contraction, weights, steps, extras)
    kernel = DepthwiseKernel(isa, window, quantization.zero_point if quantization else 0, steps)
    inputs = [contraction.source, lowering.parameter(weights[:, 0].T), *extras]
    return kernel.launch(
        lowering, inputs, [(contraction.shape, contraction.dtype)], work=kernel.work(contraction.shape)
    )


def lower_max_pool(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    source, kernel = Tensor.of(op.input), MaxPoolKernel(isa, read(op, "window"))
    shape = windowed_shape(op, source, kernel.window, source.shape[-1])
    return kernel.launch(lowering, [source], [(shape, source.dtype)], work=kernel.work(shape))


def lower_layer_norm(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    inputs = [Tensor.of(value) for value in op.operands]
    outputs = [(inputs[0].shape, dtype_of(result)) for result in op.results]
    kernel = LayerNormKernel(isa, read(op, "epsilon"), read(op, "quantization"))
    return kernel.launch(lowering, inputs, outputs, work=16 * product(inputs[0].shape))


def _keys_first(mask: Tensor, queries: Any, width: int) -> Tensor:
    batches, heads, rows, keys = mask.shape
    if isinstance(rows, int) and rows == 1:
        return mask.reshape((batches, heads, keys, 1))
    shape = (batches, heads, keys, round_up(queries, width))
    return generate(shape, mask.dtype, lambda at: mask[at[0], at[1], minimum(at[3], rows - 1), at[2]])


def lower_attention(lowering: Lowering, isa: Isa, op: Any) -> list[Tensor]:
    tokens_first, width = read(op, "tokens_first"), panel_width(isa)
    inputs = [Tensor.of(value) for value in (op.query, op.key, op.value)]

    def arranged(shape: Any, which: int) -> Any:
        return (shape[0], shape[2], shape[1], shape[3]) if tokens_first[which] else shape

    query, key, value = (arranged(each.shape, which) for which, each in enumerate(inputs))
    check_sizes(op, key[:2] + value[:3], query[:2] + key[:3])
    if op.mask is not None:
        inputs.append(_keys_first(Tensor.of(op.mask), query[2], width))
    kernel = AttentionKernel(isa, read(op, "scale"), tokens_first, read(op, "epilogue"))
    outputs = [(arranged((*query[:3], value[3]), 3), dtype_of(op.output))]
    scratch = 4 * width * (1 + query[3] + key[2])
    return kernel.launch(lowering, inputs, outputs, work=8 * product(query) * key[2], scratch=scratch)
