"""If and Loop. IREE's own If needs branches of one shape, and its Loop ignores conditions and cannot stack results."""

from collections.abc import Callable, Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import scf, tensor

from qpipe_dialect.tensors import dtype_of, shape_of, static_shape
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, minimum, product
from qpipe_passes.lower.onnx.known import Constant, known
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.sizes import equal, every
from qpipe_passes.lower.tensor import Tensor, builtin_type, empty

_FIRST_ROWS = 16


def _number(node: Node, single: Tensor) -> Expr:
    node.check(equal(product(single.shape), 1), "needs a single value as its condition or count")
    return single[[0] * single.rank]


def _inline(node: Node, body: ir.Block, arguments: Sequence[Tensor], target: ir.Block) -> list[Tensor]:
    """Lowers a subgraph, moves it to the end of `target`, and returns its results."""
    for argument, given in zip(body.arguments, arguments, strict=True):
        node.graph.bind(argument, given)
    node.graph.lower_block(node.graph, body)
    *inner, end = body
    for op in inner:
        target.append(op)
    return [node.graph.tensor(value) for value in end.operands]


def _either(
    condition: Expr, types: Sequence[ir.Type], *branches: Callable[[ir.Block], list[ir.Value]]
) -> list[ir.Value]:
    op = scf.IfOp(condition.value, list(types), has_else=True)
    for block, results in zip((op.then_block, op.else_block), branches, strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp(results(block))
    return list(op.results)


def _type_of(value: ir.Value) -> ir.Type:
    return builtin_type(shape_of(value), dtype_of(value))


@lowers("If")
def branch(node: Node, condition: Tensor) -> list[Tensor]:
    def results_of(region: ir.Region) -> Callable[[ir.Block], list[ir.Value]]:
        shapes = [shape_of(result) for result in node.op.results]
        return lambda block: list(map(_handed_on, _inline(node, region.blocks[0], [], block), shapes))

    otherwise, then = map(results_of, node.op.regions)  # in the order of their names
    values = _either(_number(node, condition), [*map(_type_of, node.op.results)], then, otherwise)
    return list(map(Tensor.like, values, node.op.results))


def _hidden(number: Index) -> Expr:
    return Expr(iree_ops.barrier(index(number).value), INDEX)


def _handed_on(given: Tensor, shape: Sequence[int | None]) -> ir.Value:
    """A tensor that enters a loop or its next step, or leaves a branch, with its place and its free sizes hidden.

    If such a number is a constant on one way in, IREE's analysis of ranges may take it for that constant on all.
    """
    sizes = [_hidden(size) if fixed is None else fixed for size, fixed in zip(given.shape, shape, strict=True)]
    return _awaited(given.reshape(sizes).value if None in shape else given.cast(builtin_type(shape, given.dtype)))


def _awaited(value: ir.Value) -> ir.Value:
    """The same tensor, once the device has computed it. The barrier would hide its sizes too."""
    free = (axis for axis, size in enumerate(value.type.shape) if size < 0)
    sizes = [tensor.dim(value, index(axis).value) for axis in free]
    return iree_ops.create("flow.tensor.tie_shape", [iree_ops.barrier(value), *sizes], [value.type]).result


def _stack_type(value: ir.Value) -> ir.Type:
    return builtin_type([None, *shape_of(value)[1:]], dtype_of(value))


def _stack(value: ir.Value, like: ir.Value) -> Tensor:
    return Tensor.wrap(value, [None, *shape_of(like)[1:]], dtype_of(like))


def _appended(node: Node, stack: Tensor, item: Tensor, row: Expr, capacity: Expr, like: ir.Value) -> ir.Value:
    """The stack grows only when it is full. An item's sizes are first known in the body, so it starts empty."""
    fits = every(map(equal, item.shape, stack.shape[1:]))
    node.check(fits is True or row.equals(0) | fits, "stacks results that differ in shape")

    def grown(_: ir.Block) -> list[ir.Value]:
        free = zip(item.shape, shape_of(like)[1:], strict=True)
        sizes = [_hidden(size) if fixed is None else fixed for size, fixed in free]
        larger, old = empty([_hidden(capacity), *sizes], item.dtype), stack.reshape([stack.shape[0], *sizes])
        blank = larger.cast(_stack_type(like))
        return _either(  # A GPU's driver would refuse to copy the empty stack.
            row.equals(0),
            [blank.type],
            lambda _: [blank],
            lambda _: [larger.with_part([0] * larger.rank, old).cast(blank.type)],
        )

    (roomy,) = _either(row.equals(stack.shape[0]), [_stack_type(like)], grown, lambda _: [stack.value])
    # To compute the item in place, IREE would move the branch above the values that it reads.
    finished = Tensor(_awaited(item.value), item.shape, item.dtype)
    return _stack(roomy, like).with_part([row, *[0] * item.rank], finished.reshape([1, *item.shape])).value


@lowers("Loop")
def loop(node: Node, most: Tensor | None = None, going: Tensor | None = None, *first: Tensor) -> list[Tensor]:
    body = node.op.regions[0].blocks[0]
    (step, condition, *states), stacks = body.arguments, list(node.op.results)[len(first) :]
    count = index(2**62) if most is None else _number(node, most).astype(INDEX)
    carried = [_hidden(0).value, *map(_handed_on, first, map(shape_of, states))]
    for stack in stacks:
        sizes = [_hidden(0) if size is None else size for size in (None, *shape_of(stack)[1:])]
        carried.append(empty(sizes, dtype_of(stack)).value)
    # IREE drops the condition from the results, and crashes if that moves a tensor, so it comes last.
    carried.append((constant(True, bool) if going is None else _number(node, going)).value)
    types = [value.type for value in carried]
    op = scf.WhileOp(types, carried)
    test, turn = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(test):
        more = (Expr(test.arguments[0], INDEX) < count) & Expr(test.arguments[-1], np.dtype(bool))
        scf.ConditionOp(more.value, test.arguments)
    with ir.InsertionPoint(turn):
        done, values = Expr(turn.arguments[0], INDEX), list(turn.arguments)[1:-1]
        true = known([constant(True, bool)], static_shape(condition))
        arguments = [known([done.astype(np.int64)], static_shape(step)), true, *map(Tensor.like, values, states)]
        again, *results = _inline(node, body, arguments, turn)
        ends_early = again is not true and not (isinstance(again, Constant) and again.array.all())
        capacity = minimum(maximum(done * 2, _FIRST_ROWS), count) if ends_early else count
        later = list(map(_handed_on, results, map(shape_of, states)))
        for value, item, like in zip(values[len(states) :], results[len(states) :], stacks, strict=True):
            # Without the wait, the host would queue every step at once, and each queued step holds memory.
            later.append(_awaited(_appended(node, _stack(value, like), item, done, capacity, like)))
        scf.YieldOp([(done + 1).value, *later, _number(node, again).value])
    steps, ends = Expr(op.results[0], INDEX), list(op.results)[1:-1]
    full = map(_stack, ends[len(states) :], stacks)
    return [*map(Tensor.like, ends, states), *(each.part([0] * each.rank, [steps, *each.shape[1:]]) for each in full)]
