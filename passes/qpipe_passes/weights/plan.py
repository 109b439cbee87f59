"""Chooses an encoding for each weight."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import packed_size
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import Cast, SparseToDense
from qpipe_passes.graph import SKIP, kind, node_name
from qpipe_passes.numerics.palettes import palettize_with, unique_bits
from qpipe_passes.op_table import MASK_VALUE, Axes
from qpipe_passes.plan.options import Choices
from qpipe_passes.program import Program
from qpipe_passes.weights.compress import substitute
from qpipe_passes.weights.encode import Encoded
from qpipe_passes.weights.encoding import WeightPlan
from qpipe_passes.weights.options import AFFINE_BLOCK, MIN_SIZE, PruneOptions, WeightOptions
from qpipe_passes.weights.uses import Use, float_weights, readers, weight_uses

_WOULD_GROW = "its encoding would be no smaller"


def _bits(options: WeightOptions) -> int:
    return {"none": 32, "float16": 16}.get(options.method, options.bits)


def _block(program: Program, op: Any, uses: list[Use], options: WeightOptions) -> tuple[int, ...]:
    shape, axes = static_shape(op.output), uses[0].axes
    block = [0] * len(shape)
    if options.method == "palettize":
        block[axes.output] = options.table_group if options.table_group < shape[axes.output] else 0
    elif options.method == "affine":
        in_blocks = options.block_size or any(use.node.op_type == "Gather" for use in uses)
        granularity, size = options.granularity or ("block" if in_blocks else "channel"), options.block_size
        if granularity == "channel" and any(use.axes.output != axes.output for use in uses):
            program.notice(op, "has one scale, since its readers disagree on the channel axis")
        elif granularity != "tensor":
            block[axes.output] = 1
        if granularity == "block" and (size or AFFINE_BLOCK) < shape[axes.input]:
            block[axes.input] = size or AFFINE_BLOCK
    return tuple(block)


def _with_pruning(plan: WeightPlan, prune: PruneOptions, axes: Axes) -> WeightPlan:
    if prune.method == "none":
        return plan
    levels = {
        "threshold": (prune.threshold, 1),
        "magnitude": (prune.sparsity, prune.block_size),
        "n:m": (prune.n, prune.m),
    }
    level, run = levels[prune.method]
    axis = getattr(axes, prune.axis or ("input" if prune.method == "n:m" else "output"))
    return replace(plan, prune=prune.method, prune_level=float(np.float32(level)), prune_run=run, prune_axis=axis)


def _draft(program: Program, op: Any, uses: list[Use], options: WeightOptions) -> WeightPlan:
    plan = WeightPlan(options.method, _bits(options), _block(program, op, uses, options))
    if options.method == "affine":
        plan = replace(plan, symmetric=options.symmetric, signed=options.signed)
    elif options.method == "palettize":
        keys = ("table", "channel_scales", "vector_size", "int8_table")
        plan = replace(plan, output_axis=uses[0].axes.output, **{key: getattr(options, key) for key in keys})
    prune = options.prune
    if prune.method == "none" and any(
        isinstance(part, SparseToDense) for part in (op, *(x.owner for x in op.operands))
    ):
        prune = PruneOptions("threshold", threshold=0)  # what an earlier call pruned stays pruned
        replace(options, prune=prune).check()
    return _with_pruning(plan, prune, uses[0].axes)


def _fit(plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
    """The part of the decision that goes by the values."""
    largest = np.maximum(-weight.min(), weight.max())
    if not np.isfinite(largest):
        return "it holds NaN or infinity"
    if largest > MASK_VALUE:
        return "it holds values that stand for infinity, as a mask does"
    if plan.method == "float16" and (largest > np.finfo(np.float16).max or 0 < largest < np.finfo(np.float16).tiny):
        return "its values would overflow float16" if largest > 1 else "its values would underflow float16"
    if plan.prune == "n:m" and plan.prune_run > weight.shape[plan.prune_axis]:
        if plan.method == "none":
            return f"it has fewer than m = {plan.prune_run} channels"
        plan = replace(plan, prune="none")
    kept = plan.kept(weight) if plan.method == "none" or plan.table == "unique" else None
    if plan.method == "none" and kept is not None:
        return plan if packed_size(kept.size, 1) + 4 * np.count_nonzero(kept) < weight.nbytes else _WOULD_GROW
    if plan.table == "unique":
        bits = unique_bits(weight if kept is None else weight * kept, plan.grouping, pruned=kept is not None)
        if not bits or bits > plan.bits:
            return f"it has more than {2**plan.bits} distinct values"
        plan = replace(plan, bits=bits)
    return plan if plan.table == "custom" or plan.dense_bytes(weight.shape) < weight.nbytes else _WOULD_GROW


def _apply_custom(program: Program, op: Any, plan: WeightPlan, function: Any) -> str | None:
    """A function cannot stand in the IR, so its tables are made at once."""
    weight = program.array(op.output)
    try:
        indices, tables = palettize_with(function, weight, plan.grouping)
    except Error as error:
        raise Error(f"{node_name(op)}: {error}") from None
    plan = replace(plan, bits=tables.entries.shape[1].bit_length() - 1)
    if plan.dense_bytes(weight.shape) >= weight.nbytes:
        return _WOULD_GROW
    substitute(program, op, plan, Encoded(indices, tables=tables))
    return None


def options_for(uses: list[Use], choices: Choices) -> WeightOptions:
    """A shared weight is stored once, as its most exacting reader asks. Among equals, an embedding has the say."""
    wishes = (choices.weights_for(use.node) for use in sorted(uses, key=lambda use: use.node.op_type != "Gather"))
    return max(wishes, key=lambda wish: (_bits(wish) / wish.vector_size, wish.prune.method == "none"))


def _decide(program: Program, op: Any, choices: Choices) -> WeightPlan | str | None:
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
    gains = any(use.node.op_type == "Conv" and choices.activations_for(use.node).scales != "none" for use in uses)
    least = options.min_size if options.min_size is not None else 0 if gains else MIN_SIZE
    if size <= least:
        return f"it has at most {least} elements (min_size)"
    draft = _draft(program, op, uses, options)
    plan = _fit(draft, program.array(op.output))
    if isinstance(plan, str):
        return plan
    if plan.prune != draft.prune:
        program.notice(op, f"is not pruned, since it has fewer than m = {plan.prune_run} channels")
    if len({(wish.method, wish.bits, wish.prune) for wish in wishes}) > 1:
        program.notice(op, f"is shared, and is stored once as {uses[wishes.index(options)].node.name} asks")
    if plan.bits < 8 and plan.table != "unique" and any(use.node.op_type == "Gather" for use in uses):
        program.notice(op, f"is an embedding table in {plan.bits} bits, which often ruins a model; validate it")
    return _apply_custom(program, op, plan, options.function) if plan.table == "custom" else plan


def plan_weights(program: Program, choices: Choices) -> None:
    for op in float_weights(program):
        decision = _decide(program, op, choices)
        write(op, SKIP, decision if isinstance(decision, str) else None)
        if isinstance(decision, WeightPlan):
            decision.attach(op)
    program.sweep()
