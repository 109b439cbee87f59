"""Puts a quantize and a dequantize wherever the plan rounds an operand or a result."""

from dataclasses import dataclass
from itertools import pairwise

from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, dequantize, name_of, quantize, set_name
from qpipe_passes.plan.records import OPERANDS, RESULT, Groups
from qpipe_passes.program import Program


@dataclass(frozen=True)
class InsertPairs(Pass):
    name = "insert-pairs"

    def __call__(self, program: Program) -> None:
        groups, taken = Groups(program), set(program.values_by_name())

        def pair(value: ir.Value, group: str) -> ir.Value:
            codes = quantize(value, groups[group])
            rounded = dequantize(codes, groups[group])
            for result, suffix in ((codes, "codes"), (rounded, "rounded")):
                name = f"{name_of(value) or group}.{suffix}"
                while name in taken:
                    name += "'"
                taken.add(name)
                set_name(result, name)
            return rounded

        for op, following in pairwise(program.ops()):
            for index, group in enumerate(read(op, OPERANDS, ())):
                if group is not None:
                    with before(op):
                        op.operands[index] = pair(op.operands[index], group)
            if (group := read(op, RESULT)) is not None:
                with before(following, like=op):
                    rounded = pair(op.result, group)
                op.result.replace_all_uses_except(rounded, rounded.owner.input.owner.operation)
            write(op, OPERANDS, None)
            write(op, RESULT, None)
