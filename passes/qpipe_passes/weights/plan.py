"""Chooses an encoding for each weight."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import SKIP, kind, name_of, node_name, order_of, users
from qpipe_passes.op_table import Axes, weight_axes
from qpipe_passes.plan.options import Choices, Node
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import WeightPlan
from qpipe_passes.weights.options import MIN_SIZE, WeightOptions


@dataclass(frozen=True)
class Use:
    """A node that reads a tensor as its weight."""

    node: Node
    axes: Axes


def weight_uses(value: ir.Value, name: str | None = None) -> list[Use]:
    name, found = name or name_of(value), []
    for use in value.uses:
        op = use.owner
        if kind(op) == "Transpose":
            order = order_of(op)
            inner = weight_uses(op.result, name)
            found += [Use(each.node, Axes(order[each.axes.output], order[each.axes.input])) for each in inner]
        elif axes := weight_axes(op, use.operand_number):
            found.append(Use(Node(node_name(op), kind(op), name), axes))
    return sorted(found, key=lambda use: use.node.name)


def float_weights(program: Program) -> list[Any]:
    """The weights that are not compressed yet."""
    weights = [op for op in program.ops() if isinstance(op, ops.Weight) and dtype_of(op.output).kind == "f"]
    return [op for op in weights if not all(isinstance(user, ops.CONSTEXPR) for user in users(op.output))]


def _block(shape: tuple[int, ...], uses: list[Use], options: WeightOptions) -> tuple[int, ...]:
    is_table = any(use.node.op_type == "Gather" for use in uses)
    granularity = options.granularity or ("block" if is_table else "channel")
    block = [0] * len(shape)
    if granularity != "tensor":
        axes = uses[0].axes
        # Consumers that disagree on the channel axis can still share one scale, or blocks of either.
        if granularity == "block" or all(use.axes == axes for use in uses):
            block[axes.output] = 1
        if granularity == "block" and options.block_size < shape[axes.input]:
            block[axes.input] = options.block_size
    return tuple(block)


def _decide(program: Program, op: Any, choices: Choices) -> WeightPlan | str | None:
    """A plan, or the reason to have none. Biases and other small constants need no reason."""
    shape, uses = static_shape(op.output), weight_uses(op.output)
    size = math.prod(shape)
    if not uses:
        readers = ", ".join(sorted({kind(user) for user in users(op.output)}))
        return f"it is read by {readers}, not as a weight" if size > MIN_SIZE and len(shape) > 1 else None
    wishes = [choices.weights_for(use.node) for use in uses]
    if any(wish.method == "none" for wish in wishes):
        return "the recipe leaves it alone"
    options = max(wishes, key=lambda wish: wish.bits)  # a shared weight is stored once, as its most exacting user asks
    if dtype_of(op.output) != np.float32:
        return f"it is {dtype_of(op.output)}, and only float32 is compressed"
    # A convolution uses each weight many times, so even a small one gains from integers.
    gains = any(use.node.op_type == "Conv" and choices.activations_for(use.node).scales != "none" for use in uses)
    least = options.min_size if options.min_size is not None else 0 if gains else MIN_SIZE
    if size <= least:
        return f"it has at most {least} elements (min_size)"
    array = program.array(op.output)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        return "it holds NaN or infinity"
    return WeightPlan(options.method, options.bits, _block(shape, uses, options), options.symmetric, options.signed)


def plan_weights(program: Program, choices: Choices) -> None:
    for op in float_weights(program):
        decision = _decide(program, op, choices)
        write(op, SKIP, decision if isinstance(decision, str) else None)
        if isinstance(decision, WeightPlan):
            decision.attach(op)
