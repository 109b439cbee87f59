"""Marks the nodes that `compute-float16` must leave in float32, by the recipe and by the samples."""

from dataclasses import dataclass

from qpipe_dialect.attributes import write
from qpipe_dialect.tensors import is_float32
from qpipe_passes.base import Pass
from qpipe_passes.graph import is_constant, producer, users
from qpipe_passes.plan.nodes import computing_ops, node_of
from qpipe_passes.program import Measurements, Program
from qpipe_passes.weights.float16 import FLOAT32, LARGEST, OVERFLOWS

_HEADROOM = 2  # other inputs may give larger values than the samples did


def _mark_overflows(program: Program, measurements: Measurements) -> None:
    named = program.values_by_name().items()
    values = {name: value for name, value in named if is_float32(value) and not is_constant(value)}
    for name, peak in measurements.peaks(program, list(values)).items():
        if not peak <= LARGEST / _HEADROOM:
            maker = producer(values[name])
            for op in users(values[name]) if maker is None else [maker]:
                write(op, OVERFLOWS, True)


@dataclass(frozen=True)
class PlanFloat16(Pass):
    name = "plan-float16"

    def __call__(self, program: Program) -> None:
        choices = program.given.choices_for(self.name)
        if program.given.measurements:
            _mark_overflows(program, program.given.measurements)
        else:
            program.notices.append("without samples, only constants were checked for overflow of float16")
        for op in computing_ops(program):
            if choices.compute_for(node_of(op)) == "float32":
                write(op, FLOAT32, "the recipe says so")
