"""Finds contractions and the elementwise ops that follow them. The plan and the fusion must agree, so both ask here."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops, weight_ops
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS, STEP_NUMBERS, Step, Window
from qpipe_dialect.tensors import is_float32, shape_of, static_shape
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.graph import BROADCASTS, is_constant, only_user, producer, users
from qpipe_passes.program import Program

ALL_STEPS = frozenset(STEP_NUMBERS)
CHANNEL_STEPS = ALL_STEPS - set(RESIDUAL_STEPS)
UNARY_STEPS = ALL_STEPS - set(BINARY_STEPS)
_PLAIN_STEPS: dict[type, str] = {
    onnx_ops.Add: "add",
    onnx_ops.Mul: "mul",
    onnx_ops.Relu: "relu",
    onnx_ops.Sigmoid: "sigmoid",
    onnx_ops.Tanh: "tanh",
    onnx_ops.HardSwish: "hard_swish",
}
_LARGEST_AVERAGE = 256  # on codes, an average stores a weight for each position of its window


@dataclass(frozen=True)
class Link:
    """An op that a contraction can take in. `extra` is a vector over the channels, or a tensor like the result."""

    op: ir.OpView
    step: Step
    extra: np.ndarray | ir.Value | None = None


@dataclass(frozen=True, eq=False)
class Chain:
    """An op, and the elementwise ops after it that run in the same kernel."""

    op: ir.OpView
    links: tuple[Link, ...]

    @property
    def input(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def last(self) -> ir.OpView:
        return self.links[-1].op if self.links else self.op


@dataclass(frozen=True, eq=False)
class Contraction(Chain):
    """A Conv, ConvTranspose, Gemm or MatMul of a computed input with a weight."""

    op: onnx_ops.Contraction
    weight: ir.Value
    output_axis: int  # of the weight

    @property
    def depth(self) -> int:
        shape = static_shape(self.weight)
        groups = self.op.group if isinstance(self.op, onnx_ops.ConvTranspose) else 1
        return math.prod(shape) // shape[self.output_axis] // groups


def window_of(op: onnx_ops.Windowed, sizes: tuple[int, ...]) -> Window | None:
    """The window of a Conv or a pool, unless its padding depends on a size that is not fixed."""
    if op.auto_pad not in ("NOTSET", "VALID"):
        return None
    rank = len(sizes)
    strides, dilations = op.strides or (1,) * rank, op.dilations or (1,) * rank
    pads = op.pads or (0,) * 2 * rank
    return Window(sizes, strides, dilations, pads[:rank], pads[rank:])


def _can_move(weight: ir.Value, needs_zeros: bool) -> bool:
    """Whether the taps of a weight share their parameters. A table need not have an entry of 0."""
    match op := producer(weight):
        case weight_ops.AffineDequantize():
            return set(shape_of(op.scale)[2:]) == {1} and _can_move(op.codes, needs_zeros)
        case weight_ops.LutToDense() if not needs_zeros:
            return set(shape_of(op.table)[2:-2]) == {1} and op.vector_length == 1 and _can_move(op.indices, False)
    return isinstance(op, ops.Weight)


def _why_not_rearranged(op: onnx_ops.ConvTranspose) -> str | None:
    """A transposed convolution runs as a plain one, on a rearranged weight."""
    weight, bias = op.weight, op.bias
    if (window := window_of(op, static_shape(weight)[2:])) is None or op.output_shape:
        return "its padding comes from auto_pad or output_shape"
    if bias is not None and not is_constant(bias):
        return "its bias is computed at run time"
    if integer_form(weight, 1) or isinstance(producer(weight), ops.Weight | weight_ops.Cast | onnx_ops.Constant):
        return None
    has_gaps = set(window.dilations) != {1} or any(map(operator.mod, window.sizes, window.strides))
    return None if op.group == 1 and _can_move(weight, has_gaps) else "its weight's encoding cannot be rearranged"


def why_not_fused(op: onnx_ops.Contraction) -> str | None:
    """What keeps a contraction from becoming a fused op."""
    if not is_float32(op.result):
        return "it is not float32"
    if not is_constant(op.weight):
        return "its second operand is computed at run time"
    if 0 in shape_of(op.weight) + shape_of(op.result):
        return "it is empty"
    if isinstance(op, onnx_ops.MatMul) and len(shape_of(op.weight)) != 2:
        return "its weight is not a matrix"
    if isinstance(op, onnx_ops.ConvTranspose) and (reason := _why_not_rearranged(op)):
        return reason
    if isinstance(op, onnx_ops.Conv) and window_of(op, static_shape(op.weight)[2:]) is None:
        return "its auto_pad needs fixed sizes; give them with --shape"
    if shape_of(op.input)[channel_axis(op) if not op.trans_a else 0] is None:
        return "the length of its input's channel axis is not known"
    if isinstance(op, onnx_ops.Convolution) and op.bias is not None and None in shape_of(op.bias):
        return "the length of its bias is not known"
    if isinstance(op, onnx_ops.Gemm) and (bias := op.bias) is not None and shape_of(op.result)[0] is None:
        one_row = shape_of(bias) == shape_of(op.result)[1:] or (is_constant(bias) and shape_of(bias)[:-1] in ((), (1,)))
        if not one_row and (bias.type != op.result.type or BROADCASTS in op.attributes):
            return "its third operand broadcasts over a number of rows that is not fixed"
    return None


def channel_axis(op: ir.OpView) -> int:
    """Of a contraction's result."""
    return 1 if isinstance(op, onnx_ops.Convolution) else len(shape_of(op.result)) - 1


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


