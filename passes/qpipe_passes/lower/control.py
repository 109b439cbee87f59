"""Loops and branches in generated code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import scf

from qpipe_passes.lower.expr import INDEX, Expr, Index, index


@contextmanager
def for_(start: Index, stop: Index, step: Index = 1) -> Iterator[Expr]:
    op = scf.ForOp(index(start).value, index(stop).value, index(step).value)
    with ir.InsertionPoint(op.body):
        yield Expr(op.induction_variable, INDEX)
        scf.YieldOp([])


def fold(
    start: Index, stop: Index, step: int, initial: Sequence[Expr], body: Callable[[Expr, list[Expr]], Sequence[Expr]]
) -> list[Expr]:
    """A loop that carries values from one turn to the next."""

    def like_initial(values: Sequence[ir.Value]) -> list[Expr]:
        return [Expr(value, each.dtype, each.lanes) for value, each in zip(values, initial, strict=True)]

    op = scf.ForOp(index(start).value, index(stop).value, index(step).value, [each.value for each in initial])
    with ir.InsertionPoint(op.body):
        results = body(Expr(op.induction_variable, INDEX), like_initial(op.inner_iter_args))
        scf.YieldOp([each.value for each in results])
    return like_initial(op.results)


def while_(initial: Sequence[Expr], test: Callable[..., Expr], body: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """Both functions take the carried values as their arguments."""

    def like_initial(values: Sequence[ir.Value]) -> list[Expr]:
        return [Expr(value, each.dtype, each.lanes) for value, each in zip(values, initial, strict=True)]

    types = [each.value.type for each in initial]
    op = scf.WhileOp(types, [each.value for each in initial])
    head, turn = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(head):
        scf.ConditionOp(test(*like_initial(head.arguments)).value, head.arguments)
    with ir.InsertionPoint(turn):
        scf.YieldOp([each.value for each in body(*like_initial(turn.arguments))])
    return like_initial(op.results)


def branch(condition: Expr | bool, then: Callable[[], object], otherwise: Callable[[], object] = lambda: None) -> None:
    if isinstance(condition, bool):
        (then if condition else otherwise)()
        return
    op = scf.IfOp(condition.value, [], has_else=True)
    for block, body in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            body()
            scf.YieldOp([])


def in_chunks(length: int, size: int, body: Callable[[Index, int], object]) -> None:
    """Calls `body(start, width)` in a loop over whole chunks, and once more for what is left."""
    whole = length - length % size
    if whole:
        with for_(0, whole, size) as start:
            body(start, size)
    if whole < length:
        body(whole, length - whole)
