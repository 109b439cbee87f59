"""How a gradient passes backwards through each op. They steer estimates, and never make a model's values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.records import Window
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant, kind, onnx_attribute, operand
from qpipe_passes.numerics.hessians import EVERY, tap_slices
from qpipe_passes.patterns import pool_window, window_of

_NUDGE = np.float32(2**-9)
_DATA = {"Pad": 1, "Resize": 1, "qpipe.causal_attention": 3}  # operands. The other floats are settings
_MOST_PLACES = 1 << 24  # that float32 can number


@dataclass(frozen=True)
class Visit:
    """One op in one run."""

    op: Any  # the view of its type
    array: Callable[[ir.Value], np.ndarray]
    gradients: Sequence[np.ndarray | None]  # of its results
    again: Callable[[ir.Value, np.ndarray], list[np.ndarray]]  # its results, with another array for one operand

    @property
    def gradient(self) -> np.ndarray:
        assert self.gradients[0] is not None
        return self.gradients[0]

    def operand(self, index: int) -> np.ndarray:
        return self.array(self.op.operands[index])

    @property
    def result(self) -> np.ndarray:
        return self.array(self.op.results[0])


Rule = Callable[[Visit, int], np.ndarray | None]  # the gradient of one operand, or None if it cannot say
_RULES: dict[str, Rule] = {}


def _rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def adjoint(visit: Visit, index: int) -> np.ndarray | None:
    """An operand that the op reads twice gets a part for each place."""
    rule = _RULES.get(kind(visit.op))
    if rule is None or (gradient := rule(visit, index)) is None:
        return None
    shape = visit.operand(index).shape
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    if spread := tuple(axis for axis, size in enumerate(gradient.shape) if padded[axis] == 1 != size):
        gradient = gradient.sum(spread, keepdims=True).reshape(shape)
    return np.broadcast_to(gradient, padded).reshape(shape)


def _copies(visit: Visit, index: int) -> int:
    return list(visit.op.operands).count(visit.op.operands[index])


@_rule("Add Sub Sum Identity Cast Expand Neg")
def _sum(visit: Visit, index: int) -> np.ndarray:
    return -visit.gradient if (kind(visit.op), index) in (("Sub", 1), ("Neg", 0)) else visit.gradient


@_rule("Mul")
def _product(visit: Visit, index: int) -> np.ndarray:
    return visit.gradient * visit.operand(1 - index)


@_rule("Div")
def _quotient(visit: Visit, index: int) -> np.ndarray:
    return (-visit.gradient * visit.result if index else visit.gradient) / visit.operand(1)


@_rule("Relu Clip Max Min")
def _picked(visit: Visit, index: int) -> np.ndarray:
    return visit.gradient * (visit.result == visit.operand(index))


@_rule("Where")
def _where(visit: Visit, index: int) -> np.ndarray:
    return visit.gradient * (visit.operand(0) == (index == 1))


def _slope(visit: Visit, index: int, least: float) -> np.ndarray:
    x = visit.operand(index)
    step = (np.abs(x) + np.float32(least)) * _NUDGE
    moved = visit.again(visit.op.operands[index], np.asarray(x + step, x.dtype))[0]
    return visit.gradient * (moved - visit.result) / (step * np.float32(_copies(visit, index)))


@_rule("Abs LeakyRelu Log Pow PRelu Reciprocal Sqrt")
def _scale_free(visit: Visit, index: int) -> np.ndarray:
    return _slope(visit, index, 1e-20)


@_rule("Atan Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish Mish Selu Sigmoid Sin Softplus Softsign Tanh")
def _curved(visit: Visit, index: int) -> np.ndarray:
    return _slope(visit, index, 1)


@_rule("Flatten Reshape Squeeze Unsqueeze")
def _reshaped(visit: Visit, _: int) -> np.ndarray:
    return visit.gradient.reshape(visit.operand(0).shape)


@_rule("Transpose")
def _transposed(visit: Visit, _: int) -> np.ndarray:
    return visit.gradient.transpose(np.argsort(visit.op.order))


@_rule("Concat")
def _part(visit: Visit, index: int) -> np.ndarray:
    ends = np.cumsum([visit.array(value).shape[visit.op.axis] for value in visit.op.operands])
    return np.split(visit.gradient, ends, visit.op.axis)[index]


@_rule("DepthToSpace Gather GatherElements GatherND Pad Resize Slice SpaceToDepth Split Tile Trilu")
def _moved(visit: Visit, index: int) -> np.ndarray | None:
    """The op itself says where each value goes, when it is given their numbers."""
    x = visit.operand(0)
    if index or x.size >= _MOST_PLACES or x.dtype != np.float32:
        return None
    if isinstance(visit.op, onnx_ops.Resize) and visit.op.mode != "nearest":
        return _pooled(visit.gradient, x.shape)
    places = visit.again(visit.op.operands[0], np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape))
    total = np.zeros(x.size + 1)
    for numbers, gradient in zip(places, visit.gradients, strict=True):
        if gradient is not None:
            known = np.where((numbers >= 1) & (numbers <= x.size), numbers, 0)  # the rest is a filler
            total += np.bincount(known.astype(np.intp).ravel(), gradient.ravel(), x.size + 1)
    return total[1:].astype(np.float32).reshape(x.shape)


def _pooled(gradient: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """As if each value had come from the nearest place."""
    for axis, length in enumerate(shape):
        if (count := gradient.shape[axis]) != length:
            nearest = np.arange(count) * length // max(count, 1) == np.arange(length)[:, None]
            gradient = np.moveaxis(np.tensordot(nearest.astype(np.float32), gradient, (1, axis)), 0, axis)
    return gradient


@_rule("MatMul Gemm")
def _multiplied(visit: Visit, index: int) -> np.ndarray | None:
    op, gradient = visit.op, visit.gradient
    if index == 2:
        return gradient * np.float32(op.beta)
    left, right = (
        visit.operand(at).T if flip else visit.operand(at) for at, flip in enumerate((op.trans_a, op.trans_b))
    )
    if right.ndim == 2 and not index:
        flat = gradient.reshape(math.prod(left.shape[:-1]), right.shape[1])
        result = (flat @ right.T).reshape(left.shape)
    elif min(left.ndim, right.ndim) < 2:
        return None
    else:
        result = left.swapaxes(-1, -2) @ gradient if index else gradient @ right.swapaxes(-1, -2)
    result = result.T if (op.trans_a, op.trans_b)[index] else result
    return result if op.alpha == 1 else result * np.float32(op.alpha)


def _scattered(visit: Visit, window: Window, parts: Callable[[int, tuple[slice, ...]], np.ndarray]) -> np.ndarray:
    """Adds each tap's part to the places that the tap read."""
    shape, outputs = visit.operand(0).shape, visit.gradient.shape[2:]
    lengths = np.add(shape[2:], window.before) + window.after
    padded = np.zeros((*shape[:2], *lengths), np.float32)
    for number, places in enumerate(tap_slices(window, outputs)):
        padded[places] += parts(number, places)
    return padded[(*EVERY, *(slice(at, at + size) for at, size in zip(window.before, shape[2:], strict=True)))]


