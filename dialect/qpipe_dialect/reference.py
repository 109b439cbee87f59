"""What each op means, in NumPy."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.blocks import reduce_blocks, spread
from qpipe_dialect.records import BINARY_STEPS, BLOCK_STEP, MIN_SCALE, Quantization, Step, Window
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import shape_of
from qpipe_dialect.weight_ops import Lookup, integer_parts


def quantize(values: np.ndarray, quantization: Quantization) -> np.ndarray:
    low, high = quantization.limits
    with np.errstate(over="ignore"):
        codes = np.rint(values * np.float32(quantization.reciprocal)) + quantization.zero_point
    return np.fmin(np.fmax(codes, low), high).astype(quantization.dtype)  # NaN takes the lowest code


def dequantize(codes: np.ndarray, quantization: Quantization) -> np.ndarray:
    return (codes.astype(np.float32) - quantization.zero_point) * np.float32(quantization.scale)


def _leading(parameters: np.ndarray, rank: int) -> np.ndarray:
    """Run-time parameters line up with a tensor's first axes."""
    return parameters.reshape(parameters.shape + (1,) * (rank - parameters.ndim))


def dynamic_quantize(values: np.ndarray, leading_axes: int) -> list[np.ndarray]:
    axes = tuple(range(leading_axes, values.ndim))
    low, high = values.min(axes, initial=0), values.max(axes, initial=0)
    scale = np.asarray(np.maximum((high - low) / np.float32(255), np.float32(MIN_SCALE)))
    reciprocal = np.asarray(np.float32(1) / scale)
    zero_point = np.asarray(np.rint(-low * reciprocal).clip(0, 255))
    codes = np.rint(values * _leading(reciprocal, values.ndim)) + _leading(zero_point, values.ndim)
    # A NaN has no code. It makes the scale NaN, and so all the values.
    return [np.nan_to_num(codes).clip(0, 255).astype(np.uint8), scale, np.nan_to_num(zero_point).astype(np.uint8)]


def round_blocks(values: np.ndarray, size: int) -> np.ndarray:
    block = (*[1] * (values.ndim - 1), size)
    scale = np.maximum(reduce_blocks(np.maximum, np.abs(values), block) * BLOCK_STEP, np.float32(MIN_SCALE))
    scale = spread(scale, values.shape, block)
    with np.errstate(invalid="ignore"):
        return np.rint(values * (1 / scale)) * scale


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


_UNARY: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "clip": np.clip,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "hard_sigmoid": lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
    "hard_swish": lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.astype(float) ** 3))) / 2,
}


def epilogue(values: np.ndarray, steps: Sequence[Step], extras: Sequence[np.ndarray]) -> np.ndarray:
    operands = iter(extras)
    for step in steps:
        if step.kind in BINARY_STEPS:
            other = dequantize(next(operands), step.quantization) if step.quantization else next(operands)
            values = values + other if step.kind.startswith("add") else values * other
        elif step.quantization:
            values = quantize(values, step.quantization)
            values = dequantize(values, step.quantization) if step.kind == "round" else values
        else:
            values = _UNARY[step.kind](values, *step.numbers).astype(np.float32)
    return values


def _taps(x: np.ndarray, window: Window, padding: float) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """For each position in the window, the input that it sees at every output."""
    padded = np.pad(x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], constant_values=padding)
    for tap in itertools.product(*map(range, window.sizes)):
        index = [slice(None)]
        for axis, position in enumerate(tap):
            start = position * window.dilations[axis]
            index.append(slice(start, start + padded.shape[axis + 1] - window.reach(axis) + 1, window.strides[axis]))
        yield tap, padded[tuple(index)]


