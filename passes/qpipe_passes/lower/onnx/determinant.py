"""Det, by elimination with the largest pivot."""

from qpipe_passes.lower.control import fold, for_
from qpipe_passes.lower.expr import Expr, constant, product, select
from qpipe_passes.lower.onnx.general import accumulator, converted
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.serial import Array, in_rows
from qpipe_passes.lower.tensor import Tensor, empty


def _eliminate(matrix: Expr, x: Array, result: Array) -> None:
    side = x.shape[1]

    def step(column: Expr, total: list[Expr]) -> list[Expr]:
        def larger(row: Expr, best: list[Expr]) -> list[Expr]:
            return [select(abs(x[matrix, row, column]) > abs(x[matrix, best[0], column]), row, best[0])]

        (chosen,) = fold(column, side, 1, [column], larger)
        with for_(column, side) as at:
            x[matrix, column, at], x[matrix, chosen, at] = x[matrix, chosen, at], x[matrix, column, at]
        pivot = x[matrix, column, column]
        with for_(column + 1, side) as row:
            factor = select(pivot.equals(0), 0, x[matrix, row, column] / pivot)
            with for_(column + 1, side) as at:
                x[matrix, row, at] = x[matrix, row, at] - factor * x[matrix, column, at]
        return [total[0] * select(chosen.equals(column), pivot, -pivot)]

    result[matrix,] = fold(0, side, 1, [constant(1, x.dtype)], step)[0]


@lowers("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    node.check_equal(x.shape[-1:], x.shape[-2:])
    count, dtype = product(x.shape[:-2]), accumulator(x.dtype)
    states = [converted(x, dtype).reshape([count, *x.shape[-2:]]), empty([count], dtype)]
    return converted(in_rows(node.graph, count, [], states, _eliminate)[1], x.dtype).reshape(x.shape[:-2])
