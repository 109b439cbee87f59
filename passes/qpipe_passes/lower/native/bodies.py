"""The body of a linalg op as a plain value, so that equal ones compare equal and can be written into any kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch_mlir import ir

from qpipe_passes.lower.native.values import made_by

Read = Callable[[int, list[ir.Value]], ir.Value]  # an element of the captured tensor of that number


class _Step(NamedTuple):
    """Values are numbered as they are defined. Those from outside count down from -1."""

    name: str
    operands: tuple[int, ...]
    results: tuple[ir.Type, ...]
    attributes: tuple[tuple[str, ir.Attribute], ...]
    blocks: tuple["_Block", ...]  # one for each region


class _Block(NamedTuple):
    arguments: tuple[ir.Type, ...]
    steps: tuple[_Step, ...]


def _all_steps(block: _Block) -> Iterator[_Step]:
    for step in block.steps:
        yield step
        for inner in step.blocks:
            yield from _all_steps(inner)


@dataclass(frozen=True)
class Body:
    block: _Block

    @staticmethod
    def of(op: ir.Operation) -> tuple["Body", list[ir.Value]]:
        """Also the scalars and tensors that it captures. It takes constants in."""
        numbers: dict[ir.Value, int] = {}
        captured: dict[ir.Value, int] = {}
        count = 0

        def define(values: Sequence[ir.Value]) -> tuple[ir.Type, ...]:
            nonlocal count
            for value in values:
                numbers[value], count = count, count + 1
            return tuple(value.type for value in values)

        def step_of(op: ir.Operation, operands: Sequence[int]) -> _Step:
            attributes = tuple((name, op.attributes[name]) for name in op.attributes)
            blocks = tuple(block_of(region.blocks[0]) for region in op.regions)
            return _Step(op.name, tuple(operands), define(op.results), attributes, blocks)

        def block_of(block: ir.Block) -> _Block:
            arguments, steps, taken_in = define(block.arguments), [], []
            for inner in block:
                operands = []
                for value in inner.operands:
                    if (number := numbers.get(value)) is None:
                        if (fixed := made_by(value, "arith.constant")) and not isinstance(value.type, ir.ShapedType):
                            steps.append(step_of(fixed, ()))
                            taken_in.append(value)
                            number = numbers[value]
                        else:
                            number = captured.setdefault(value, -1 - len(captured))
                    operands.append(number)
                steps.append(step_of(inner.operation, operands))
            for value in taken_in:  # They are not seen outside this block.
                del numbers[value]
            return _Block(arguments, tuple(steps))

        return Body(block_of(op.regions[0].blocks[0])), list(captured)

    @cached_property
    def work(self) -> list[str]:
        """The names of its ops, but for constants and its end."""
        return [step.name for step in _all_steps(self.block) if step.name not in ("arith.constant", "linalg.yield")]

    def reads(self, argument: int) -> bool:
        return any(argument in step.operands for step in _all_steps(self.block))

    @property
    def is_float_sum(self) -> bool:
        """Whether it adds some term to its last argument, and does nothing else with that."""
        *earlier, end = self.block.steps
        total = len(self.block.arguments) - 1
        uses = sum(step.operands.count(total) for step in _all_steps(self.block))
        defined = len(self.block.arguments) + sum(len(step.results) for step in earlier)
        is_last = end.operands == (defined - 1,) and uses == 1
        return is_last and bool(earlier) and earlier[-1].name == "arith.addf" and total in earlier[-1].operands

    @property
    def is_product_sum(self) -> bool:
        """Whether it adds the product of its first two arguments to its third."""
        steps = [(step.name, set(step.operands)) for step in self.block.steps]
        return steps == [("arith.mulf", {0, 1}), ("arith.addf", {2, 3}), ("linalg.yield", {4})]

    def emit(
        self,
        arguments: Sequence[ir.Value | None],
        position: Sequence[ir.Value],
        captured: Sequence[ir.Value | None],
        read: Read,
    ) -> ir.Value:
        values: list[Any] = list(arguments)

        def value(number: int) -> Any:
            return values[number] if number >= 0 else captured[-1 - number]

        def write(steps: Sequence[_Step]) -> None:
            for step in steps:
                operands = list(map(value, step.operands))
                if step.name == "linalg.index":
                    values.append(position[step.attributes[0][1].value])
                elif step.name == "tensor.extract":
                    values.append(read(-1 - step.operands[0], operands[1:]))
                else:
                    op = ir.Operation.create(
                        step.name, step.results, operands, dict(step.attributes), regions=len(step.blocks)
                    )
                    for region, inner in zip(op.regions, step.blocks, strict=True):
                        block = region.blocks.append(*inner.arguments)
                        values.extend(block.arguments)
                        with ir.InsertionPoint(block):
                            write(inner.steps)
                    values.extend(op.results)

        *steps, end = self.block.steps
        write(steps)
        return value(*end.operands)
