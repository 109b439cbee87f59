"""Finds the tensors that are worth having as codes: the inputs of integer ops, and what leads only to them."""

from collections.abc import Mapping

from torch_mlir import ir

from qpipe_dialect.tensors import is_float32
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant, only_user, producer
from qpipe_passes.op_table import moved_operands
from qpipe_passes.patterns import (
    CHANNEL_STEPS,
    UNARY_STEPS,
    Chain,
    Contraction,
    average_window,
    feature_axis,
    find_contractions,
    follow,
    is_product,
    why_not_batched,
)
from qpipe_passes.plan.options import ActivationOptions
from qpipe_passes.program import Program


def _is_plain_add(op: ir.OpView) -> bool:
    if not isinstance(op, onnx_ops.Add) or not is_float32(op.result):
        return False
    return all(value.type == op.result.type and not is_constant(value) for value in op.operands)


def coded_operands(chain: Chain) -> list[ir.Value]:
    """Those that the chain's first op can read as codes."""
    both = isinstance(chain.op, onnx_ops.Add) or is_product(chain.op)
    return list(chain.op.operands) if both else [chain.input]


def own_result(chain: Chain) -> ir.OpView:
    """The op whose result a runtime without fused epilogues would quantize."""
    first = chain.links[0].op if chain.links else None
    return first if isinstance(first, onnx_ops.Clamp) else chain.op


class Candidates:
    """The chains that could run on codes, by their first op."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.multiplying: dict[ir.OpView, Chain] = {each.op: each for each in find_contractions(program)}
        self.connecting: dict[ir.OpView, Chain] = {}  # averages and sums: they gain only between other ops on codes
        taken = {link.op for chain in self.multiplying.values() for link in chain.links}
        for op in program.ops():
            if is_product(op) and not why_not_batched(op):
                self.multiplying[op] = Chain(op, follow(program, op, -1, taken, UNARY_STEPS))
            elif op not in taken and (_is_plain_add(op) or average_window(program, op)):
                axis = feature_axis(op.result) if isinstance(op, onnx_ops.Add) else 1
                self.connecting[op] = Chain(op, follow(program, op, axis, taken, CHANNEL_STEPS))

    def demand(self, integer: Mapping[Chain, ActivationOptions]) -> dict[ir.Value, ActivationOptions]:
        """What is wanted as codes if the given chains run in integers, and with which options."""
        wanted = {value: options for chain, options in integer.items() for value in coded_operands(chain)}
        ends = {chain.last: chain for chain in (*integer, *self.connecting.values())}
        for op in reversed(self.program.ops()):
            options = next((wanted[result] for result in op.results if result in wanted), None)
            if options is None:
                continue
            sources = moved_operands(op)
            if (chain := ends.get(op)) and chain.op in self.connecting:
                made = (
                    value
                    for value in coded_operands(chain)
                    if producer(value) in ends or moved_operands(producer(value))
                )
                sources = [value for value in made if value not in wanted and only_user(value) is not None]
            elif isinstance(chain, Contraction) and isinstance(chain.op, onnx_ops.Conv):
                # A shortcut that ends in codes anyway travels as codes, at a quarter of the memory traffic.
                added = (link.extra for link in chain.links if link.step.kind == "add_residual")
                sources = [extra for extra in added if isinstance(extra, ir.Value)]
            for value in sources:
                wanted.setdefault(value, options)
        return wanted
