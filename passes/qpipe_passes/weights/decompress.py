"""Replaces each compressed weight with an ordinary one of the same values and the same name."""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, replace
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import NOISE
from qpipe_passes.weights.uses import FloatWeight, float_weights


def decompress(program: Program, op: FloatWeight) -> None:
    with before(op):
        dense = program.weight(node_name(op), program.array(op.output))
    write(dense.owner, NOISE, read(op, NOISE))
    replace(op.output, dense)


@dataclass(frozen=True)
class DecompressWeights(Pass):
    name = "decompress-weights"

    def __call__(self, program: Program) -> None:
        for op in float_weights(program):
            if isinstance(op, ops.CONSTEXPR):
                decompress(program, op)
