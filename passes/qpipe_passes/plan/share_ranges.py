"""Gives the steps of a recurrent layer one range and no bias of their own, so that they share a kernel."""

from dataclasses import dataclass

from qpipe_dialect.attributes import write
from qpipe_passes.base import Pass
from qpipe_passes.plan.layers import Layers
from qpipe_passes.plan.records import SHARED_RANGE
from qpipe_passes.program import Program


@dataclass(frozen=True)
class ShareRanges(Pass):
    name = "share-ranges"

    uses: int = 16  # of one weight, from which on a layer counts as recurrent

    def __call__(self, program: Program) -> None:
        recurrent = (steps for steps in Layers(program, self.name).by_weight() if len(steps) >= self.uses)
        for number, steps in enumerate(recurrent):
            for each in steps:
                write(each.op, SHARED_RANGE, number)
