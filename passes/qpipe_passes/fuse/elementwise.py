"""Turns what lies between a dequantize and a quantize into one op on codes, if it is elementwise.

That is a requantize, an Add or a Mul that no contraction took in, an activation, or several of those in a row.
"""

from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import RESIDUAL_STEPS
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.fuse.epilogues import channels_last, closed, epilogue_of, quantize_link
from qpipe_passes.graph import before, codes_of, inverse, replace, transpose
from qpipe_passes.patterns import ALL_STEPS, CHANNEL_STEPS, Chain, Link, feature_axis, follow, link_of
from qpipe_passes.program import Program


def _links(program: Program, op: ir.OpView, source: ir.Value, taken: set[ir.OpView]) -> list[Link]:
    """From a dequantized `source`, through `op`, to a quantize; none if it does not get there."""
    if isinstance(op, ops.Quantize):
        return [quantize_link(op)]
    if (first := link_of(program, op, source, feature_axis(source))) is None:
        return []
    steps = (CHANNEL_STEPS if first.step.kind in RESIDUAL_STEPS else ALL_STEPS) - {"round"}
    links = [first, *closed(Chain(op, follow(program, op, feature_axis(source), taken, steps)))]
    return links if links[-1].step.kind == "quantize" else []


def _fuse(program: Program, source: ir.Value, links: list[Link]) -> ir.Value:
    (codes, quantization), shape = codes_of(source), shape_of(source)
    has_vectors = any(link.step.kind in ("add", "mul") for link in links)
    order = channels_last(len(shape)) if has_vectors and feature_axis(source) == 1 else tuple(range(len(shape)))
    steps, vectors, residual = epilogue_of(program, links, order)
    result = tensor_type([shape[axis] for axis in order], dtype_of(links[-1].op.result))
    fused = ops.Elementwise(
        transpose(codes, order), vectors, residual, result, epilogue=steps, quantization=quantization
    )
    return transpose(fused.output, inverse(order))


@dataclass(frozen=True)
class FuseElementwise(Pass):
    name = "fuse-elementwise"

    def __call__(self, program: Program) -> None:
        taken: set[ir.OpView] = set()
        for op in program.all_ops():
            sources = [value for value in op.operands if codes_of(value)[1] and shape_of(value)]
            if not sources or op in taken or not (links := _links(program, op, sources[0], taken)):
                continue
            with before(links[-1].op, like=op):
                replace(links[-1].op.result, _fuse(program, sources[0], links))
