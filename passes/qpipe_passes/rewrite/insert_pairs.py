"""Puts a quantize and a dequantize wherever the plan quantizes an operand or a result."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import dynamic_quantize
from qpipe_passes.graph import before, dequantize, name_of, quantize, set_name
from qpipe_passes.plan.records import DYNAMIC, OPERANDS, RESULT, Groups
from qpipe_passes.program import Program


@dataclass(frozen=True)
class InsertPairs(Pass):
    name = "insert-pairs"

    def __call__(self, program: Program) -> None:
        groups, taken = Groups(program), set(program.values_by_name())

        copies: Counter[str] = Counter()

        def named(stem: str, **results: ir.Value) -> ir.Value:
            for suffix, result in results.items():
                name = wanted = f"{stem}.{suffix}"
                while name in taken:
                    copies[wanted] += 1
                    name = f"{wanted}.{copies[wanted]}"
                taken.add(name)
                set_name(result, name)
            return results["rounded"]  # the suffix that reports and saved models know

        def pair(value: ir.Value, group: str) -> ir.Value:
            codes = quantize(value, groups[group])
            return named(name_of(value) or group, codes=codes, rounded=dequantize(codes, groups[group]))

        def dynamic_pair(value: ir.Value, leading_axes: int) -> ir.Value:
            codes, scale, zero_point = dynamic_quantize(value, leading_axes).results
            fake = ops.DynamicDequantize(codes, scale, zero_point, value.type).output
            return named(name_of(value) or "input", codes=codes, scale=scale, zero_point=zero_point, rounded=fake)

        for op, following in pairwise(program.ops()):
            if (leading_axes := read(op, DYNAMIC)) is not None:
                with before(op):
                    op.operands[0] = dynamic_pair(op.operands[0], leading_axes)
            for index, group in enumerate(read(op, OPERANDS, ())):
                if group is not None:
                    with before(op):
                        op.operands[index] = pair(op.operands[index], group)
            if (group := read(op, RESULT)) is not None:
                with before(following, like=op):
                    fake = pair(op.result, group)
                op.result.replace_all_uses_except(fake, fake.owner.input.owner.operation)
            for attribute in (OPERANDS, DYNAMIC, RESULT):
                write(op, attribute, None)
