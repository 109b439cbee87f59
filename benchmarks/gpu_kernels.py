"""Counts what each generated Vulkan kernel of a model asks of a device, from its code. It needs no device.

    python benchmarks/gpu_kernels.py small.mlir [--target vulkan:generic64]

A load is one instruction of one thread, and moves up to 16 bytes. A multiply is one `fma`, or one dot product of four
int8. Both are counted over a thread's loops, with both sides of each branch. The model's sizes must be fixed.
"""

import argparse
import math
import operator
from collections import Counter
from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import arith

import pyqpipe
from pyqpipe.compiler.building import lowered, target_for
from qpipe_dialect.context import ir_context
from qpipe_passes import pipeline

_MULTIPLIES = ("math.fma", "spirv.SDot", "spirv.SUDot")
_LESS = (arith.CmpIPredicate.slt, arith.CmpIPredicate.ult)
_BOUNDS = {"arith.addi": operator.add, "arith.divui": operator.floordiv, "arith.index_cast": lambda count: count}


def _most(value: ir.Value) -> float:
    """An upper bound of a count that is not negative."""
    op = value.owner
    if isinstance(op, ir.Block):
        return math.inf
    if op.operation.name == "arith.constant":
        return op.attributes["value"].value
    if op.operation.name == "arith.select":
        test, *choices = op.operands
        is_minimum = list(test.owner.operands) == choices and test.owner.attributes["predicate"].value in _LESS
        return (min if is_minimum else max)(map(_most, choices))
    bound = _BOUNDS.get(op.operation.name)
    return bound(*map(_most, op.operands)) if bound else math.inf


def _walk(op: ir.Operation, times: float = 1) -> Iterator[tuple[ir.Operation, float]]:
    """Each op, and how often a thread runs it."""
    yield op, times
    if op.name == "scf.for":
        times *= math.ceil(_most(op.operands[1]) / _most(op.operands[2]))
    for inner in (each for region in op.regions for block in region for each in block):
        yield from _walk(inner.operation, times)


def _counts(executable: ir.Operation) -> Counter[str]:
    counts = Counter[str]()
    for op, times in _walk(executable):
        if op.name == "memref.load":
            counts["shared" if op.operands[0].type.memory_space else "global"] += times
        elif op.name == "memref.alloc":
            kind = op.result.type
            lanes, word = (
                (kind.element_type.shape[0], kind.element_type.element_type)
                if "vector" in str(kind)
                else (1, kind.element_type)
            )
            counts["bytes"] += kind.shape[0] * lanes * word.width // 8
        counts["multiplies"] += times * (op.name in _MULTIPLIES)
    return counts


@ir_context()
def rows(model: pyqpipe.Model, target: str) -> list[list[str]]:
    program = lowered(pipeline.run(model.program, "fuse"), target_for(model, target))
    ops = [op for op, _ in _walk(program.module.operation)]
    executables = {op.attributes["sym_name"].value: op for op in ops if op.name == "stream.executable"}
    launches = Counter(
        (op.attributes["entry_points"][0].value[0], str(op.results[0].type), _most(op.operands[0]))
        for op in ops
        if op.name == "flow.dispatch"
    )
    found = []
    for (name, result, workgroups), calls in launches.items():
        counts = _counts(executables[name])
        loads = [
            f"{counts[space] / counts['multiplies']:.3f}" if counts["multiplies"] else "-"
            for space in ("global", "shared")
        ]
        found.append([name, result[7:-1], str(calls), *loads, f"{counts['bytes']:,}", f"{workgroups:,}"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", default="vulkan:generic64")
    options = parser.parse_args()
    model = pyqpipe.load(options.model)
    if any(isinstance(size, str) for spec in model.signature.inputs for size in spec.shape):
        parser.error("the model has free sizes; compress it with --shape")
    heads = "Kernel, Result, Launches, Global loads a multiply, Shared loads a multiply, Shared bytes, Workgroups"
    for row in [heads.split(", "), ["---"] * 7, *rows(model, options.target)]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
