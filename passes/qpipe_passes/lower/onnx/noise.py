"""Random numbers, as a hash of the seed, the position and the number of earlier draws."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import Expr, Index, index, mlir_type, ravel
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import cast
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.tensor import Tensor

_GOLDEN = 0x9E3779B9


def _mixed(word: Expr) -> Expr:
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        word = (word ^ word >> shift) * factor
    return word ^ word >> 16


def _drawn(node: Node, shape: Sequence[Index], seed: float | None, formula: Callable[[Expr, Expr], Expr]) -> Tensor:
    """`formula` takes two numbers that are uniform between 0 and 1."""
    name = node.graph.new_symbol("draws")
    with node.graph.at_top():
        iree_ops.define_counter(name)
    draws = Expr(iree_ops.load_global(name, mlir_type(np.int32)), np.dtype(np.uint32))
    iree_ops.store_global(name, (draws + 1).value)
    stream = node.graph.symbols if seed is None else int(np.float32(seed).view(np.uint32))

    def element(at: list[Expr]) -> Expr:
        key = _mixed(_mixed(draws + _GOLDEN) ^ stream)
        word = _mixed(index(ravel(at, shape)).astype(np.uint32) + key)
        first, second = (_mixed(word ^ _mixed(key + part)) >> 9 for part in (1, 2))
        return cast(formula(*((each.astype(np.float32) + 0.5) * 2.0**-23 for each in (first, second))), node.dtype)

    return node.generate(shape, element)


@lowers("RandomUniform", "RandomUniformLike")
def uniform(
    node: Node,
    like: Tensor | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    """The result's type says what `dtype` does, here and below."""
    return _drawn(node, shape if like is None else like.shape, seed, lambda share, _: share * (high - low) + low)


@lowers("RandomNormal", "RandomNormalLike")
def normal(
    node: Node,
    like: Tensor | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    def formula(first: Expr, second: Expr) -> Expr:
        return (maths.log(first) * -2.0).sqrt() * maths.cos(second * (2 * math.pi)) * scale + mean

    return _drawn(node, shape if like is None else like.shape, seed, formula)