def bias_vector(program: Program, op: onnx_ops.Contraction) -> np.ndarray | None:
    """The third operand of a Conv or a Gemm, if it is a constant over the channels."""
    array = program.constant(op.bias)
    if array is None or not isinstance(op, onnx_ops.Gemm):
        return array
    return as_channels(array * np.float32(op.beta), op.result, 1)


def activation_step(program: Program, op: onnx_ops.Activation) -> Step | None:
    match op:
        case onnx_ops.Clip():
            bounds = ((op.low, -math.inf), (op.high, math.inf))
            low, high = (default if bound is None else program.scalar(bound) for bound, default in bounds)
            return None if low is None or high is None else Step("clip", (low, high))
        case onnx_ops.Gelu():
            return Step("gelu_tanh" if op.approximate == "tanh" else "gelu")
        case onnx_ops.LeakyRelu():
            return Step("leaky_relu", (op.alpha,))
        case onnx_ops.HardSigmoid():
            return Step("hard_sigmoid", (op.alpha, op.beta))
    return Step(_PLAIN_STEPS[type(op)])


def link_of(program: Program, op: ir.OpView | None, value: ir.Value, axis: int) -> Link | None:
    """The step that `op` applies to `value`, whose channels lie along `axis`."""
    if isinstance(op, onnx_ops.Activation):
        step = activation_step(program, op)
        return Link(op, step) if step and op.input == value else None
    if not isinstance(op, onnx_ops.Add | onnx_ops.Mul) or op.result.type != value.type or op.left == op.right:
        return None
    other, step = op.other_than(value), Step(_PLAIN_STEPS[type(op)])
    is_vector = is_constant(other) and sum(size != 1 for size in shape_of(other)) <= 1
    if is_vector and (vector := as_channels(program.array(other), value, axis)) is not None:
        return Link(op, step, vector)
    is_alike = other.type == value.type and BROADCASTS not in op.attributes
    return Link(op, Step(f"{step.kind}_residual"), other) if is_alike else None


def _next_link(program: Program, value: ir.Value, axis: int) -> Link | None:
    match users(value):
        case [onnx_ops.Sigmoid() as gate, onnx_ops.Mul() as product] | [
            onnx_ops.Mul() as product,
            onnx_ops.Sigmoid() as gate,
        ]:
            gated = only_user(gate.result) == product
            return Link(product, Step("silu")) if gated and product.parent == value.owner.parent else None
    op = only_user(value)
    if isinstance(op, ops.Quantize) and isinstance(decoder := only_user(op.output), ops.Dequantize):
        return Link(decoder, Step("round", (), op.quantization)) if decoder.quantization == op.quantization else None
    return link_of(program, op, value, axis)


def follow(
    program: Program, op: ir.OpView, axis: int, taken: set[ir.OpView], steps: Collection[str]
) -> tuple[Link, ...]:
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


