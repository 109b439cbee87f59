"""Finds contractions and the elementwise ops that follow them. The plan and the fusion must agree, so both ask here."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops, weight_ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS, STEP_NUMBERS, Step, Window
from qpipe_dialect.tensors import is_float32, shape_of, static_shape
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes.graph import is_constant, kind, only_user, onnx_attribute, operand, order_of, producer, users
from qpipe_passes.op_table import ACTIVATIONS, AVERAGES, CONTRACTIONS
from qpipe_passes.program import Program

ALL_STEPS = frozenset(STEP_NUMBERS)
CHANNEL_STEPS = ALL_STEPS - set(RESIDUAL_STEPS)
UNARY_STEPS = ALL_STEPS - set(BINARY_STEPS)
_LARGEST_AVERAGE = 256  # on codes, an average stores a weight for each position of its window


@dataclass(frozen=True)
class Link:
    """An op that a contraction can take in. `extra` is a vector over the channels, or a tensor like the result."""

    op: Any
    step: Step
    extra: np.ndarray | ir.Value | None = None


@dataclass(frozen=True, eq=False)
class Chain:
    """An op, and the elementwise ops after it that run in the same kernel."""

    op: Any
    links: tuple[Link, ...]

    @property
    def input(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def last(self) -> Any:
        return self.links[-1].op if self.links else self.op


@dataclass(frozen=True, eq=False)
class Contraction(Chain):
    """A Conv, ConvTranspose, Gemm or MatMul of a computed input with a weight."""

    weight: ir.Value
    output_axis: int  # of the weight

    @property
    def depth(self) -> int:
        shape = static_shape(self.weight)
        groups = onnx_attribute(self.op, "group", 1) if kind(self.op) == "ConvTranspose" else 1
        return math.prod(shape) // shape[self.output_axis] // groups


def window_of(op: ir.OpView, sizes: tuple[int, ...]) -> Window | None:
    """The window of a Conv or a pool, unless its padding depends on a size that is not fixed."""
    if onnx_attribute(op, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    rank = len(sizes)
    strides, dilations = (onnx_attribute(op, name) or (1,) * rank for name in ("strides", "dilations"))
    pads = onnx_attribute(op, "pads") or (0,) * 2 * rank
    return Window(sizes, strides, dilations, pads[:rank], pads[rank:])


def _why_not_rearranged(op: ir.OpView) -> str | None:
    """A transposed convolution runs as a plain one, on a rearranged weight."""
    weight, bias = op.operands[1], operand(op, 2)
    if None in shape_of(op.operands[0])[2:] + shape_of(op.result)[1:]:
        return "a transposed convolution needs fixed sizes; give them with --shape"
    if window_of(op, static_shape(weight)[2:]) is None or onnx_attribute(op, "output_shape"):
        return "its padding comes from auto_pad or output_shape"
    if bias is not None and not is_constant(bias):
        return "its bias is computed at run time"
    if integer_form(weight, 1) or isinstance(producer(weight), ops.Weight | weight_ops.Cast):
        return None
    return "its weight has blocks or float tables, which cannot be rearranged"


def why_not_fused(op: ir.OpView) -> str | None:
    """What keeps a contraction from becoming a fused op."""
    if not is_float32(op.result):
        return "it is not float32"
    if not is_constant(op.operands[1]):
        return "its second operand is computed at run time"
    if 0 in shape_of(op.operands[1]) + shape_of(op.result):
        return "it is empty"
    if kind(op) == "MatMul" and len(shape_of(op.operands[1])) != 2:
        return "its weight is not a matrix"
    if kind(op) == "ConvTranspose" and (reason := _why_not_rearranged(op)):
        return reason
    if kind(op) == "Conv" and window_of(op, static_shape(op.operands[1])[2:]) is None:
        return "its auto_pad needs fixed sizes; give them with --shape"
    if shape_of(op.operands[0])[channel_axis(op) if not onnx_attribute(op, "transA") else 0] is None:
        return "the length of its input's channel axis is not known"
    if kind(op) == "Gemm" and (bias := operand(op, 2)) is not None and shape_of(op.result)[0] is None:
        one_row = shape_of(bias) == shape_of(op.result)[1:] or (is_constant(bias) and shape_of(bias)[:-1] in ((), (1,)))
        if not one_row and bias.type != op.result.type:
            return "its third operand broadcasts over a number of rows that is not fixed"
    return None


def channel_axis(op: ir.OpView) -> int:
    """Of a contraction's result."""
    return 1 if kind(op) in ("Conv", "ConvTranspose") else len(shape_of(op.result)) - 1


