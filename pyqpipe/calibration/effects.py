"""Measures each layer's effect on the model's outputs."""

from collections.abc import Iterable
from dataclasses import replace

from pyqpipe.samples import Batch
from pyqpipe.simulation.gradients import Gradients
from pyqpipe.support.progress import waiting
from qpipe_dialect.context import ir_context
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.plan.effects import EffectCollector
from qpipe_passes.program import Program

_FEWEST, _MOST = 4, 32  # samples
_WORK = 6e10  # multiplies, in the runs forwards. It goes by no clock, so that results repeat


@ir_context()
def measure_effects(program: Program, batches: Iterable[Batch]) -> Effects:
    """On the first few samples."""
    collector, count = EffectCollector(program), 0
    gradients = Gradients(program, collector.wanted)
    with waiting("Measuring each layer's effect on the outputs"):
        for batch in batches:
            collector.add(gradients.run(batch), batch.count + batch.padding)
            if (count := count + batch.count) >= _MOST or (count >= _FEWEST and count * collector.multiplies > _WORK):
                break
    return replace(collector.result(), guessed=tuple(sorted(gradients.guessed)))