@_rule("Conv")
def _convolved(visit: Visit, index: int) -> np.ndarray | None:
    weight, gradient, groups = visit.operand(1), visit.gradient, visit.op.group
    if index or (window := window_of(visit.op, weight.shape[2:])) is None:
        return None
    if weight.shape[:2] == (groups, 1):
        taps = weight.reshape(groups, -1, *[1] * len(window.sizes))
        return _scattered(visit, window, lambda tap, _: gradient * taps[:, tap])
    matrices = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    columns = matrices @ gradient.reshape(len(gradient), groups, len(weight) // groups, -1)
    columns = columns.reshape(len(gradient), groups * weight.shape[1], -1, *gradient.shape[2:])
    return _scattered(visit, window, lambda tap, _: columns[:, :, tap])


@_rule("ConvTranspose")
def _gathered(visit: Visit, index: int) -> np.ndarray | None:
    x, weight, groups = visit.operand(0), visit.operand(1), visit.op.group
    if index or visit.op.output_shape or (window := window_of(visit.op, weight.shape[2:])) is None:
        return None
    padded = np.pad(visit.gradient, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    columns = np.stack([padded[places] for places in tap_slices(window, x.shape[2:])], 2)
    matrices = weight.reshape(groups, len(weight) // groups, -1)
    return (matrices @ columns.reshape(len(x), groups, matrices.shape[2], -1)).reshape(x.shape)


@_rule("AveragePool MaxPool")
def _pool(visit: Visit, _: int) -> np.ndarray | None:
    if (window := pool_window(visit.op)) is None or visit.gradients[0] is None:
        return None
    if isinstance(visit.op, onnx_ops.AveragePool):
        share = visit.gradient / np.float32(math.prod(window.sizes))
        return _scattered(visit, window, lambda *_: share)
    pads = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    padded, left = np.pad(visit.operand(0), pads, constant_values=-np.inf), visit.gradient.copy()

    def won(_: int, places: tuple[slice, ...]) -> np.ndarray:
        part = left * (padded[places] == visit.result)
        np.subtract(left, part, out=left)  # of equal values, only the first counts
        return part

    return _scattered(visit, window, won)


def _reduced_axes(visit: Visit) -> tuple[int, ...]:
    rank, given = visit.operand(0).ndim, operand(visit.op, 1)
    if kind(visit.op).startswith("Global"):
        return tuple(range(2, rank))
    axes = () if given is None else tuple(visit.array(given).ravel() % rank)
    return axes or (() if onnx_attribute(visit.op, "noop_with_empty_axes") else tuple(range(rank)))


@_rule("GlobalAveragePool GlobalMaxPool ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare")
def _reduced(visit: Visit, _: int) -> np.ndarray:
    x, axes, name = visit.operand(0), _reduced_axes(visit), kind(visit.op)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    gradient, result = visit.gradient.reshape(shape), visit.result.reshape(shape)
    if "Max" in name or "Min" in name:
        return gradient * (x == result)
    if name in ("ReduceL2", "ReduceSumSquare"):
        return x * (gradient / result if name == "ReduceL2" else 2 * gradient)
    return gradient if name == "ReduceSum" else gradient * np.float32(result.size / max(x.size, 1))


def _through_softmax(gradient: np.ndarray, result: np.ndarray, axis: int) -> np.ndarray:
    weighted = gradient * result
    weighted -= result * weighted.sum(axis, keepdims=True)
    return weighted


@_rule("Softmax LogSoftmax")
def _softmax(visit: Visit, _: int) -> np.ndarray:
    gradient, axis = visit.gradient, onnx_attribute(visit.op, "axis", -1)
    if isinstance(visit.op, onnx_ops.LogSoftmax):
        return gradient - np.exp(visit.result) * gradient.sum(axis, keepdims=True)
    return _through_softmax(gradient, visit.result, axis)


@_rule("LayerNormalization")
def _layer_norm(visit: Visit, index: int) -> np.ndarray | None:
    if index or visit.gradients[0] is None:
        return None
    x = visit.operand(0)
    axes, gradient = tuple(range(x.ndim)[visit.op.axis :]), visit.gradient * visit.operand(1)
    centred = x - x.mean(axes, keepdims=True)
    variance = np.square(centred).mean(axes, keepdims=True) + np.float32(visit.op.epsilon)
    along = (gradient * centred).mean(axes, keepdims=True) / variance
    return (gradient - gradient.mean(axes, keepdims=True) - centred * along) / np.sqrt(variance)


@_rule("qpipe.causal_attention")
def _causal_attention(visit: Visit, index: int) -> np.ndarray:
    op = visit.op

    def turned(x: np.ndarray, sign: int) -> np.ndarray:
        if not op.rotation:
            return x
        (first, second), (cosine, sine) = np.split(x, 2, -1), map(visit.array, op.rotation)
        return np.concatenate([first * cosine - sign * second * sine, second * cosine + sign * first * sine], -1)

    def heads(x: np.ndarray) -> np.ndarray:
        split = x.reshape(x.shape[1], -1, op.features).swapaxes(0, 1)
        return split.repeat(op.heads // len(split), 0)

    query, key = (turned(heads(visit.operand(at)), 1) for at in (0, 1))
    scores, gradient = query @ key.swapaxes(1, 2) * np.float32(op.scale), heads(visit.gradient)
    behind = np.subtract(*np.indices(scores.shape[1:]))
    scores[:, (behind < 0) | (behind >= (op.window or len(behind)))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    if index == 2:
        result = weights.swapaxes(1, 2) @ gradient
    else:
        slopes = _through_softmax(gradient @ heads(visit.operand(2)).swapaxes(1, 2), weights, -1) * np.float32(op.scale)
        result = turned(slopes.swapaxes(1, 2) @ query if index else slopes @ key, -1)
    shape = visit.operand(index).shape
    return result.reshape(shape[2] // op.features, -1, *result.shape[1:]).sum(1).swapaxes(0, 1).reshape(shape)


def data_operands(op: ir.OpView, array: Callable[[ir.Value], np.ndarray]) -> Iterator[int]:
    """Those that a gradient goes to."""
    for index in range(_DATA.get(kind(op), len(op.operands))):
        if (value := operand(op, index)) is not None and not is_constant(value) and array(value).dtype.kind == "f":
            yield index
