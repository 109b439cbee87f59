"""Finds the layers whose few bits leave far more noise at the outputs, for their size, than the others do."""

from qpipe_passes.channel_weights import by_channels
from qpipe_passes.graph import defining_op, name_of, node_name
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.patterns import find_contractions
from qpipe_passes.plan.cures import Cure, Cures, decibels, in_order
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.options import Choices
from qpipe_passes.program import Program
from qpipe_passes.weights.uses import stored_parts, weight_uses

_OUTSTANDING = 1.5  # the share of the noise that a step must remove, for each share of the bytes that it adds


def raise_bits(exact: Program, rounded: Program, choices: Choices, effects: Effects) -> Cures:
    """`rounded` is the same program, with its weights rounded to the nearest values."""
    twins, usual, steps = rounded.values_by_name(), choices.weights, []
    size, noise = sum(rounded.store[key].nbytes for key in rounded.store), 0.0
    for each in find_contractions(exact):
        if (effect := effects.layers.get(name := str(name_of(each.op.result)))) is None:
            continue
        twin = defining_op(twins[name]).operands[1]
        errors = rounded.array(twin) - exact.array(each.op.weight)
        noise += (own := effect.noise_of(by_channels(each.op, errors)))
        if own and len(weight_uses(each.weight)) == 1 and choices.weights_for(node_of(each.op)) == usual:
            stored = stored_parts(defining_op(twins[str(name_of(each.weight))]))
            more = errors.size + 4 * len(effect.results) - sum(rounded.store[part.key].nbytes for part in stored)
            steps.append((own, max(more, 1) / size, node_name(each.op)))
    before, room, chosen, left = noise, usual.spare, [], 4.0 ** (usual.bits - 7)
    for own, more, node in sorted(steps, key=lambda step: -step[0] / step[1]):
        if more <= room and own / noise > _OUTSTANDING * more:
            chosen.append(Cure("8-bit weights", (node,), decibels(own), decibels(own * left), size=more))
            noise, room = noise - own * (1 - left), room - more
    return Cures(in_order(chosen), decibels(before), decibels(noise), effects.samples)
