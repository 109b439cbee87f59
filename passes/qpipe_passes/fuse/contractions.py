"""Turns each contraction with a weight into one fused op.

The op takes in the dequantize of its input, where that makes the sums integer, and then its bias, residual add,
activations and the closing quantize. Convolutions become channels-last, between transposes that `layout` cancels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops, reference
from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.records import RESIDUAL_STEPS, Step
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape, tensor_type
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH, has_integer_codes
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.graph import (
    before,
    codes_of,
    inverse,
    kind,
    literal,
    node_name,
    only_user,
    onnx_attribute,
    onnx_op,
    operand,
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


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _own_links(program: Program, op: Any) -> list[Link]:
    """The factor and the bias that the op carries itself."""
    axis, bias = channel_axis(op), operand(op, 2)
    alpha, beta = (np.float32(onnx_attribute(op, name, 1.0)) for name in ("alpha", "beta"))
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


def _implies(closing: Step, clamp: Step) -> bool:
    """Whether saturating to the range of the codes already does what the clamp does."""
    if clamp.kind not in ("relu", "clip") or closing.quantization is None:
        return False
    bounds = np.array(clamp.numbers or (0, np.inf), np.float32)
    return tuple(reference.quantize(bounds, closing.quantization)) == closing.quantization.limits


def _fuse(program: Program, contraction: Contraction, links: list[Link]) -> ir.Value:
    op, rank = contraction.op, len(shape_of(contraction.op.result))
    order = channels_last(rank) if kind(op) == "Conv" else tuple(range(rank))

    source, quantization = codes_of(contraction.input)
    scale = zero_point = None
    if isinstance(rounding := producer(source), ops.DynamicDequantize):
        source, scale, zero_point = rounding.operands
    exact = has_integer_codes(contraction.weight, contraction.output_axis) and contraction.depth <= MAX_INTEGER_DEPTH
    separable = scale is None or len(shape_of(scale)) <= separable_axes(op)
    if source != contraction.input and not (exact and separable and dtype_of(source).itemsize == 1):
        program.notice(op, "runs in float: integer sums need 8-bit input, and affine weights with a scale per channel")
        source, quantization, scale, zero_point = contraction.input, None, None, None
    source = transpose(source, (1, 0) if onnx_attribute(op, "transA") else order)

    steps: list[Step] = []
    vectors, residual = [], None
    for link in links:
        step = link.step
        if isinstance(link.extra, np.ndarray):
            vectors.append(program.weight(f"{node_name(link.op)}.{step.kind}", link.extra))
        elif step.kind in RESIDUAL_STEPS:
            extra, coding = codes_of(link.extra)
            residual, step = transpose(extra, order), Step(step.kind, quantization=coding)
        elif link.extra is not None:
            vectors.append(link.extra)
        elif steps and _implies(step, steps[-1]):
            steps.pop()
        steps.append(step)

    shape = shape_of(op.result)
    result = tensor_type([shape[axis] for axis in order], dtype_of(links[-1].op.result if links else op.result))
    operands = source, contraction.weight, vectors, residual
    named = {"epilogue": to_attribute(steps), "input_scale": scale, "input_zero_point": zero_point}
    if kind(op) == "Conv":
        window, groups = window_of(op, static_shape(contraction.weight)[2:]), onnx_attribute(op, "group", 1)
        fused = ops.Conv(*operands, to_attribute(window), to_attribute(groups), result, **named)
    else:
        fused = ops.MatMul(*operands, result, **named)
        write(fused, "transposed", contraction.output_axis == 0 or None)
    write(fused, "quantization", quantization)
    return transpose(fused.output, inverse(order))


@dataclass(frozen=True)
class FuseContractions(Pass):
    name = "fuse-contractions"

    def __call__(self, program: Program) -> None:
        found = find_contractions(program)
        closers = {each: user for each in found if isinstance(user := only_user(each.last.result), ops.Quantize)}
        replacements = []  # made at the end, since the patterns hold on to the old values
        for contraction in found:
            op, links = contraction.op, list(contraction.links)
            if contraction in closers:
                closer = closers[contraction]
                links.append(Link(closer, Step("quantize", quantization=read(closer, "quantization"))))
            last = links[-1].op if links else op
            with before(last, like=op):
                replacements.append((last.result, _fuse(program, contraction, _own_links(program, op) + links)))
        for old, new in replacements:
            replace(old, new)
