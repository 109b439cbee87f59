"""Turns a MatMul of two dequantized tensors into an integer product, with its activations and closing quantize."""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.base import Pass
from qpipe_passes.fuse.epilogues import closed, epilogue_of
from qpipe_passes.graph import before, codes_of, replace
from qpipe_passes.patterns import UNARY_STEPS, Chain, follow, is_product, why_not_batched
from qpipe_passes.program import Program


@dataclass(frozen=True)
class FuseProducts(Pass):
    name = "fuse-products"

    def __call__(self, program: Program) -> None:
        for op in filter(is_product, program.all_ops()):
            codes, quantizations = zip(*map(codes_of, op.operands), strict=True)
            if not all(quantizations):
                continue
            wide = any(dtype_of(each).itemsize != 1 for each in codes)
            if reason := "an int32 accumulator needs 8-bit input" if wide else why_not_batched(op):
                program.notice(op, f"fake-quantizes its operands and multiplies in float: {reason}")
                continue
            links = closed(Chain(op, follow(program, op, -1, set(), UNARY_STEPS)))
            result = links[-1].op.result if links else op.result
            with before(op):
                steps, _, _ = epilogue_of(program, links, ())
                fused = ops.BatchMatMul(*codes, *quantizations, result.type, epilogue=steps)
            replace(result, fused.output)
