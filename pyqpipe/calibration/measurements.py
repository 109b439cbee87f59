"""Answers the passes that need more of the samples than statistics hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.samples import Batch, Samples
from pyqpipe.samples.progress import track
from qpipe_passes.numerics.hessians import Hessian, HessianBuilder, Reading
from qpipe_passes.program import Program


@dataclass(frozen=True)
class Probed:
    samples: Samples

    def _run(self, program: Program, names: Sequence[str], doing: str) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
        probe = Probe(program, list(dict.fromkeys(names)), find_target("cpu"))
        for batch in track(self.samples, doing):
            yield batch, probe.run(batch.inputs)

    def hessians(self, program: Program, readings: Sequence[Reading], *, is_last: bool) -> Mapping[Reading, Hessian]:
        if not is_last:
            self.samples.keep()
        builders = {reading: HessianBuilder(reading.groups, reading.depth) for reading in readings}
        for batch, tensors in self._run(program, [reading.tensor for reading in readings], "Measuring Hessians"):
            for reading, builder in builders.items():
                tensor = tensors[reading.tensor]
                is_summed_first = reading.axis % tensor.ndim == 0  # then the first axis is not the batch
                for rows in reading.rows(tensor if is_summed_first else batch.unpadded(tensor)):
                    builder.add(rows)
        return {reading: builders.pop(reading).result() for reading in readings}

    def peaks(self, program: Program, names: Sequence[str]) -> Mapping[str, float]:
        peaks = dict.fromkeys(names, 0.0)
        for _, tensors in self._run(program, names, "Looking for overflow"):
            peaks = {name: float(np.abs(tensors[name]).max(initial=peak)) for name, peak in peaks.items()}
        return peaks