def find_contractions(program: Program, *, nested: bool = False) -> list[Contraction]:
    """In program order, and `nested` inside If and Loop too. Of two that could take in one Add, the later one does."""
    found: list[Contraction] = []
    taken: set[ir.OpView] = set()
    for op in reversed(program.all_ops() if nested else program.ops()):
        if not isinstance(op, onnx_ops.Contraction) or why_not_fused(op):
            continue
        has_residual = op.bias is not None and isinstance(op, onnx_ops.Gemm) and bias_vector(program, op) is None
        steps = CHANNEL_STEPS if has_residual or isinstance(op, onnx_ops.ConvTranspose) else ALL_STEPS
        links = follow(program, op, channel_axis(op), taken, steps)
        weight, axis = op.weight, 0 if isinstance(op, onnx_ops.Conv) or op.trans_b else 1
        while not isinstance(op, onnx_ops.Convolution) and isinstance(turn := producer(weight), onnx_ops.Transpose):
            weight, axis = turn.input, turn.order[axis]
        found.append(Contraction(op, links, weight, axis))
    return found[::-1]


def is_product(op: ir.OpView | None) -> bool:
    """Whether the op multiplies two tensors that are both computed at run time."""
    return isinstance(op, onnx_ops.MatMul) and not any(map(is_constant, op.operands))


def why_not_batched(op: ir.OpView) -> str | None:
    """What keeps a product of two computed tensors from running on codes."""
    left, right = map(shape_of, op.operands)
    if not is_float32(op.result):
        return "it is not float32"
    if min(len(left), len(right)) < 2 or left[:-2] != right[:-2] or BROADCASTS in op.attributes:
        return "one of its operands is broadcast"
    if 0 in left + right:
        return "it is empty"
    if (depth := left[-1] or right[-2]) is None:
        return "its depth is not fixed, and the int32 accumulator could overflow; fix it with --shape"
    return f"its {depth} products could overflow the int32 accumulator" if depth > MAX_INTEGER_DEPTH else None


def pool_window(op: onnx_ops.Pool) -> Window | None:
    """The window of a MaxPool or an AveragePool. Rounding its sizes up is the same as more padding at the end."""
    window = window_of(op, op.kernel_shape)
    if window is None or not op.ceil_mode:
        return window
    after = []
    for axis, (inputs, outputs) in enumerate(zip(shape_of(op.input)[2:], shape_of(op.results[0])[2:], strict=True)):
        if inputs is None or outputs is None:
            return None
        after.append(max(0, (outputs - 1) * window.strides[axis] + window.reach(axis) - window.before[axis] - inputs))
    return replace(window, after=tuple(after))


def average_window(program: Program, op: ir.OpView) -> Window | None:
    """The window of an op that takes the mean of the same number of values for every result, channel by channel."""
    if not isinstance(op, onnx_ops.Average) or not is_float32(op.result):
        return None
    shape = shape_of(op.input)
    if not 3 <= len(shape) <= 5 or len(shape_of(op.result)) != len(shape) or not shape[1]:
        return None
    if isinstance(op, onnx_ops.AveragePool):
        window = pool_window(op)
        counted = (op.count_include_pad and op.pads) or (0,) * 2 * len(shape[2:])
        if window is None or any(map(operator.gt, window.before + window.after, counted)):
            return None
    else:
        sizes, rank = tuple(size or 0 for size in shape[2:]), len(shape) - 2
        axes = program.constant(op.axes) if isinstance(op, onnx_ops.ReduceMean) else np.arange(2, len(shape))
        is_feature = isinstance(op, onnx_ops.ReduceMean) and rank == 1  # a mean over the last of three axes is a norm's
        if axes is None or is_feature or sorted(axes % len(shape)) != [*range(2, len(shape))]:
            return None
        window = Window(sizes, (1,) * rank, (1,) * rank, (0,) * rank, (0,) * rank)
    return window if 0 < math.prod(window.sizes) <= _LARGEST_AVERAGE else None


def feature_axis(value: ir.Value) -> int:
    """Where a tensor's channels most likely are, if no contraction says: second in an image, else last."""
    return 1 if len(shape_of(value)) > 3 else len(shape_of(value)) - 1
