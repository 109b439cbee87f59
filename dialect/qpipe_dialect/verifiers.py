"""The rules of each op that computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch_mlir import ir

from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS, STEP_NUMBERS, Step, Window
from qpipe_dialect.rules import need, need_quantization, need_shape, need_type, whole_numbers
from qpipe_dialect.tensors import Shape, dtype_of, heads_first, shape_of, static_shape
from qpipe_dialect.weight_ops import integer_block, integer_form

if TYPE_CHECKING:
    from qpipe_dialect import ops

CACHE_TYPES = ("float32", "float16", "int8")
MAX_INTEGER_DEPTH = (2**31 - 1) // (255 * 255)  # the most 8-bit products that an int32 accumulator always holds


def quantize(op: ops.Quantize) -> None:
    need_type(op.input, None, "the input")
    need_type(op.output, op.quantization, "the result")
    need_shape(op.output, shape_of(op.input), "the result")


def dequantize(op: ops.Dequantize) -> None:
    need_type(op.input, op.quantization, "the input")
    need_type(op.output, None, "the result")
    need_shape(op.output, shape_of(op.input), "the result")


def _run_time_parameters(codes: ir.Value, scale: ir.Value, zero_point: ir.Value, shared_axes: int) -> None:
    shape, rank = shape_of(codes), len(shape_of(scale))
    need(dtype_of(codes) == dtype_of(zero_point) == np.uint8, "codes with run-time parameters are uint8")
    need_type(scale, None, "the scale")
    need(rank <= len(shape) - shared_axes, f"the last {shared_axes} axes must share one scale")
    need_shape(scale, shape[:rank], "the scale")
    need_shape(zero_point, shape[:rank], "the zero point")


def dynamic_quantize(op: ops.DynamicQuantize) -> None:
    need_type(op.input, None, "the input")
    need_shape(op.codes, shape_of(op.input), "the codes")
    _run_time_parameters(op.codes, op.scale, op.zero_point, 0)


def dynamic_dequantize(op: ops.DynamicDequantize) -> None:
    _run_time_parameters(op.codes, op.scale, op.zero_point, 0)
    need_type(op.output, None, "the result")
    need_shape(op.output, shape_of(op.codes), "the result")


def round_blocks(op: ops.RoundBlocks) -> None:
    need(op.block > 0, "the block must be positive")
    need(shape_of(op.input) and shape_of(op.input)[-1], "the last axis must be fixed")
    for value, what in (op.input, "the input"), (op.output, "the result"):
        need_type(value, None, what)
    need_shape(op.output, shape_of(op.input), "the result")


def gather(op: ops.Gather) -> None:
    need(dtype_of(op.indices).kind == "i", "indices must be signed integers")
    need(len(static_shape(op.table)) == 2, "the table must have two axes")
    need_type(op.output, None, "the result")
    need_shape(op.output, shape_of(op.indices) + shape_of(op.table)[1:], "the result")


def _epilogue(
    op: ops.WithExtras | ops.BatchMatMul | ops.Attention,
    vectors: Sequence[ir.Value] = (),
    residual: ir.Value | None = None,
) -> None:
    steps = op.epilogue
    for step in steps:
        need(isinstance(step, Step) and step.kind in STEP_NUMBERS, f"a step must be one of {', '.join(STEP_NUMBERS)}")
        fits = [isinstance(each, int | float) for each in step.numbers] == [True] * STEP_NUMBERS[step.kind]
        need(fits, f"{step.kind} takes {STEP_NUMBERS[step.kind]} numbers")
        has_codes = step.kind in ("round", "quantize")
        need(
            step.kind in RESIDUAL_STEPS or has_codes == bool(step.quantization),
            "only round and quantize steps have a #qpipe.quant",
        )
        if step.quantization:
            need_quantization(step.quantization)
    need(all(step.kind != "quantize" for step in steps[:-1]), "only the last step may quantize")
    quantizes = steps and steps[-1].kind == "quantize"
    need_type(op.output, steps[-1].quantization if quantizes else None, "the result")
    residuals = [step for step in steps if step.kind in RESIDUAL_STEPS]
    count = sum(step.kind in BINARY_STEPS for step in steps) - len(residuals)
    need(count == len(vectors), f"the epilogue takes {count} vectors, not {len(vectors)}")
    need(len(residuals) == (residual is not None), "a residual operand needs exactly one step that takes it")
    for vector in vectors:
        need_type(vector, None, "a vector")
        need_shape(vector, shape_of(op.output)[-1:], "a vector")
    if residual is not None:
        need_type(residual, residuals[0].quantization, "the residual")
        need_shape(residual, shape_of(op.output), "the residual")


def _contraction(op: ops.Contraction, depth: int, output_axis: int, shared_axes: int) -> None:
    quantization = op.quantization
    need((op.input_scale is None) == (op.input_zero_point is None), "a run-time scale comes with its zero point")
    if op.input_scale is None or op.input_zero_point is None:
        need_type(op.input, quantization, "the input")
    else:
        need(not quantization, "the input's parameters are either fixed or computed at run time")
        _run_time_parameters(op.input, op.input_scale, op.input_zero_point, shared_axes)
    need_type(op.weight, None, "the weight")
    _epilogue(op, op.vectors, op.residual)
    if op.input_block is not None:
        fits = not op.is_integer and op.input_block == integer_block(op.weight, output_axis)
        need(fits, "input_block needs a float input, and a matrix of int8 numbers with scales in such blocks")
    if op.is_integer:
        need(dtype_of(op.input).itemsize == 1, "an integer accumulator takes 8-bit input")
        need(
            integer_form(op.weight, output_axis), "an integer accumulator needs affine weights with a scale per channel"
        )
        need(depth <= MAX_INTEGER_DEPTH, f"an accumulator of {depth} products could overflow int32")


def matmul(op: ops.MatMul) -> None:
    shape, transposed = static_shape(op.weight), op.transposed
    need(len(shape) == 2, "the weight must have two axes")
    depth, columns = shape[::-1] if transposed else shape
    need(shape_of(op.input)[-1:] == (depth,), f"the input's last axis must have length {depth}")
    need_shape(op.output, (*shape_of(op.input)[:-1], columns), "the result")
    _contraction(op, depth, 0 if transposed else 1, 1)


def batch_matmul(op: ops.BatchMatMul) -> None:
    left, right = shape_of(op.left), shape_of(op.right)
    for value, quantization in ((op.left, op.left_quantization), (op.right, op.right_quantization)):
        need_type(value, quantization, "each operand")
        need(dtype_of(value).itemsize == 1 and len(shape_of(value)) >= 2, "operands are matrices of 8-bit codes")
    need_shape(op.right, (*left[:-2], left[-1], right[-1]), "the right operand")
    need_shape(op.output, (*left[:-1], right[-1]), "the result")
    need((left[-1] or 0) <= MAX_INTEGER_DEPTH, f"an accumulator of {left[-1]} products could overflow int32")
    _epilogue(op)


def elementwise(op: ops.Elementwise) -> None:
    need(shape_of(op.input), "the input needs an axis")
    need_type(op.input, op.quantization, "the input")
    need_shape(op.output, shape_of(op.input), "the result")
    _epilogue(op, op.vectors, op.residual)


def _windowed_shape(shape: Shape, window: Window, channels: int | None) -> Shape:
    rank = len(shape) - 2
    positive = all(whole_numbers(part, rank, 1) for part in (window.sizes, window.strides, window.dilations))
    need(rank > 0 and positive, "the window needs a positive size, stride and dilation for each spatial axis")
    padded = all(whole_numbers(part, rank, 0) for part in (window.before, window.after))
    need(padded, "each spatial axis needs paddings of 0 or more")
    lengths = (
        None if length is None else (length - window.shrink(axis)) // window.strides[axis] + 1
        for axis, length in enumerate(shape[1:-1])
    )
    return (shape[0], *lengths, channels)


def conv(op: ops.Conv) -> None:
    weight, window, groups = static_shape(op.weight), op.window, op.groups
    need(len(weight) > 2 and weight[2:] == window.sizes, "the weight's spatial axes must match the window")
    need(groups > 0 and weight[0] % groups == 0, "groups must divide the output channels")
    need(shape_of(op.input)[-1:] == (weight[1] * groups,), f"the input must have {weight[1] * groups} channels, last")
    need_shape(op.output, _windowed_shape(shape_of(op.input), window, weight[0]), "the result")
    _contraction(op, int(np.prod(weight[1:])), 0, len(weight) - 1)


def max_pool(op: ops.MaxPool) -> None:
    shape = shape_of(op.input)
    need(shape and shape[-1], "the number of channels must be fixed")
    need(dtype_of(op.output) == dtype_of(op.input), "the result must have the input's type")
    need_shape(op.output, _windowed_shape(shape, op.window, shape[-1]), "the result")


def layer_norm(op: ops.LayerNorm) -> None:
    shape, quantization = shape_of(op.input), op.quantization
    need(shape and shape[-1], "the last axis must be fixed")
    need_type(op.input, None, "the input")
    need(op.factors is None or quantization, "factors are for the codes, and need a quantization")
    for value, what in zip(list(op.operands)[1:], ("the scale", "the bias", "the factors"), strict=False):
        need_type(value, None, what)
        need_shape(value, shape[-1:], what)
    need(len(op.results) == 1 + bool(quantization), "there is one result, and a second with a quantization")
    for result, coding in zip(op.results, (None, quantization), strict=False):
        need_type(result, coding, "the result")
        need_shape(result, shape, "the result")


def attention(op: ops.Attention) -> None:
    tensors, tokens_first = (op.query, op.key, op.value, op.output), op.tokens_first
    need(len(tokens_first) == 4, "tokens_first needs an entry for the query, the key, the value and the result")
    need(all(len(shape_of(value)) == 4 and shape_of(value)[3] for value in tensors), "four axes, the last one fixed")

    batch, heads, queries, features = heads_first(shape_of(op.query), tokens_first[0])
    *_, keys, width = heads_first(shape_of(op.value), tokens_first[2])
    for index, sizes in enumerate(((queries, features), (keys, features), (keys, width), (queries, width))):
        need_shape(tensors[index], heads_first((batch, heads, *sizes), tokens_first[index]), f"tensor {index}")
    for value in op.operands:
        need_type(value, None, "each operand")
    if op.mask is not None:
        full = zip(shape_of(op.mask), (batch, heads, queries, keys), strict=False)
        need_shape(op.mask, tuple(1 if size == 1 else wanted for size, wanted in full), "the mask")
        need(len(shape_of(op.mask)) == 4, "the mask must have four axes")
    _epilogue(op)


def causal_attention(op: ops.CausalAttention) -> None:
    shapes = [shape_of(value) for value in (op.query, op.key)]
    need(all(len(shape) == 3 and shape[0] == 1 and shape[2] for shape in shapes), "tensors are [1, token, width]")
    need(op.heads > 0 and op.features and op.key_heads and not op.heads % op.key_heads, "the heads must form groups")
    need(op.window >= 0, "the window must not be negative")
    need(len(op.rotation) in ((0,) if op.features % 2 else (0, 2)), "a rotation has cosines and sines, for pairs")
    widths = [count * op.features for count in (op.heads, op.heads, op.key_heads, op.key_heads)]
    tensors = zip((op.output, op.query, op.key, op.value, *op.rotation), widths + [op.features // 2] * 2, strict=False)
    for value, width in tensors:
        need_type(value, None, "each tensor")
        need_shape(value, (*shapes[0][:2], width), "a tensor")
    need((op.cache is None) == (op.positions is None) == (op.updated is None), "a cache has positions and a result")
    if op.cache is not None and op.positions is not None and op.updated is not None:
        need(dtype_of(op.cache).name in CACHE_TYPES, f"the cache must be one of {', '.join(CACHE_TYPES)}")
        need_shape(op.cache, op.cache_shape(dtype_of(op.cache)), "the cache")
        need(op.updated.type == op.cache.type, "the second result must have the cache's type")
        need(dtype_of(op.positions) == np.int32, "positions are int32")
        need_shape(op.positions, shapes[0][:2], "the positions")