def as_channels(array: np.ndarray, result: ir.Value, axis: int) -> np.ndarray | None:
    """`array` as a vector, if against `result` it varies along that one axis at most."""
    shape = shape_of(result)
    if not shape:
        return None
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    channels = shape[axis]
    if array.ndim > len(shape) or channels is None or array.size != aligned[axis] or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def bias_vector(program: Program, op: ir.OpView) -> np.ndarray | None:
    """The third operand of a Conv or a Gemm, if it is a constant over the channels."""
    array = program.constant(operand(op, 2))
    if array is None or kind(op) != "Gemm":
        return array
    return as_channels(array * np.float32(onnx_attribute(op, "beta", 1.0)), op.result, 1)


def activation_step(program: Program, op: ir.OpView) -> Step | None:
    if kind(op) not in ACTIVATIONS:
        return None
    step, defaults = ACTIVATIONS[kind(op)]
    if step == "clip":
        bounds = ((operand(op, 1), -math.inf), (operand(op, 2), math.inf))
        low, high = (default if bound is None else program.scalar(bound) for bound, default in bounds)
        return None if low is None or high is None else Step(step, (low, high))
    if onnx_attribute(op, "approximate") == "tanh":
        return Step("gelu_tanh")
    return Step(step, tuple(onnx_attribute(op, name, default) for name, default in defaults.items()))


def link_of(program: Program, op: Any, value: ir.Value, axis: int) -> Link | None:
    """The step that `op` applies to `value`, whose channels lie along `axis`."""
    if kind(op) in ACTIVATIONS:
        step = activation_step(program, op)
        return Link(op, step) if step and op.operands[0] == value else None
    if kind(op) not in ("Add", "Mul") or op.result.type != value.type or op.operands[0] == op.operands[1]:
        return None
    other, step = op.operands[op.operands[0] == value], Step(kind(op).lower())
    is_vector = is_constant(other) and sum(size != 1 for size in shape_of(other)) <= 1
    if is_vector and (vector := as_channels(program.array(other), value, axis)) is not None:
        return Link(op, step, vector)
    return Link(op, Step(f"{step.kind}_residual"), other) if other.type == value.type else None


def _next_link(program: Program, value: ir.Value, axis: int) -> Link | None:
    consumers = users(value)
    if len(consumers) == 2 and (named := {kind(user): user for user in consumers}).keys() == {"Sigmoid", "Mul"}:
        gated = only_user(named["Sigmoid"].result) == named["Mul"]
        return Link(named["Mul"], Step("silu")) if gated and named["Mul"].parent == value.owner.parent else None
    op = only_user(value)
    if isinstance(op, ops.Quantize) and isinstance(decoder := only_user(op.output), ops.Dequantize):
        quantization = read(op, "quantization")
        return Link(decoder, Step("round", (), quantization)) if read(decoder, "quantization") == quantization else None
    return link_of(program, op, value, axis)


def follow(program: Program, op: Any, axis: int, taken: set[Any], steps: Collection[str]) -> tuple[Link, ...]:
    """The links after `op` that are of the given kinds and not yet `taken`, with one residual at most."""
    links: list[Link] = []
    value, allowed = op.result, set(steps)
    while (link := _next_link(program, value, axis)) and link.op not in taken and link.step.kind in allowed:
        if link.step.kind in RESIDUAL_STEPS:
            allowed -= set(RESIDUAL_STEPS)
        links.append(link)
        value = link.op.result
    while links and links[-1].step.kind == "round":  # the kernel ends at that quantize, and writes codes
        links.pop()
    taken.update(link.op for link in links)
    return tuple(links)