def _convolve(x: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    accumulator = sum(
        np.einsum("...gc,gnc->...gn", seen.reshape(*seen.shape[:-1], groups, -1), grouped[(slice(None),) * 3 + tap])
        for tap, seen in _taps(x, window, 0)
    )
    return np.reshape(accumulator, (*np.shape(accumulator)[:-2], len(weight)))


def _contraction(op: ops.MatMul | ops.Conv, value_of: Lookup) -> np.ndarray:
    x = round_blocks(value_of(op.input), op.input_block) if op.input_block else value_of(op.input)
    x, multiplier = x.astype(np.float64), np.ones((), np.float32)  # float64 holds any int32 exactly
    if op.is_integer:
        quantization = op.quantization
        if quantization:
            x -= quantization.zero_point
        elif op.input_zero_point is not None:
            x -= _leading(value_of(op.input_zero_point), x.ndim)
        weight, multiplier = integer_parts(op.weight, op.output_axis, value_of)
        multiplier = multiplier * np.float32(quantization.scale if quantization else 1)
    else:
        weight = value_of(op.weight)
    if isinstance(op, ops.Conv):
        accumulator = _convolve(x, weight, op.window, op.groups)
    else:
        accumulator = x @ (weight.T if op.transposed else weight)
    values = accumulator.astype(np.float32)
    if op.input_scale is not None:
        values = values * _leading(value_of(op.input_scale), values.ndim)
    return epilogue(values * multiplier, op.epilogue, [value_of(extra) for extra in op.extras])


def _batch_matmul(op: ops.BatchMatMul, value_of: Lookup) -> np.ndarray:
    left, right = op.left_quantization, op.right_quantization
    accumulator = (value_of(op.left).astype(np.float64) - left.zero_point) @ (
        value_of(op.right).astype(np.float64) - right.zero_point
    )
    return epilogue(accumulator.astype(np.float32) * np.float32(left.scale * right.scale), op.epilogue, [])


def _max_pool(x: np.ndarray, window: Window) -> np.ndarray:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return np.max([seen for _, seen in _taps(x, window, lowest)], axis=0)


def _layer_norm(op: ops.LayerNorm, value_of: Lookup) -> list[np.ndarray]:
    x = value_of(op.input).astype(np.float64)
    x = x - x.mean(-1, keepdims=True) if op.centered else x
    normal = x / np.sqrt((x * x).mean(-1, keepdims=True) + op.epsilon)
    values = (normal * value_of(op.scale) + value_of(op.bias)).astype(np.float32)
    quantization = op.quantization
    scaled = values if op.factors is None else values * value_of(op.factors)
    return [values, quantize(scaled, quantization)] if quantization else [values]


def _attention(op: ops.Attention, value_of: Lookup) -> np.ndarray:
    *swapped, swap_result = op.tokens_first
    query, key, value = (
        value_of(operand).swapaxes(1, 2) if swap else value_of(operand)
        for operand, swap in zip((op.query, op.key, op.value), swapped, strict=True)
    )
    scores = query @ key.swapaxes(2, 3) * np.float32(op.scale)
    if op.mask is not None:
        scores = scores + value_of(op.mask)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    result = weights / weights.sum(-1, keepdims=True) @ value
    return epilogue(result.swapaxes(1, 2) if swap_result else result, op.epilogue, [])


def _causal_attention(op: ops.CausalAttention, value_of: Lookup) -> np.ndarray:
    def heads(operand: ir.Value, rotation: Sequence[ir.Value] = ()) -> np.ndarray:
        x = np.stack(np.split(array := value_of(operand)[0], array.shape[1] // op.features, 1))
        if rotation:
            (first, second), (cosine, sine) = np.split(x, 2, -1), map(value_of, rotation)
            x = np.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1)
        return x.repeat(op.heads // len(x), 0)

    scores = heads(op.query, op.rotation) @ heads(op.key, op.rotation).swapaxes(1, 2) * np.float32(op.scale)
    behind = np.subtract(*np.indices(scores.shape[1:]))
    scores[:, (behind < 0) | (behind >= (op.window or len(behind)))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.concatenate(weights / weights.sum(-1, keepdims=True) @ heads(op.value), -1)[None]


def evaluate(op: ir.OpView, value_of: Lookup, store: WeightStore) -> list[np.ndarray]:
    """The results of a `qpipe` op. `value_of` gives its operands, and those of its weight's constexpr op."""
    if isinstance(op, ops.CONSTEXPR):
        return [op.decode(value_of)]
    match op:
        case ops.Weight():
            return [op.fetch(store)]
        case ops.DynamicQuantize():
            return dynamic_quantize(value_of(op.input), len(shape_of(op.scale)))
        case ops.DynamicDequantize():
            codes = value_of(op.codes).astype(np.float32)
            scale, zero_point = (_leading(value_of(each), codes.ndim) for each in (op.scale, op.zero_point))
            return [(codes - zero_point) * scale]
        case ops.RoundBlocks():
            return [round_blocks(value_of(op.input), op.block)]
        case ops.BatchMatMul():
            return [_batch_matmul(op, value_of)]
        case ops.Elementwise():
            values, quantization = value_of(op.input), op.quantization
            values = dequantize(values, quantization) if quantization else values
            return [epilogue(values, op.epilogue, [value_of(extra) for extra in op.extras])]
        case ops.Quantize():
            return [quantize(value_of(op.input), op.quantization)]
        case ops.Dequantize():
            return [dequantize(value_of(op.input), op.quantization)]
        case ops.Gather():
            return [value_of(op.table)[value_of(op.indices)]]
        case ops.MatMul() | ops.Conv():
            return [_contraction(op, value_of)]
        case ops.MaxPool():
            return [_max_pool(value_of(op.input), op.window)]
        case ops.LayerNorm():
            return _layer_norm(op, value_of)
        case ops.Attention():
            return [_attention(op, value_of)]
        case ops.CausalAttention(cache=None):
            return [_causal_attention(op, value_of)]
    raise TypeError(f"{op.operation.name} is not a qpipe op")
