"""Rewrites the code of one thread into loops that run a whole block on one core.

From one barrier to the next, each warp runs by itself, so that a missing barrier gives a wrong result. Inside a warp,
the lanes take turns from one meeting to the next. A value that outlives its loop over the lanes waits in memory.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from torch_mlir import ir

from qpipe_passes.lower.control import for_
from qpipe_passes.lower.expr import INDEX, Expr
from qpipe_passes.lower.gpu.block import THREADS, WARP, int32

# Ops that stand in the code until it is rewritten.
THREAD = "emulation.thread"
MEETING = "emulation.meeting"
BARRIER = "emulation.barrier"

Get = Callable[[Expr], Expr]
Slot = tuple[Callable[[Expr, Expr], None], Get]  # puts a thread's value, and gets it


def _walk(op: ir.OpView) -> Iterator[ir.OpView]:
    yield op
    for region in op.regions:
        for block in region:
            for inner in list(block):
                yield from _walk(inner)


def _holds(op: ir.OpView, name: str) -> bool:
    return any(each.operation.name == name for each in _walk(op))


def _expr(value: ir.Value) -> Expr:
    kind, lanes = value.type, None
    if isinstance(kind, ir.VectorType):
        kind, lanes = kind.element_type, kind.shape[0]
    if isinstance(kind, ir.IndexType):
        return Expr(value, INDEX, lanes)
    letter = "f" if isinstance(kind, ir.FloatType) else "i"
    return Expr(value, np.dtype(bool if kind.width == 1 else f"{letter}{kind.width // 8}"), lanes)


def _hoist_uniform(thread: ir.OpView) -> list[ir.OpView]:
    """Moves arithmetic that is the same for all threads before `thread`, and returns the ops that stay behind it."""
    varying, ops = {thread.result}, list(thread.operation.block)
    constants: dict[ir.Attribute, ir.OpView] = {}
    for op in [inner for outer in ops[ops.index(thread) + 1 : -1] for inner in _walk(outer)]:
        if not op.operation.name.startswith("arith.") or not varying.isdisjoint(op.operands):
            varying.update(op.results, *(block.arguments for region in op.regions for block in region))
        elif (
            not len(op.operands) and constants.setdefault(op.attributes["value"], op) != op
        ):  # IREE is slow to merge so many
            op.result.replace_all_uses_with(constants[op.attributes["value"]].result)
            op.erase()
        else:
            op.move_before(thread)
    ops = list(thread.operation.block)
    return ops[ops.index(thread) + 1 : -1]


def _wrap(ops: list[ir.OpView], warp: Expr | None, loops: dict[ir.Operation, Expr]) -> None:
    """Puts `ops` into loops over the warps, or inside one of those, over the lanes. `loops` gets each thread number."""
    marker = BARRIER if warp is None else MEETING
    for together, group in itertools.groupby(ops, lambda op: _holds(op, marker)):
        run = list(group)
        if together:
            for op in run:
                if op.operation.name == marker:
                    op.erase()
                elif op.operation.name == "scf.for" and not len(op.results):
                    _wrap(list(op.regions[0].blocks[0])[:-1], warp, loops)
                else:
                    raise TypeError(f"threads cannot work together inside this {op.operation.name}")
            continue
        with ir.InsertionPoint(run[0]), for_(0, THREADS // WARP if warp is None else WARP) as turn:
            body = ir.InsertionPoint.current.block
            if warp is not None:
                loops[body.owner.operation] = int32(warp * WARP + turn)
        end = body.operations[-1]
        for op in run:
            op.move_before(end)
        if warp is None:
            _wrap(run, turn, loops)


def run_as_block(thread: ir.OpView, slot_for: Callable[[Expr], Slot], homes: dict[ir.Value, Get]) -> None:
    """Rewrites what follows the op `thread` in its block.

    `slot_for` gives each thread room for a value like its argument. `homes` has the values that are in memory anyway.
    """
    loops: dict[ir.Operation, Expr] = {}
    _wrap(_hoist_uniform(thread), None, loops)

    def uses_by_loop(value: ir.Value) -> dict[ir.Operation, list[tuple[ir.OpView, int]]]:
        found: dict[ir.Operation, list[tuple[ir.OpView, int]]] = {}
        for use in value.uses:
            loop = use.owner.operation
            while loop not in loops:
                loop = loop.parent
            found.setdefault(loop, []).append((use.owner, use.operand_number))
        return found

    for loop, uses in uses_by_loop(thread.result).items():
        for user, position in uses:
            user.operands[position] = loops[loop].value
    thread.erase()
    made = [(loop, op, value) for loop in loops for op in loop.regions[0].blocks[0] for value in op.results]
    for loop, op, value in made:
        if others := {other: uses for other, uses in uses_by_loop(value).items() if other != loop}:
            if value not in homes:
                put, homes[value] = slot_for(_expr(value))
                with ir.InsertionPoint.after(op):
                    put(loops[loop], _expr(value))
            for other, uses in others.items():
                with ir.InsertionPoint.after(loops[other].value.owner):
                    loaded = homes[value](loops[other])
                for user, position in uses:
                    user.operands[position] = loaded.value
