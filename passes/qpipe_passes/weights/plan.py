"""Chooses an encoding for each weight."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import Cast, SparseToDense
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WOULD_GROW, PruneOptions, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Readers
from qpipe_passes.graph import SKIP, kind, node_name
from qpipe_passes.op_table import MASK_VALUE, Axes
from qpipe_passes.plan.nodes import plannable_nodes
from qpipe_passes.plan.options import Choices
from qpipe_passes.program import Program
from qpipe_passes.weights.compress import substitute
from qpipe_passes.weights.encoding import attach
from qpipe_passes.weights.uses import FloatWeight, Use, float_weights, readers, weight_uses

MIN_SIZE = 2048


def _with_pruning(plan: WeightPlan, prune: PruneOptions, axes: Axes) -> WeightPlan:
    if not prune.is_on:
        return plan
    levels = {
        "threshold": (prune.threshold, 1),
        "magnitude": (prune.sparsity, prune.block_size),
        "n:m": (prune.n, prune.m),
    }
    level, run = levels[prune.method]
    axis = getattr(axes, prune.axis or ("input" if prune.method == "n:m" else "output"))
    return replace(plan, prune=prune.method, prune_level=float(np.float32(level)), prune_run=run, prune_axis=axis)


def _draft(program: Program, op: FloatWeight, uses: list[Use], options: WeightOptions) -> WeightPlan:
    axes, look_up = uses[0].axes, any(use.is_lookup for use in uses)
    agree, notice = all(use.axes.output == axes.output for use in uses), partial(program.notice, op)
    plan = options.encoding.draft(
        options, Readers(static_shape(op.output), axes.output, axes.input, agree, look_up, notice)
    )
    prune = options.prune
    if not prune.is_on and any(isinstance(part, SparseToDense) for part in (op, *(x.owner for x in op.operands))):
        prune = PruneOptions("threshold", threshold=0)  # what an earlier call pruned stays pruned
        replace(options, prune=prune).check()
    return _with_pruning(plan, prune, axes)


def _fit(plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
    """The part of the decision that goes by the values."""
    largest = np.maximum(-weight.min(), weight.max())
    if not np.isfinite(largest):
        return "it holds NaN or infinity"
    if largest > MASK_VALUE:
        return "it holds values that stand for infinity, as a mask does"
    if plan.prune == "n:m" and plan.prune_run > weight.shape[plan.prune_axis]:
        if not plan.encoding.compresses:
            return f"it has fewer than m = {plan.prune_run} channels"
        plan = replace(plan, prune="none")
    return plan.encoding.fit(plan, weight)


def _settle(
    program: Program, op: FloatWeight, plan: WeightPlan, options: WeightOptions, weight: np.ndarray
) -> WeightPlan | str | None:
    """A user's function cannot stand in the IR, so a plan that needs one is carried out at once."""
    try:
        done = plan.encoding.encode_at_once(weight, plan, options)
    except Error as error:
        raise Error(f"{node_name(op)}: {error}") from None
    if done is None:
        return plan
    if plan.encoding.size(done[0], weight.shape) >= weight.nbytes:
        return WOULD_GROW
    substitute(program, op, *done)
    return None


def options_for(uses: list[Use], choices: Choices) -> WeightOptions:
    """A shared weight is stored once, as its most exacting reader asks. Among equals, an embedding has the say."""
    wishes = (choices.weights_for(use.node) for use in sorted(uses, key=lambda use: not use.is_lookup))
    return max(wishes, key=lambda wish: (wish.encoding.bits(wish) / wish.vector_size, not wish.prune.is_on))


def _decide(program: Program, op: FloatWeight, choices: Choices) -> WeightPlan | str | None:
    """A plan, or the reason to have none. Biases and other small constants need no reason."""
    shape, uses = static_shape(op.output), weight_uses(op.output)
    size = math.prod(shape)
    if not uses:
        kinds = ", ".join(sorted({kind(user) for user in readers(op.output)}))
        return f"it is read by {kinds}, not as a weight" if size > MIN_SIZE and len(shape) > 1 else None
    wishes, options = [choices.weights_for(use.node) for use in uses], options_for(uses, choices)
    if not isinstance(op, ops.Weight | Cast | SparseToDense):
        if options.is_on:
            program.notice(op, "is compressed already, and keeps its encoding")
        return None
    if not options.is_on:
        return "the recipe leaves it alone" if isinstance(op, ops.Weight) else None
    if dtype_of(op.output) != np.float32:
        return f"it is {dtype_of(op.output)}, and only float32 is compressed"
    # A convolution uses each weight many times, so even a small one gains from integers.
    gains = any(isinstance(use.op, onnx_ops.Conv) and choices.activations_for(use.node).is_in_rows for use in uses)
    least = options.min_size if options.min_size is not None else 0 if gains else MIN_SIZE
    if size <= least:
        return f"it has at most {least} elements (min_size)"
    draft = _draft(program, op, uses, options)
    plan = _fit(draft, weight := program.array(op.output))
    if isinstance(plan, str):
        return plan
    if plan.prune != draft.prune:
        program.notice(op, f"is not pruned, since it has fewer than m = {plan.prune_run} channels")
    if len({(wish.method, wish.bits, wish.prune) for wish in wishes}) > 1:
        program.notice(op, f"is shared, and is stored once as {uses[wishes.index(options)].node.name} asks")
    if plan.bits < 8 and not plan.encoding.is_lossless(plan) and any(use.is_lookup for use in uses):
        program.notice(op, f"is an embedding table in {plan.bits} bits, which often ruins a model; validate it")
    return _settle(program, op, plan, options, weight)


def changes_weights(program: Program, choices: Choices) -> bool:
    return choices.weights.is_on or any(choices.weights_for(node).is_on for node in plannable_nodes(program))


@dataclass(frozen=True)
class PlanWeights(Pass):
    name = "plan-weights"

    def __call__(self, program: Program) -> None:
        choices = program.given.choices_for(self.name)
        for op in float_weights(program) if changes_weights(program, choices) else ():
            decision = _decide(program, op, choices)
            write(op, SKIP, decision if isinstance(decision, str) else None)
            if isinstance(decision, WeightPlan):
                attach(decision, op)
