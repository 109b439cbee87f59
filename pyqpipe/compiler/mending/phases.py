"""Stops `iree-compile` after a phase, and opens what it has made with IREE's own bindings."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from iree.compiler import ir

from pyqpipe.compiler.iree_compile import iree_compile


class Phases:
    """`source` and `flags` are those that the next run of `iree-compile` needs."""

    def __init__(self, source: Path, flags: Sequence[str]) -> None:
        self.source, self.flags, self._flags = source, tuple(flags), tuple(flags)

    @contextmanager
    def after(self, phase: str) -> Iterator[ir.Module]:
        path = self.source.with_suffix(".mlirbc")
        made = path.with_stem("made")
        iree_compile(self.source, made, (*self.flags, f"--compile-to={phase}", "--emit-mlir-bytecode"))
        with ir.Context() as context, ir.Location.unknown():
            context.enable_multithreading(False)
            module = ir.Module.parseFile(str(made))
            yield module
            with path.open("wb") as file:
                module.operation.write_bytecode(file)
        made.unlink()
        self.source, self.flags = path, (*self._flags, f"--compile-from={phase}")


def inside(op: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops with one of the names that lie directly in the op's regions."""
    ops = (each.operation for region in op.regions for block in region for each in block)
    return [each for each in ops if each.name in names]


def rebuild(op: ir.Operation, groups: Sequence[Sequence[ir.Value]], **changes: ir.Attribute) -> None:
    """Gives an op that has no results other groups of operands."""
    attributes = {name: op.attributes[name] for name in op.attributes} | changes
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    operands = [value for group in groups for value in group]
    ir.Operation.create(op.name, [], operands, attributes, loc=op.location, ip=ir.InsertionPoint(op))
    op.erase()


def operand_groups(op: ir.Operation) -> list[list[ir.Value]]:
    operands = iter(op.operands)
    return [list(itertools.islice(operands, size)) for size in op.attributes["operandSegmentSizes"]]


def constant_of(value: ir.Value) -> int | None:
    op = value.owner
    if isinstance(op, ir.Block) or op.operation.name not in ("arith.constant", "spirv.Constant"):
        return None
    return int(op.attributes["value"].value)
