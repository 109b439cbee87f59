"""Replaces each planned weight with its compressed tensors and the constexpr ops that decode them."""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, to_attribute
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, replace
from qpipe_passes.numerics.affine import Codes, quantize_weight
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import WeightPlan


@dataclass(frozen=True)
class CompressWeights(Pass):
    name = "compress-weights"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if not (isinstance(op, ops.Weight) and (plan := WeightPlan.of(op))):
                continue
            key, kind = read(op, "key"), Codes(plan.bits, plan.signed, plan.symmetric)
            codes, scale, zero_point = quantize_weight(program.array(op.output), plan.block, kind)
            with before(op):
                decoded = ops.AffineDequantize(
                    program.weight(f"{key}.codes", codes, plan.bits),
                    program.weight(f"{key}.scale", scale),
                    program.weight(f"{key}.zero_point", zero_point, plan.bits) if zero_point.any() else None,
                    to_attribute(plan.block),
                    op.output.type,
                )
            replace(op.output, decoded.output)
