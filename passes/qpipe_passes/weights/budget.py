"""Chooses the width of each planned weight, so that a file of a given size stays as close to float as it can.

The divergence is taken to be a sum over the weights, each term in proportion to the power of that weight's rounding
errors. One trial of random errors for each weight measures the factor.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from qpipe_dialect.attributes import write
from qpipe_dialect.blocks import reduce_blocks, spread
from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import static_shape
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.graph import is_constant
from qpipe_passes.numerics.budget import allocate
from qpipe_passes.numerics.gptq import share_left
from qpipe_passes.numerics.repair import Inputs
from qpipe_passes.program import Measurements, Program, Trial
from qpipe_passes.weights.encoding import attach, plan_of
from qpipe_passes.weights.plan import options_for
from qpipe_passes.weights.repair import FEW_SAMPLES, LOOKED_UP, Layer, as_rows, layers_of
from qpipe_passes.weights.uses import FloatWeight, float_weights, stored_parts, weight_uses

MAX_SIZE = "qpipe.max_size"  # on the module: the bytes that its compiled file may have

_TRIAL = 0.04  # the largest error in a trial, as a share of its block's peak: about that of 5 bits
_CODE, _CODE_FOR_A_WEIGHT = 150_000, 4_000  # bytes that are set aside
_PANEL = 64  # kernels pad a matrix to at most so many columns
_LOOKED_UP_GROWS = 2  # GPTQ moves errors to where the matmul does not feel them, but a Gather does

Plans = Mapping[FloatWeight, WeightPlan]


def _errors(program: Program, op: FloatWeight, plan: WeightPlan, seed: int) -> np.ndarray:
    weight = program.array(op.output)
    peaks = spread(reduce_blocks(np.maximum, np.abs(weight), plan.block), weight.shape, plan.block)
    return (np.random.default_rng(seed).random(weight.shape, np.float32) - 0.5) * (2 * _TRIAL * peaks)


def _shares_left(program: Program, measurements: Measurements, layers: list[Layer]) -> Iterator[float]:
    """Of each layer's error, after GPTQ."""
    stepper, tracked = measurements.stepper(program, FEW_SAMPLES), measurements.track(layers, "Measuring Hessians")
    for (source, is_tied), group in groupby(tracked, lambda layer: (layer.contraction.input, layer.is_tied)):
        inputs = Inputs(as_rows(stepper.advance([source])[0]))
        share = share_left(inputs.hessian(LOOKED_UP * is_tied)) if inputs.are_usable else 1.0
        yield from (share for _ in group)


def _measured(program: Program, measurements: Measurements, plans: Plans) -> dict[FloatWeight, float]:
    """The divergence that each weight's trial causes. A weight that only other kinds of ops read is left out."""
    choices, order = program.given.choices_for(SpendBudget.name), {op: at for at, op in enumerate(program.ops())}
    layers = [layer for layer in layers_of(program) if layer.weight in plans and not layer.window]
    guided = [each for each in layers if options_for(weight_uses(each.weight.output), choices).rounding != "nearest"]
    shares = dict(zip((each.weight for each in guided), _shares_left(program, measurements, guided), strict=True))
    errors = {op: partial(_errors, program, op, plan, seed) for seed, (op, plan) in enumerate(plans.items())}
    found = []

    def multiplied(layer: Layer, x: np.ndarray) -> np.ndarray:
        return x @ layer.by_depth(errors[layer.weight]()) * np.float32(layer.contraction.op.alpha)

    def looked_up(op: FloatWeight, order: tuple[int, ...], indices: np.ndarray) -> np.ndarray:
        return errors[op]().transpose(order)[indices]

    for layer in layers:
        trial = Trial(layer.contraction.input, layer.contraction.op.result, partial(multiplied, layer))
        found.append((order[layer.contraction.op], layer.weight, shares.get(layer.weight, 1.0), trial))
    for op in plans:
        for use in weight_uses(op.output):
            if use.is_lookup and use.op in order and not is_constant(use.op.operands[1]):
                trial = Trial(use.op.operands[1], use.op.result, partial(looked_up, op, use.order))
                found.append((order[use.op], op, _LOOKED_UP_GROWS if op in shares else 1.0, trial))
    found.sort(key=lambda each: each[0])
    costs: dict[FloatWeight, float] = defaultdict(float)
    divergences = measurements.divergences(program, [trial for *_, trial in found])
    for (_, op, share, _), divergence in zip(found, divergences, strict=True):
        costs[op] += share * divergence
    if not np.isfinite(divergences).all():
        raise Error("The model gives NaN or infinity on the samples, so they cannot guide --max-size. Check them.")
    return costs


def _guessed(program: Program, plans: Plans) -> dict[FloatWeight, float]:
    """Each weight counts the same, and a tied table as much as all the others."""
    program.notices.append("the size was spent by a rule of thumb, since no samples were given")
    tied = {layer.weight for layer in layers_of(program) if layer.is_tied}
    return {op: len(plans) if op in tied else 1 for op in plans}


def _size(op: FloatWeight, plan: WeightPlan) -> int:
    """As kernels pack it."""
    shape = static_shape(op.output)
    steps = [_PANEL if axis == plan.output_axis else size or 1 for axis, size in enumerate(plan.block)]
    return plan.encoding.size(plan, tuple(length + -length % step for length, step in zip(shape, steps, strict=True)))


@dataclass(frozen=True)
class SpendBudget(Pass):
    name = "spend-budget"

    size: int = 0  # in bytes, or 0 for no budget

    def __call__(self, program: Program) -> None:
        if not self.size:
            return
        choices, weights = program.given.choices_for(self.name), float_weights(program)
        planned = {op: plan for op in weights if (plan := plan_of(op))}
        usual = choices.weights
        free = {
            op: plan
            for op, plan in planned.items()
            if plan.encoding.noise(plan) is not None
            and all(
                choices.weights_for(use.node).bits == (8 if use.is_lookup else usual.bits)
                for use in weight_uses(op.output)
            )
        }
        if not free:
            raise Error('--max-size chooses the bits of weights in "blocks", and there are none. Use the recipe w4a8.')
        replaced = {part.key for op in planned for part in stored_parts(op)}
        rest = sum(program.store[key].nbytes for key in program.store if key not in replaced)
        rest += _CODE + _CODE_FOR_A_WEIGHT * len(weights)

        def sizes_of(ops: Plans) -> np.ndarray:
            return np.array([[_size(op, each) for each in _widths(plan)] for op, plan in ops.items()])

        def room_for(ops: Plans) -> int:
            room = self.size - rest - sum(_size(op, plan) for op, plan in planned.items() if op not in ops)
            if (least := int(sizes_of(ops)[:, 0].sum())) > room:
                raise Error(f"The model cannot fit in {self.size:,} bytes. Give at least {self.size - room + least:,}.")
            return room

        room_for(free)  # before the long work
        measurements = program.given.measurements
        costs = _measured(program, measurements, free) if measurements else _guessed(program, free)
        # What no trial reaches counts as the others do on average.
        factors = np.array([[costs.get(op, np.mean([*costs.values()] or 1))] for op in free])
        noises = np.array([[each.encoding.noise(each) for each in _widths(plan)] for plan in free.values()])
        for (op, plan), at in zip(
            free.items(), allocate(sizes_of(free), factors * noises, room_for(free)), strict=True
        ):
            attach(_widths(plan)[at], op)
        write(program.module, MAX_SIZE, self.size)


def _widths(plan: WeightPlan) -> list[WeightPlan]:
    return [replace(plan, bits=bits) for bits in plan.encoding.widths]