def find_contractions(program: Program) -> list[Contraction]:
    """In program order. Where two could take in the same Add, the later one does."""
    found: list[Contraction] = []
    taken: set[Any] = set()
    for op in reversed(program.ops()):
        if kind(op) not in CONTRACTIONS or why_not_fused(op):
            continue
        has_residual = operand(op, 2) is not None and kind(op) == "Gemm" and bias_vector(program, op) is None
        steps = CHANNEL_STEPS if has_residual or kind(op) == "ConvTranspose" else ALL_STEPS
        links = follow(program, op, channel_axis(op), taken, steps)
        weight, axis = op.operands[1], 0 if kind(op) == "Conv" or onnx_attribute(op, "transB") else 1
        while kind(op) in ("Gemm", "MatMul") and kind(producer(weight)) == "Transpose":
            weight, axis = producer(weight).operands[0], order_of(producer(weight))[axis]
        found.append(Contraction(op, links, weight, axis))
    return found[::-1]


def is_product(op: Any) -> bool:
    """Whether the op multiplies two tensors that are both computed at run time."""
    return kind(op) == "MatMul" and not any(map(is_constant, op.operands))


def why_not_batched(op: ir.OpView) -> str | None:
    """What keeps a product of two computed tensors from running on codes."""
    left, right = map(shape_of, op.operands)
    if not is_float32(op.result):
        return "it is not float32"
    if min(len(left), len(right)) < 2 or left[:-2] != right[:-2]:
        return "one of its operands is broadcast"
    if 0 in left + right:
        return "it is empty"
    if (depth := left[-1] or right[-2]) is None:
        return "its sums have no fixed length, and could overflow int32; fix it with --shape"
    return f"its sums of {depth} products could overflow int32" if depth > MAX_INTEGER_DEPTH else None


def pool_window(op: ir.OpView) -> Window | None:
    """The window of a MaxPool or an AveragePool. Rounding its sizes up is the same as more padding at the end."""
    window = window_of(op, onnx_attribute(op, "kernel_shape"))
    if window is None or not onnx_attribute(op, "ceil_mode"):
        return window
    after = []
    for axis, (inputs, outputs) in enumerate(
        zip(shape_of(op.operands[0])[2:], shape_of(op.results[0])[2:], strict=True)
    ):
        if inputs is None or outputs is None:
            return None
        after.append(max(0, (outputs - 1) * window.strides[axis] + window.reach(axis) - window.before[axis] - inputs))
    return replace(window, after=tuple(after))


def average_window(program: Program, op: Any) -> Window | None:
    """The window of an op that takes the mean of the same number of values for every result, channel by channel."""
    if kind(op) not in AVERAGES or not is_float32(op.result):
        return None
    shape = shape_of(op.operands[0])
    if not 3 <= len(shape) <= 5 or len(shape_of(op.result)) != len(shape) or not shape[1]:
        return None
    if kind(op) == "AveragePool":
        window = pool_window(op)
        counted = (onnx_attribute(op, "count_include_pad") and onnx_attribute(op, "pads")) or (0,) * 2 * len(shape[2:])
        if window is None or any(map(operator.gt, window.before + window.after, counted)):
            return None
    else:
        sizes, rank = tuple(size or 0 for size in shape[2:]), len(shape) - 2
        axes = program.constant(operand(op, 1)) if kind(op) == "ReduceMean" else np.arange(2, len(shape))
        is_feature = kind(op) == "ReduceMean" and rank == 1  # a mean over the last of three axes is a norm's
        if axes is None or is_feature or sorted(axes % len(shape)) != [*range(2, len(shape))]:
            return None
        window = Window(sizes, (1,) * rank, (1,) * rank, (0,) * rank, (0,) * rank)
    return window if 0 < math.prod(window.sizes) <= _LARGEST_AVERAGE else None


def feature_axis(value: ir.Value) -> int:
    """Where a tensor's channels most likely are, if no contraction says: second in an image, else last."""
    return 1 if len(shape_of(value)) > 3 else len(shape_of(value)) - 1
