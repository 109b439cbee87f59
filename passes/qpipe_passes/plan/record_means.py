"""Records the means of each layer's input and result in float, for `correct-biases` to restore."""

from dataclasses import dataclass

from qpipe_dialect.attributes import write
from qpipe_passes.base import Pass
from qpipe_passes.channel_weights import mean_result
from qpipe_passes.plan.layers import Layers
from qpipe_passes.plan.records import MEANS
from qpipe_passes.program import Program


@dataclass(frozen=True)
class RecordMeans(Pass):
    name = "record-means"

    def __call__(self, program: Program) -> None:
        for readers in Layers(program, self.name).readers():
            means = readers.channels.mean
            for op in readers.ops if readers.options.correct_bias and program.given.corrects else ():
                write(op, MEANS, {"input": means, "result": mean_result(op, program.array(op.weight), means)})
