"""Removes quantizes and dequantizes that change nothing.

- A quantize of a dequantize with the same parameters gives back the codes.
- Equal quantizes of one value are one, and so are equal dequantizes, with fixed or run-time scales.

A dequantize of a quantize is the fake quantization itself, and always stays.
"""

from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import codes_of, replace
from qpipe_passes.program import Program


@dataclass(frozen=True)
class RemoveRedundantPairs(Pass):
    name = "remove-redundant-pairs"

    def __call__(self, program: Program) -> None:
        seen: dict[object, ir.Value] = {}
        twins: dict[object, ir.OpView] = {}
        for op in program.ops():
            if isinstance(op, ops.DynamicQuantize | ops.DynamicDequantize):
                twin = twins.setdefault((*op.operands, *(result.type for result in op.results)), op)
                if twin != op:
                    for old, new in zip(op.results, twin.results, strict=True):
                        replace(old, new)
            if not isinstance(op, ops.Quantize | ops.Dequantize):
                continue
            quantization = op.quantization
            codes, earlier = codes_of(op.input)
            same = codes if earlier == quantization else seen.setdefault((op.input, quantization), op.output)
            if same != op.output:
                replace(op.output, same)
