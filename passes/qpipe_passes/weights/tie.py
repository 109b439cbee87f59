"""Stores an output layer once with its embedding table, where the exporter wrote it as a transposed copy."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.tensors import is_float32, shape_of
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, replace, transpose
from qpipe_passes.program import Program
from qpipe_passes.weights.uses import float_weights, weight_uses


@dataclass(frozen=True)
class TieWeights(Pass):
    name = "tie-weights"

    def __call__(self, program: Program) -> None:
        weights = [op for op in float_weights(program) if isinstance(op, ops.Weight) and is_float32(op.output)]
        tables = [op for op in weights if any(use.node.op_type == "Gather" for use in weight_uses(op.output))]
        for table in tables:
            for copy in weights:
                if copy in tables or shape_of(copy.output) != shape_of(table.output)[::-1]:
                    continue
                rows, columns = program.array(table.output), program.array(copy.output).T
                if np.array_equal(rows[:1], columns[:1]) and np.array_equal(rows, columns):
                    if copy.is_before_in_block(table):
                        table.move_before(copy)
                    with before(copy):
                        replace(copy.output, transpose(table.output, (1, 0)))
                    program.notice(copy, f"is the transpose of {node_name(table)}, and is stored once with it")
