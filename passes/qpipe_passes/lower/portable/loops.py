"""ONNX's Loop, as an `scf.while`. IREE's own lowering ignores conditions, and cannot stack results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import scf, tensor

from qpipe_dialect.tensors import dtype_of, shape_of, static_shape
from qpipe_passes.graph import operand
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, mlir_type
from qpipe_passes.lower.iree_ops import create
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes, generate


def _number(value: ir.Value | None, default: np.generic) -> Expr:
    return constant(default.item(), default.dtype) if value is None else Tensor.of(value)[[0] * len(shape_of(value))]


def _wrapped(value: ir.Value, like: ir.Value) -> Tensor:
    """A tensor that the loop carries, which has the type of the graph's value `like`."""
    sizes = (
        Expr(tensor.dim(value, index(axis).value), INDEX) if size is None else size
        for axis, size in enumerate(shape_of(like))
    )
    return Tensor(value, tuple(sizes), dtype_of(like))


def _cast(value: ir.Value, like: ir.Value) -> ir.Value:
    kind = builtin_type(shape_of(like), dtype_of(like))
    return value if value.type == kind else tensor.cast(kind, value)


def _empty(shape: Sequence[Index], dtype: np.dtype[Any]) -> ir.Value:
    return tensor.EmptyOp.build_generic([builtin_type(shape, dtype)], [s.value for s in dynamic_sizes(shape)]).result


def _insert(part: Tensor, whole: ir.Value, row: Index) -> ir.Value:
    rank, dynamic = len(part.shape), ir.ShapedType.get_dynamic_size()
    offsets, sizes = [dynamic, *[0] * (rank - 1)], list(ir.RankedTensorType(part.value.type).shape)
    given = [size.value for size in dynamic_sizes(part.shape)]
    return tensor.insert_slice(part.value, whole, [index(row).value], given, [], offsets, sizes, [1] * rank)


def _appended(stack: Tensor, item: Tensor) -> ir.Value:
    rows = stack.shape[0]
    grown = _insert(stack, _empty((rows + 1, *item.shape), item.dtype), 0)
    return _insert(item.reshape((1, *item.shape)), grown, rows)


def _finished(tensors: list[ir.Value]) -> list[ir.Value]:
    """Waits for them. The host would otherwise queue every step at once, and each queued step holds memory."""
    if not tensors:
        return tensors
    device = create("hal.devices.get", [index(0).value], [ir.Type.parse("!hal.device")]).result
    flags = ir.IntegerAttr.get(mlir_type(np.int64), 0)
    fence = create("hal.fence.create", [device], [ir.Type.parse("!hal.fence")], flags=flags).result
    joined = create("hal.tensor.barrier", [*tensors, fence], [each.type for each in tensors])
    status = create("hal.fence.await", [constant(-1, np.int32).value, fence], [mlir_type(np.int32)], flags=flags)
    create("util.status.check_ok", [status.result], message="a step of a Loop failed")  # or the wait is deleted
    return list(joined.results)


def lower_loop(_: Lowering, op: Any) -> list[Tensor]:
    body = op.regions[0].blocks[0]
    *inner, end = body
    (step, going, *states), stacks = body.arguments, list(op.results)[len(body.arguments) - 2 :]
    count, likes = _number(operand(op, 0), np.int64(2**63 - 1)), [*states, *stacks]
    first = [Tensor.of(value).value for value in list(op.operands)[2:]]
    first += [_empty([0, *(size or 0 for size in shape_of(each)[1:])], dtype_of(each)) for each in stacks]
    carried = [constant(0, np.int64).value, _number(operand(op, 1), np.True_).value, *map(_cast, first, likes)]
    types = [value.type for value in carried]
    loop = scf.WhileOp(types, carried)
    test, turn = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
    with ir.InsertionPoint(test):
        more = (Expr(test.arguments[0], np.dtype(np.int64)) < count) & Expr(test.arguments[1], np.dtype(bool))
        scf.ConditionOp(more.value, test.arguments)
    with ir.InsertionPoint(turn):
        done = Expr(turn.arguments[0], np.dtype(np.int64))
        tensors = [
            generate(static_shape(step), np.int64, lambda _: done),
            generate(static_shape(going), bool, lambda _: constant(True, bool)),
            *map(_wrapped, list(turn.arguments)[2:], likes),
        ]
        for argument, value in zip(body.arguments, tensors, strict=False):
            argument.replace_all_uses_with(value.to_graph(argument))
        for each in inner:
            turn.append(each)
        again, *results = end.operands
        later = [Tensor.of(value).value for value in results[: len(states)]]
        later += map(_appended, tensors[len(body.arguments) :], map(Tensor.of, results[len(states) :]))
        scf.YieldOp([(done + 1).value, _number(again, np.True_).value, *_finished(list(map(_cast, later, likes)))])
    for position in range(len(end.operands)):  # The old body must not use the new one's values until it is swept.
        end.operands[position] = going
    return list(map(_wrapped, map(_cast, list(loop.results)[2:], op.results), op.results))
