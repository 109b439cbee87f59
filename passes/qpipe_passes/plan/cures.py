"""Chooses the cures that cost time: those that remove the most noise at the outputs for the time that they take."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import node_name
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.plan import costs
from qpipe_passes.plan.layers import Layers, Readers, owns_weight
from qpipe_passes.plan.options import ActivationOptions
from qpipe_passes.program import Program

# What a recipe says to give a layer each cure.
CURES: Mapping[str, Mapping[str, object]] = {
    "channel scales": {"activations": {"channel_scales": True}},
    "run-time scales": {"activations": "dynamic"},
    "16-bit input": {"activations": {"bits": 16}},
    "float input": {"activations": "none"},
    "8-bit weights": {"weights": {"method": "affine", "bits": 8, "granularity": "channel", "symmetric": True}},
    "float16 weights": {"activations": "none", "weights": "float16"},
}

_SPARE_TIME = 0.022  # that is spent even on a model that is close enough: a hard input can have 15 dB less
_SPARE_DB, _LEAST_DB_FOR_TIME = 50, 10  # but not above this, nor for less than 0.1 dB for each percent
_BYTES = 0.5  # doubling the size counts as this much more time


@dataclass(frozen=True)
class Cure:
    name: str
    nodes: tuple[str, ...]  # which read one tensor
    before: float  # the estimated dB of the outputs, if these layers were the only ones with errors
    after: float
    time: float = 0.0  # that it adds, as a share of the model's
    size: float = 0.0  # likewise


@dataclass(frozen=True)
class Cures:
    """What was chosen, with estimates of the outputs' dB. Without them, `remark` says why nothing was measured."""

    chosen: tuple[Cure, ...] = ()
    before: float | None = None
    after: float | None = None
    samples: int = 0
    remark: str = ""
    measured: float | None = None  # dB of the worst output, on a few of the samples that calibrated the model


@dataclass(frozen=True)
class _Rung:
    name: str
    noise: float
    time: float = 0.0
    bytes: int = 0


def decibels(noise: float) -> float:
    return -10 * math.log10(max(noise, 1e-20))


def _ladder(layers: Layers, readers: Readers, effects: Effects) -> Iterator[_Rung]:
    tensor, pairs = layers.measured(readers), list(zip(readers.contractions, layers.effects_of(readers), strict=True))
    assert tensor is not None
    yield _Rung("", tensor.static(equalized=layers.can_smooth(readers)).noise)
    if readers.options.scales != "auto" or readers.options.bits != 8:
        return
    own_pass, can_scale = costs.own_pass(*pairs[0]), layers.can_scale(readers)
    integer, floats = (
        sum(time(*pair, effects.samples) for pair in pairs) for time in (costs.in_integers, costs.in_float)
    )
    if can_scale:
        yield _Rung("channel scales", tensor.static(equalized=True).noise, own_pass)
    rescaling = costs.run_time_scales(pairs) + own_pass * layers.floats_for_each_code(readers)
    yield _Rung("run-time scales", tensor.dynamic(equalized=can_scale).noise, rescaling)
    yield _Rung("16-bit input", tensor.weight_noise, integer + 2 * own_pass * len(pairs))
    yield _Rung("float input", tensor.weight_noise, floats - integer)
    if all(map(owns_weight, readers.ops)):
        more = sum(math.prod(static_shape(each.weight)) for each in readers.contractions)
        yield _Rung("float16 weights", 0, floats - integer, more)


def in_order(chosen: Iterable[Cure]) -> tuple[Cure, ...]:
    return tuple(sorted(chosen, key=lambda cure: cure.before))


def choose_cures(program: Program, margin: float = 0) -> Cures:
    """The program has its weights planned, and is given the statistics and the effects."""
    layers, effects = Layers(program, "the choice of cures"), program.given.effects
    assert effects is not None
    groups = [each for each in layers.readers() if each.options.needs_statistics and layers.effects_of(each)]
    ladders = [list(_ladder(layers, each, effects)) for each in groups]
    if not groups:
        return Cures(samples=effects.samples)
    whole = effects.other_time + sum(
        costs.in_integers(*pair, effects.samples)
        for each in groups
        for pair in zip(each.contractions, layers.effects_of(each), strict=True)
    )
    size = sum(math.prod(static_shape(layer.weight)) for each in groups for layer in each.contractions)
    options: ActivationOptions = next((each.options for each in groups if each.options.scales == "auto"), None) or (
        ActivationOptions(slowdown=0)
    )

    def cost(rung: _Rung) -> float:
        return rung.time / whole + _BYTES * rung.bytes / size

    def noise() -> float:
        return sum(rung.noise for rung in taken)

    def climb(room: float, enough: float, least: float) -> None:
        """Takes the best step that fits, until the outputs have `enough` dB or it gains under `least` for its cost."""
        while decibels(now := noise()) < enough:
            left = room - sum(map(cost, taken))
            steps = [
                (min(taken[at].noise - rung.noise, now - 10 ** (-enough / 10)) / max(more, 1e-6), at, rung)
                for at, ladder in enumerate(ladders)
                for rung in ladder
                if rung.noise < 0.9 * taken[at].noise and (more := cost(rung) - cost(taken[at])) <= left
            ]
            if not steps or 10 / math.log(10) * (best := max(steps, key=lambda step: step[0]))[0] / now < least:
                return
            taken[best[1]] = best[2]

    taken = [ladder[0] for ladder in ladders]
    before = decibels(noise())
    if options.slowdown:
        climb(options.slowdown, options.least_snr + margin, 0)
        climb(min(options.slowdown, _SPARE_TIME), _SPARE_DB, _LEAST_DB_FOR_TIME)
    chosen = (
        Cure(
            rung.name,
            tuple(map(node_name, each.ops)),
            decibels(first.noise),
            decibels(rung.noise),
            rung.time / whole,
            rung.bytes / size,
        )
        for each, (first, *_), rung in zip(groups, ladders, taken, strict=True)
        if rung.name
    )
    return Cures(in_order(chosen), before, decibels(noise()), effects.samples)
