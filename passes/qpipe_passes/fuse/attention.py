"""Fuses `softmax(query @ key * scale + mask) @ value` into one op, so that the scores never leave the cache."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of, is_float32, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import (
    BROADCASTS,
    before,
    literal,
    only_user,
    onnx_op,
    producer,
    replace,
    transpose,
)
from qpipe_passes.program import Program

_SWAP_HEADS = (0, 2, 1, 3)


@dataclass(frozen=True)
class AttentionPattern:
    scores: onnx_ops.MatMul  # the first product
    output: onnx_ops.MatMul  # the second
    query: ir.Value
    key: ir.Value  # [batch, head, feature, token]
    mask: ir.Value | None
    scale: float


def _unscaled(program: Program, value: ir.Value) -> tuple[ir.Value, float]:
    """Looks through products with a constant."""
    factor = 1.0
    while isinstance(op := producer(value), onnx_ops.Mul | onnx_ops.Div) and only_user(value) is not None:
        side = 1 if isinstance(op, onnx_ops.Mul) and shape_of(op.right) == shape_of(value) else 0
        other = op.operands[1 - side]
        number = program.scalar(other) if set(shape_of(other)) <= {1} else None
        if not number or op.operands[side].type != value.type:
            break
        value, factor = op.operands[side], factor * (number if isinstance(op, onnx_ops.Mul) else 1 / number)
    return value, factor


def match_attention(program: Program, softmax: ir.OpView) -> AttentionPattern | None:
    if (
        not isinstance(softmax, onnx_ops.Softmax)
        or not is_float32(softmax.result)
        or len(shape_of(softmax.result)) != 4
    ):
        return None
    output, logits = only_user(softmax.result), softmax.input
    if softmax.axis not in (-1, 3) or not isinstance(output, onnx_ops.MatMul):
        return None
    splits: list[tuple[ir.Value, ir.Value | None]] = [(logits, None)]
    if isinstance(add := producer(logits), onnx_ops.Add) and only_user(logits) is not None:
        splits = [(add.left, add.right), (add.right, add.left)]
    for scaled, mask in splits:
        product, scale = _unscaled(program, scaled)
        scores = producer(product)
        if not isinstance(scores, onnx_ops.MatMul) or only_user(product) is None or product.type != logits.type:
            continue
        (query, query_scale), (key, key_scale) = (_unscaled(program, value) for value in scores.operands)
        shapes = [shape_of(value) for value in (query, key, output.weight)]
        alike = all(len(shape) == 4 and shape[:2] == shape_of(logits)[:2] for shape in shapes)
        alike = alike and BROADCASTS not in scores.attributes and BROADCASTS not in output.attributes
        if alike and output.input == softmax.result and shapes[0][3] and shapes[1][2] and shapes[2][3]:
            return AttentionPattern(scores, output, query, key, mask, scale * query_scale * key_scale)
    return None


def _view(value: ir.Value, order: tuple[int, ...] = (0, 1, 2, 3)) -> tuple[ir.Value, bool]:
    """`value` transposed by `order`, as a tensor that the op can read in place, and whether its tokens come first."""
    while isinstance(op := producer(value), onnx_ops.Transpose):
        value, order = op.input, tuple(op.order[axis] for axis in order)
    return (value, True) if order == _SWAP_HEADS else (transpose(value, order), False)


def _fuse(pattern: AttentionPattern) -> None:
    result, steps, mask = pattern.output.result, [], pattern.mask
    swap, closer = None, only_user(result)
    if isinstance(closer, ops.Quantize):
        result, steps = closer.output, [Step("quantize", quantization=closer.quantization)]
    if isinstance(user := only_user(result), onnx_ops.Transpose) and user.order == _SWAP_HEADS:
        result, swap = user.result, user
    with before(pattern.output):
        views = [_view(pattern.query), _view(pattern.key, (0, 1, 3, 2)), _view(pattern.output.weight)]
        if mask is not None and (missing := 4 - len(shape_of(mask))):
            widened = tensor_type((1,) * missing + shape_of(mask), dtype_of(mask))
            mask = onnx_op("Unsqueeze", [mask, literal(np.arange(missing))], widened)
        tokens_first = [*(first for _, first in views), swap is not None]
        fused = ops.Attention(
            *(value for value, _ in views), mask, pattern.scale, tokens_first, result.type, epilogue=steps
        )
    replace(result, fused.output)


@dataclass(frozen=True)
class FuseAttention(Pass):
    name = "fuse-attention"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if pattern := match_attention(program, op):
                _fuse(pattern)
