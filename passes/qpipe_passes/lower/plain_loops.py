"""Turns chosen nodes' linalg ops into kernels of plain loops, which leave IREE's code generation nothing to fail on."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name
from qpipe_passes.lower.control import for_
from qpipe_passes.lower.expr import INDEX, Expr, Index, dtype_in, index, maximum, product, unravel
from qpipe_passes.lower.onnx.node import Graph
from qpipe_passes.lower.onnx.serial import Array, in_rows
from qpipe_passes.lower.tensor import Tensor, generate
from qpipe_passes.program import Program, walk


def _tensor(value: ir.Value) -> Tensor:
    kind = value.type
    if not isinstance(kind, ir.RankedTensorType):
        return generate([], dtype_in(kind), lambda _: Expr(value, dtype_in(kind)))
    return Tensor.wrap(value, [None if size < 0 else size for size in kind.shape], dtype_in(kind.element_type))


def _load(array: Array, position: list[Index], kind: ir.Type) -> ir.Value:
    return (array[position].equals(1) if str(kind) == "i1" else array[position]).value


def _outline(graph: Graph, op: linalg.GenericOp) -> Tensor:
    body = op.regions[0].blocks[0]
    inner = list(walk(body))
    blocks = [body, *(block for each in inner for region in each.regions for block in region)]
    own = {value for each in inner for value in each.results} | {value for each in blocks for value in each.arguments}
    captured = [value for value in dict.fromkeys(v for each in inner for v in each.operands) if value not in own]
    constants = [value for value in captured if isinstance(value.owner, arith.ConstantOp)]
    constants = [value for value in constants if not isinstance(value.type, ir.RankedTensorType)]
    numbers = [value for value in captured if str(value.type) == "index" and value not in constants]
    others = [value for value in captured if value not in (*constants, *numbers)]
    operands = list(map(_tensor, op.operands))
    maps = [
        [
            ir.AffineDimExpr(each).position if isinstance(each, ir.AffineDimExpr) else None
            for each in found.value.results
        ]
        for found in op.attributes["indexing_maps"]
    ]
    count, kept = len(op.attributes["iterator_types"]), len(maps[-1])  # the result runs over the first loops
    sizes = {
        loop: size
        for axes, each in zip(maps, operands, strict=True)
        for loop, size in zip(axes, each.shape, strict=True)
    }
    extents = [sizes[loop] for loop in range(count)]

    def row(number: Expr, *arguments: Any) -> None:
        arrays, scalars = arguments[: len(others) + len(operands)], arguments[len(others) + len(operands) :]
        lengths = [maximum(each, 1) for each in scalars[:count]]
        with for_(0, product(scalars[kept:count])) as step:
            at = [
                place
                for offset, part in ((number, lengths[:kept]), (step, lengths[kept:]))
                if part
                for place in unravel(offset, part)
            ]
            places: list[list[Index]] = [[0 if loop is None else at[loop] for loop in axes] for axes in maps]
            for argument, array, place in zip(body.arguments, arrays[len(others) :], places, strict=True):
                argument.replace_all_uses_with(_load(array, place, argument.type))
            tensors = dict(zip(others, arrays, strict=False))
            values = {value: value.owner.clone().result for value in constants}
            values |= {value: each.value for value, each in zip(numbers, scalars[count:], strict=True)}
            values |= {
                v: _load(a, [], v.type) for v, a in tensors.items() if not isinstance(v.type, ir.RankedTensorType)
            }
            *steps, end = body
            for each in steps:
                ir.InsertionPoint.current.block.append(each)
            for each in inner:
                for slot, value in enumerate(each.operands):
                    each.operands[slot] = values.get(value, value)
            for each in inner:
                if isinstance(each, linalg.IndexOp | tensor.ExtractOp):
                    with before(each):
                        source, *position = list(each.operands) or [None]
                        where: list[Index] = [Expr(value, INDEX) for value in position]
                        found = (
                            at[each.dim.value].value
                            if source is None
                            else _load(tensors[source], where, each.result.type)
                        )
                    each.result.replace_all_uses_with(found)
                    each.erase()
            arrays[-1][places[-1]] = Expr(end.operands[0], operands[-1].dtype)
            end.operands[0] = body.arguments[-1]  # the old op must use nothing of the kernel's until it is swept

    inputs = [*map(_tensor, others), *operands[:-1]]
    passed = [*extents, *(Expr(value, INDEX) for value in numbers)]
    return in_rows(graph, index(product(extents[:kept])), inputs, operands[-1:], row, passed)[0]


def linalg_nodes(program: Program) -> list[str]:
    """The names of the nodes that the pass can change."""
    return list(dict.fromkeys(node_name(op) for op in program.all_ops() if isinstance(op, linalg.GenericOp)))


@dataclass(frozen=True)
class PlainLoops(Pass):
    name = "plain-loops"

    nodes: frozenset[str] = frozenset()

    def __call__(self, program: Program) -> None:
        graph = Graph(program, lambda *_: None, prefix="plain")
        for op in [op for op in program.all_ops() if isinstance(op, linalg.GenericOp) and node_name(op) in self.nodes]:
            with before(op):
                op.result.replace_all_uses_with(_outline(graph, op).value)
