"""Compresses planned weights by GPTQ, each on the inputs that the float model gives it.

It has the samples read once for each share of the weights whose Hessians fit in memory.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.errors import Error
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WeightOptions
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.hessians import Hessian, HessianBuilder, Reading
from qpipe_passes.program import Program
from qpipe_passes.weights.compress import compress_planned
from qpipe_passes.weights.encoding import plan_of
from qpipe_passes.weights.inputs import readings
from qpipe_passes.weights.plan import options_for
from qpipe_passes.weights.uses import FloatWeight, float_weights, weight_uses

MEMORY = 1 << 30  # bytes of Hessians that are held at once

_Share = dict[FloatWeight, tuple[Layout, list[Reading]]]  # by the op that gives the weight


def _nearest(program: Program, op: FloatWeight, reason: str) -> None:
    program.notice(op, f"is rounded to the nearest values and not by GPTQ, since {reason}")


def _readings_of(share: _Share) -> list[Reading]:
    return list(dict.fromkeys(reading for _, found in share.values() for reading in found))


def _shares(program: Program, weights: Iterable[FloatWeight]) -> list[_Share]:
    shares: list[_Share] = [{}]
    visible = program.values_by_name().keys()
    held: dict[Reading, int] = {}
    for op in weights:
        if isinstance(found := readings(op, visible), str):
            _nearest(program, op, found)
            continue
        own = {reading: HessianBuilder.size(reading.groups, reading.depth) for reading in found[1]}
        if sum((held | own).values()) > MEMORY:
            shares.append({})
            held = {}
        shares[-1][op], held = found, held | own
    return [share for share in shares if share]


def _inputs(
    program: Program, share: _Share, hessians: Mapping[Reading, Hessian]
) -> dict[FloatWeight, tuple[Layout, Hessian]]:
    inputs = {}
    for op, (layout, found) in share.items():
        total = functools.reduce(operator.add, (hessians[reading] for reading in found))
        if not all(np.isfinite(sums).all() for sums in total.sums):
            _nearest(program, op, "the samples gave it NaN, infinity or a mask")
        elif not any(sums.any() for sums in total.sums):
            _nearest(program, op, "the samples gave it only zeros")
        else:
            inputs[op] = layout, total
    return inputs


def refuse_without_samples(wishes: Iterable[WeightOptions], *, has_statistics: bool) -> None:
    for rounding in {wish.rounding for wish in wishes if wish.wants_samples} - {"auto"}:
        given = ", which saved statistics do not hold" * has_statistics
        raise Error(f'rounding = "{rounding}" needs sample inputs{given}. Give about 100 with --calibration.')


@dataclass(frozen=True)
class Gptq(Pass):
    """It compresses at once, since the IR holds no Hessians."""

    name = "gptq"

    def __call__(self, program: Program) -> None:
        given, choices = program.given, program.given.choices_for(self.name)
        wishes = {op: options_for(weight_uses(op.output), choices) for op in float_weights(program) if plan_of(op)}
        if not (guided := [op for op, wish in wishes.items() if wish.wants_samples]):
            return
        if given.measurements is None:
            refuse_without_samples(wishes.values(), has_statistics=given.statistics is not None)
            reason = "no samples were given" if given.statistics is None else "saved statistics hold no samples"
            program.notices.append(
                f"weights are rounded to the nearest values, since {reason}. Below 8 bits that ruins some models: "
                "validate it, or give about 100 samples with --calibration"
            )
            return
        shares, exact = _shares(program, guided), program.copy()
        for number, share in enumerate(shares, 1):
            wanted = _readings_of(share)
            inputs = _inputs(program, share, given.measurements.hessians(exact, wanted, is_last=number == len(shares)))
            compress_planned(program, list(inputs), inputs)
            del inputs
