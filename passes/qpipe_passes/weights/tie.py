"""Stores an output layer once with its embedding table, where the exporter wrote it as a copy."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.tensors import is_float32, shape_of
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, replace, transpose, users
from qpipe_passes.program import Program
from qpipe_passes.weights.uses import FloatWeight, float_weights, weight_uses


def _order_of_copy(program: Program, table: FloatWeight, copy: FloatWeight) -> tuple[int, int] | None:
    """How the table must be transposed to equal the other weight, if it does."""
    for order in (0, 1), (1, 0):
        if copy.parent == table.parent and shape_of(copy.output) == tuple(shape_of(table.output)[at] for at in order):
            ours, theirs = program.array(table.output).transpose(order), program.array(copy.output)
            if np.array_equal(ours[:1], theirs[:1]) and np.array_equal(ours, theirs):
                return order
    return None


@dataclass(frozen=True)
class TieWeights(Pass):
    name = "tie-weights"

    def __call__(self, program: Program) -> None:
        weights = [op for op in float_weights(program) if isinstance(op, ops.Weight) and is_float32(op.output)]
        tables = [op for op in weights if any(use.is_lookup for use in weight_uses(op.output))]
        for table in tables:
            for copy in (op for op in weights if op not in tables and users(op.output)):
                if (order := _order_of_copy(program, table, copy)) is None:
                    continue
                if copy.is_before_in_block(table):
                    table.move_before(copy)
                with before(copy):
                    replace(copy.output, transpose(table.output, order))
                program.notice(copy, f"holds the values of {node_name(table)}, and is stored once with it")
