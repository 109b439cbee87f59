"""Puts a quantize and a dequantize wherever the plan quantizes an operand or a result."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.weight_ops import integer_block
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import dynamic_quantize
from qpipe_passes.graph import SKIP, before, dequantize, name_of, quantize, set_name
from qpipe_passes.patterns import find_contractions
from qpipe_passes.plan.records import BLOCKS, DYNAMIC, OPERANDS, RESULT, Groups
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

        for each in find_contractions(program) if any(read(op, BLOCKS) for op in program.ops()) else ():
            if read(each.op, BLOCKS) and (block := integer_block(each.weight, each.output_axis)):
                with before(each.op):
                    rounded = ops.RoundBlocks(each.input, block, each.input.type).output
                each.op.operands[0] = named(name_of(each.input) or "input", rounded=rounded)
            elif read(each.op, BLOCKS):
                write(each.op, SKIP, "its weight is not signed integers in blocks of 32 to 256, without zero points")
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
            for attribute in (OPERANDS, DYNAMIC, BLOCKS, RESULT):
                write(op, attribute, None)
