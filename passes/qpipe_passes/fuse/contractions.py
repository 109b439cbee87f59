"""Turns each contraction with a weight into one fused op.

The op takes in the dequantize of its input, where that lets it accumulate in integers, and then its bias, residual add,
activations and the closing quantize. Convolutions become channels-last, between transposes that `layout` cancels.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape, tensor_type
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH
from qpipe_dialect.weight_ops import integer_block, integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.fuse.epilogues import Epilogue, channels_last, closed, epilogue_of
from qpipe_passes.fuse.planes import in_planes
from qpipe_passes.fuse.transposed import Phases
from qpipe_passes.graph import (
    before,
    codes_of,
    defining_op,
    inverse,
    literal,
    node_name,
    only_user,
    onnx_op,
    producer,
    replace,
    transpose,
)
from qpipe_passes.patterns import (
    Contraction,
    Link,
    as_channels,
    bias_vector,
    channel_axis,
    find_contractions,
    window_of,
)
from qpipe_passes.program import Program


def _own_links(program: Program, op: onnx_ops.Contraction) -> list[Link]:
    """The factor and the bias that the op carries itself."""
    axis, bias = channel_axis(op), op.bias
    alpha, beta = np.float32(op.alpha), np.float32(op.beta)
    links = [Link(op, Step("mul"), as_channels(np.array(alpha), op.result, axis))] if alpha != 1 else []
    if bias is None:
        return links
    if (vector := bias_vector(program, op)) is not None:
        return [*links, Link(op, Step("add"), vector)]
    if beta != 1:
        bias = onnx_op("Mul", [bias, literal(np.array(beta))], bias.type)
    if shape_of(bias) == shape_of(op.result)[1:2]:
        return [*links, Link(op, Step("add"), bias)]
    if shape_of(bias) != shape_of(op.result):
        rows, columns = shape_of(op.result)
        bias = onnx_op("Expand", [bias, literal(np.array([rows or 1, columns]))], op.result.type)
    return [*links, Link(op, Step("add_residual"), bias)]


def _input(program: Program, contraction: Contraction) -> tuple[ir.Value, Quantization | None, dict[str, ir.Value]]:
    """What the fused op reads: codes with fixed or run-time parameters, where it can accumulate those in integers."""
    op, (source, quantization), parameters = contraction.op, codes_of(contraction.input), {}
    if isinstance(decoder := producer(source), ops.DynamicDequantize):
        source, parameters = decoder.codes, {"input_scale": decoder.scale, "input_zero_point": decoder.zero_point}
    if source == contraction.input:
        return source, None, {}
    if not integer_form(contraction.weight, contraction.output_axis):
        reason = "needs integer weights with one scale for each channel"
    elif contraction.depth > MAX_INTEGER_DEPTH:
        reason = f"of {contraction.depth} products could overflow"
    elif parameters and len(shape_of(parameters["input_scale"])) > separable_axes(op):
        reason = "needs one input scale for all its products"
    else:
        return source, quantization, parameters
    program.notice(op, f"fake-quantizes its input and multiplies in float: an int32 accumulator {reason}")
    return contraction.input, None, {}


def _input_block(contraction: Contraction) -> int | None:
    """If the fused op can round its input itself."""
    rounding = producer(contraction.input)
    if not isinstance(rounding, ops.RoundBlocks) or contraction.op.trans_a:
        return None
    return rounding.block if rounding.block == integer_block(contraction.weight, contraction.output_axis) else None


def _across_relu(program: Program, contraction: Contraction, links: list[Link]) -> tuple[ir.Value, list[Link]]:
    """Positive factors after a ReLU, such as the next layer's equalization, go into the scales and the bias."""
    weight, kinds = contraction.weight, [link.step.kind for link in links]
    if kinds not in (["add", "relu", "mul", "quantize"], ["relu", "mul", "quantize"]):
        return weight, links
    (*biases, relu, product, closer), decoder = links, producer(weight)
    if not all(isinstance(link.extra, np.ndarray) for link in (*biases, product)) or only_user(weight) is None:
        return weight, links
    factors = np.asarray(product.extra)
    if (
        not isinstance(decoder, ops.AffineDequantize)
        or decoder.block[contraction.output_axis] != 1
        or factors.min() <= 0
    ):
        return weight, links
    old = program.array(decoder.scale)
    scale = program.weight(f"{node_name(decoder)}.scale", old * factors.reshape(old.shape))
    folded = ops.AffineDequantize(
        decoder.codes, scale, decoder.zero_point, decoder.block, weight.type, mask=decoder.mask
    )
    return folded.output, [
        *(Link(each.op, each.step, np.asarray(each.extra) * factors) for each in biases),
        relu,
        closer,
    ]


def _fuse(program: Program, contraction: Contraction, links: list[Link]) -> ir.Value:
    op, shape = contraction.op, shape_of(contraction.op.result)
    order = channels_last(len(shape)) if isinstance(op, onnx_ops.Convolution) else tuple(range(len(shape)))
    source, quantization, parameters = _input(program, contraction)
    if block := _input_block(contraction):
        source = defining_op(source).operands[0]
    source = transpose(source, (1, 0) if op.trans_a else order)
    dtype = dtype_of(links[-1].op.result if links else op.result)
    weight, sizes, groups = contraction.weight, [shape[axis] for axis in order], op.group
    if not isinstance(op, onnx_ops.ConvTranspose) and (quantization or parameters):
        weight, links = _across_relu(program, contraction, links)
    window = window_of(op, static_shape(weight)[2:]) if isinstance(op, onnx_ops.Convolution) else None
    phases = Phases(op, window) if window and isinstance(op, onnx_ops.ConvTranspose) else None
    if phases:
        weight, window, sizes = phases.weight(program), phases.window, phases.shape
        links = [
            Link(link.op, link.step, phases.vector(link.extra)) if isinstance(link.extra, np.ndarray) else link
            for link in links
        ]

    def contract(codes: ir.Value, coding: Quantization | None, epilogue: Epilogue, dtype: DTypeLike) -> ir.Value:
        steps, vectors, residual = epilogue
        operands, result = (codes, weight, vectors, residual), tensor_type(sizes, dtype)
        fused: ops.Contraction
        if window:
            fused = ops.Conv(*operands, window, groups, result, epilogue=steps, **parameters)
        else:
            fused = ops.MatMul(*operands, result, epilogue=steps, transposed=contraction.output_axis == 0, **parameters)
        fused.quantization, fused.input_block = coding, block
        return fused.output

    parts = epilogue_of(program, links, order), dtype
    if quantization and dtype_of(source).itemsize > 1:
        result = in_planes(program, contract, source, quantization, *parts)
    else:
        result = contract(source, quantization, *parts)
    return transpose(phases.interleave(result) if phases else result, inverse(order))


@dataclass(frozen=True)
class FuseContractions(Pass):
    name = "fuse-contractions"

    def __call__(self, program: Program) -> None:
        found = [(each, closed(each)) for each in find_contractions(program, nested=True)]
        replacements = []  # made at the end, since the patterns hold on to the old values
        for contraction, links in found:
            op = contraction.op
            last = links[-1].op if links else op
            with before(last, like=op):
                replacements.append((last.result, _fuse(program, contraction, _own_links(program, op) + links)))
        for old, new in replacements:
            replace(old, new)
