"""Gives run-time scales to each layer that a static scale would hurt, even after SmoothQuant.

It goes by the statistics alone, and leaves the layers whose effect on the outputs was measured to `cures`.
"""

import math
from dataclasses import dataclass

from qpipe_dialect.attributes import write
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.plan.layers import Layers
from qpipe_passes.plan.records import DYNAMIC
from qpipe_passes.program import Program

# Run-time scales cost a pass over floats. They are for a layer that is noisier than this, and that they help this much.
_POOR_DB, _LEAST_GAIN_DB = 20, 6


def _decibels(signal: float, noise: float) -> float:
    return 10 * math.log10(max(signal, 1e-300) / max(noise, 1e-300))


@dataclass(frozen=True)
class PlanDynamicScales(Pass):
    name = "plan-dynamic-scales"

    def __call__(self, program: Program) -> None:
        layers = Layers(program, self.name)
        for readers in (each for each in layers.readers() if each.options.scales == "auto"):
            if layers.effects_of(readers) or not readers.options.slowdown or readers.options.bits > 8:
                continue
            layer, plain = layers.estimate(readers)
            static = _decibels(layer.signal, (layer.equalized(plain) if layers.can_smooth(readers) else plain).noise)
            if not (layer.signal and static < _POOR_DB):
                continue
            dynamic = _decibels(layer.signal, layer.noise_with_run_time_scales())
            for op in readers.ops if dynamic > static + _LEAST_GAIN_DB else ():
                write(op, DYNAMIC, separable_axes(op))
                program.notice(op, f"takes run-time scales: about {dynamic:.0f} dB, for {static:.0f} with one")
