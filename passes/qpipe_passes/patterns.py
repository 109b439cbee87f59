"""Finds contractions and the elementwise ops that follow them. The plan and the fusion must agree, so both ask here."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.records import Step, Window
from qpipe_dialect.tensors import is_float32, shape_of, static_shape
from qpipe_passes.graph import is_constant, kind, only_user, onnx_attribute, operand, order_of, producer, users
from qpipe_passes.op_table import ACTIVATIONS, CONTRACTIONS
from qpipe_passes.program import Program


@dataclass(frozen=True)
class Link:
    """An op that a contraction can take in. `extra` is a vector over the channels, or a tensor like the result."""

    op: Any
    step: Step
    extra: np.ndarray | ir.Value | None = None


@dataclass(frozen=True, eq=False)
class Contraction:
    """A Conv, Gemm or MatMul of a computed input with a weight."""

    op: Any
    weight: ir.Value
    output_axis: int  # of the weight
    links: tuple[Link, ...]

    @property
    def input(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def last(self) -> Any:
        return self.links[-1].op if self.links else self.op

    @property
    def depth(self) -> int:
        shape = static_shape(self.weight)
        return math.prod(shape) // shape[self.output_axis]


def window_of(op: ir.OpView, sizes: tuple[int, ...]) -> Window | None:
    """The window of a Conv or a pool, unless its padding depends on a size that is not fixed."""
    if onnx_attribute(op, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    rank = len(sizes)
    strides, dilations = (onnx_attribute(op, name) or (1,) * rank for name in ("strides", "dilations"))
    pads = onnx_attribute(op, "pads") or (0,) * 2 * rank
    return Window(sizes, strides, dilations, pads[:rank], pads[rank:])


def why_not_fused(op: ir.OpView) -> str | None:
    """What keeps a contraction from becoming a fused op."""
    if kind(op) == "ConvTranspose":
        return "transposed convolutions have no fused op"
    if not is_float32(op.result):
        return "it is not float32"
    if not is_constant(op.operands[1]):
        return "its second operand is computed at run time"
    if 0 in shape_of(op.operands[1]) + shape_of(op.result):
        return "it is empty"
    if kind(op) == "MatMul" and len(shape_of(op.operands[1])) != 2:
        return "its weight is not a matrix"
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
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    channels = shape[axis]
    if array.ndim > len(shape) or channels is None or array.size != aligned[axis] or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def bias_vector(program: Program, op: ir.OpView) -> np.ndarray | None:
    """The third operand of a Conv or a Gemm, if it is a constant over the channels."""
    array = program.constant(operand(op, 2))
    if array is None or kind(op) == "Conv":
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


def _next_link(program: Program, value: ir.Value, axis: int) -> Link | None:
    consumers = {kind(user): user for user in users(value)}
    if len(users(value)) == 2 and consumers.keys() == {"Sigmoid", "Mul"}:
        gated = only_user(consumers["Sigmoid"].result) == consumers["Mul"]
        return Link(consumers["Mul"], Step("silu")) if gated and consumers["Mul"].parent == value.owner.parent else None
    op = only_user(value)
    if kind(op) in ACTIVATIONS:
        step = activation_step(program, op)
        return Link(op, step) if step and op.operands[0] == value else None
    if kind(op) not in ("Add", "Mul") or op.result.type != value.type or op.operands[0] == op.operands[1]:
        return None
    other, step = op.operands[op.operands[0] == value], Step(kind(op).lower())
    if (array := program.constant(other)) is not None and (vector := as_channels(array, value, axis)) is not None:
        return Link(op, step, vector)
    return Link(op, Step(f"{step.kind}_residual"), other) if other.type == value.type else None


def find_contractions(program: Program) -> list[Contraction]:
    """In program order. Where two could take in the same Add, the later one does."""
    found, taken = [], set()
    for op in reversed(program.ops()):
        if kind(op) not in CONTRACTIONS or why_not_fused(op):
            continue
        links: list[Link] = []
        value = op.result
        has_residual = operand(op, 2) is not None and bias_vector(program, op) is None
        while (link := _next_link(program, value, channel_axis(op))) and link.op not in taken:
            if isinstance(link.extra, ir.Value):
                if has_residual:
                    break
                has_residual = True
            links.append(link)
            taken.add(link.op)
            value = link.op.result
        weight, axis = op.operands[1], 0 if kind(op) == "Conv" or onnx_attribute(op, "transB") else 1
        while kind(op) != "Conv" and kind(producer(weight)) == "Transpose":
            weight, axis = producer(weight).operands[0], order_of(producer(weight))[axis]
        found.append(Contraction(op, weight, axis, tuple(links)))
    return found[::-1]
