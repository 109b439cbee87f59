"""Ops that reduce, scan, normalize or multiply along axes."""

import numpy as np

from conformance.random_graphs.builder import FLOAT, NUMBER, SIGNED, Error, filled, fixed, maker, require, small
from conformance.random_graphs.elementwise import clipped

_REDUCTIONS = ("Sum", "Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
_EQUATIONS = (
    *("ij,jk->ik", "bij,bjk->bik", "bhqd,bhkd->bhqk", "ij->ji", "ij->i", "i,j->ij", "i,i", "ij,ij->j", "ii->i"),
    *("...ij,...jk->...ik", "ij,kj", "bi,ij,bj->b", "ijk,k->ji"),
)


def _summable(value):
    return value.dtype.kind == "f" or (value.dtype.itemsize >= 4 and small(value))


@maker(9, keeps_type=True)
def reduce(g):
    name = g.choice(*_REDUCTIONS)
    picks = name in ("Max", "Min")
    kinds = NUMBER if picks else SIGNED if name in ("Sum", "L1", "SumSquare") else FLOAT
    x = g.pick(kinds, (1, 5), where=None if picks else _summable)
    x = clipped(g, x, 0.125, 100) if name == "LogSum" else x
    axes = g.axes(x.rank) if g.chance(0.85) else None
    require(name in ("Sum", "Prod", "L1", "L2", "SumSquare") or all(all(x.dims[a]) for a in axes or range(x.rank)))
    attributes, inputs = g.some(keepdims=(0, 1)), [x]
    if g.opset < 18 and name != "Sum":
        attributes["axes"] = axes
    elif axes:
        inputs.append(g.given(lambda run: axes, fed=0.05))
    else:
        attributes |= g.some(noop_with_empty_axes=(0, 1))
    g.add(f"Reduce{name}", inputs, Error.NONE if picks else Error.SUM, **attributes)


@maker(3)
def ranking(g):
    op = g.choice("ArgMax", "ArgMin", "TopK", "Hardmax")
    x = g.pick(FLOAT if op == "Hardmax" else NUMBER, (1, 4), exact=True)
    axis = g.axis(x.rank)
    require(all(x.dims[axis]))
    if op == "TopK":
        k = g.between(1, min(x.dims[axis]))
        g.add(op, [x, g.given(lambda run: [k])], Error.JUMPS, results=2, axis=axis, **g.some(largest=(0, 1)))
    else:
        attributes = {} if op == "Hardmax" else g.some(keepdims=(0, 1), select_last_index=(0, 1))
        g.add(op, [x], Error.JUMPS, axis=axis, **attributes)


@maker(2, keeps_type=True)
def cumulative_sum(g):
    x = g.pick(SIGNED, (1, 4), where=_summable)
    axis = g.constant(g.axis(x.rank), g.choice("int64", "int32"))
    g.add("CumSum", [x, axis], Error.SUM, **g.some(exclusive=(0, 1), reverse=(0, 1)))


@maker(4, keeps_type=True)
def softmax(g):
    op, x = g.choice("Softmax", "Softmax", "LogSoftmax", "LpNormalization"), g.pick(FLOAT, (1, 5))
    g.add(op, [x], Error.SUM, **g.some(axis=(g.axis(x.rank),), **({"p": (1, 2)} if op[1] == "p" else {})))


@maker(3, keeps_type=True)
def layer_norm(g):
    op, x = g.choice("LayerNormalization", "LayerNormalization", "RMSNormalization"), g.pick(FLOAT, (1, 4), least=1)
    axis = g.choice(-1, g.axis(x.rank))
    count, results = (g.between(1, 2), g.choice(1, 1, 3)) if op == "LayerNormalization" else (1, 1)
    require(g.opset >= 17)
    weights = [g.operand(x.dims[axis:], x.dtype, stored=0.8) for _ in range(count)]
    made = g.add(op, [x, *weights], Error.SUM, results=results, axis=axis, **g.some(epsilon=(1e-3, 0.1)))
    require(results == 1 or made[0].dtype != np.float16)  # ONNX leaves open how exact the statistics are then


@maker(4, keeps_type=True)
def channel_norm(g):
    op = g.choice(
        "BatchNormalization", "InstanceNormalization", "GroupNormalization", "LRN", "MeanVarianceNormalization"
    )
    x = g.pick(FLOAT, (4, 4) if op == "LRN" else (3, 5), least=1)
    weights, attributes = [g.operand([x.dims[1]], x.dtype, stored=0.8) for _ in range(2)], g.some(epsilon=(1e-3, 0.1))
    if op == "BatchNormalization":
        weights.append(g.operand([x.dims[1]], x.dtype, stored=0.8))
        weights.append(g.fresh([x.dims[1]], x.dtype, lambda shape: g.numpy.uniform(0.2, 2, shape), stored=0.8))
    elif op == "GroupNormalization":
        attributes["num_groups"] = g.choice(*(n for n in (1, 2, 3, 4) if not any(size % n for size in x.dims[1])))
    elif op == "LRN":
        weights, attributes = [], {"size": g.choice(1, 3, 5)} | g.some(alpha=(0.5,), beta=(0.5, 1.0), bias=(2.0,))
    elif op == "MeanVarianceNormalization":
        weights, attributes = [], {"axes": sorted(axis % x.rank for axis in g.axes(x.rank))}
        # Its definition takes the variance as a difference of two means, which cancel unless the values are spread.
        axes = tuple(attributes["axes"])
        require(x.all(lambda array: array.astype(np.float64).var(axes) > np.square(array.mean(axes)) / 4 + 0.01))
    g.add(op, [x, *weights], Error.SUM, **attributes)


@maker(6, keeps_type=True)
def matmul(g):
    x = g.pick(SIGNED, (1, 4), where=_summable)
    batch = g.broadcastable(x.dims[:-2]) if g.chance() else []
    if g.chance(0.75):
        inputs = [x, g.operand([*batch, x.dims[-1], g.dim()] if g.chance(0.85) else x.dims[-1:], x.dtype)]
    else:
        inputs = [g.operand([*batch, g.dim(), x.dims[-min(x.rank, 2)]], x.dtype), x]
    require(all(map(small, inputs)))
    g.add("MatMul", inputs, Error.SUM)


@maker(2, keeps_type=True)
def gemm(g):
    x, columns = g.pick(FLOAT, (2, 2)), g.dim()
    attributes = g.some(transA=(0, 1), transB=(0, 1), alpha=(0.5, -2.0), beta=(0.0, 0.5, 2.0))
    rows, depth = x.dims[:: -1 if attributes.get("transA") else 1]
    inputs = [x, g.operand([depth, columns][:: -1 if attributes.get("transB") else 1], x.dtype)]
    if g.chance(0.7):
        inputs.append(g.operand(g.broadcastable([rows, columns], both_ways=False), x.dtype))
    g.add("Gemm", inputs, Error.SUM, **attributes)


@maker()
def integer_matmul(g):
    """Unsigned by unsigned, in which ONNX Runtime saturates on no processor."""
    x = g.pick("u", (2, 3), where=lambda value: value.dtype == np.uint8 and filled(value))
    weight = g.operand([x.dims[-1], g.dim(1)], x.dtype)
    g.add("MatMulInteger", [x, weight, *(g.fresh([], x.dtype, stored=0.8) for _ in range(g.between(0, 2)))])


@maker(2)
def einsum(g):
    equation = g.choice(*_EQUATIONS)
    first, *others = equation.replace("...", "z").partition("->")[0].split(",")
    x = g.pick(FLOAT, (len(first),) * 2, least=1)
    dims = dict(zip(first, x.dims, strict=True))
    require([dims[letter] for letter in first] == x.dims)
    rest = [g.operand([dims.setdefault(letter, g.dim(1)) for letter in term], x.dtype) for term in others]
    g.add("Einsum", [x, *rest], Error.SUM, equation=equation)


@maker()
def determinant(g):
    size = g.between(1, 3)
    g.add("Det", [g.operand([g.dim(1)] * g.chance() + fixed(size, size), np.dtype("float32"), stored=0)], Error.SUM)


@maker()
def loss(g):
    op, x = g.choice("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), g.pick(FLOAT, (2, 4), least=1)
    labels = g.fresh([x.dims[0], *x.dims[2:]], "int64", lambda shape: g.numpy.integers(0, min(x.dims[1]), shape))
    weights = [g.fresh([x.dims[1]], x.dtype, lambda shape: g.numpy.uniform(0.5, 2, shape), stored=0.5)] * g.chance()
    attributes = g.some(reduction=("none", "sum", "mean"), ignore_index=(0, 1))
    require(all((array != attributes.get("ignore_index")).any() for array in labels.arrays))
    g.add(op, [x, labels, *weights], Error.SUM, **attributes)


@maker(3)
def attention(g):
    query = g.pick(FLOAT, (4, 4), least=1)
    batch, heads, length, depth = query.dims
    heads, keys = g.choice(heads, (1, 1)), g.dim(1)
    inputs = [query, *(g.operand([batch, heads, keys, last], query.dtype, stored=0) for last in (depth, g.dim(1)))]
    inputs += [g.operand([length, keys], query.dtype)] * g.chance()
    g.add("Attention", inputs, Error.SUM, **g.some(is_causal=(0, 1), scale=(0.25,), softcap=(2.0,)))


@maker(2)
def spectrum(g):
    op, dtype, size = g.choice("DFT", "STFT", "Window"), np.dtype("float32"), g.choice(4, 6, 8)
    if op == "Window":
        op = g.choice("Hann", "Hamming", "Blackman") + op
        g.add(op, [g.given(lambda run: size, fed=0.5)], Error.FUNCTION, **g.some(periodic=(0, 1)))
    elif op == "STFT":
        x = g.operand([g.dim(1), g.dim(size), *fixed(1)], dtype, stored=0)
        window = g.fresh(fixed(size), dtype, stored=0.8) if g.chance() else None
        g.add(op, [x, g.constant(g.between(1, 3)), window, g.constant(size)], Error.SUM, **g.some(onesided=(0, 1)))
    else:
        parts = g.between(1, 2)
        x = g.operand([g.dim(1), g.dim(2), *fixed(parts)], dtype, stored=0)
        attributes = g.some(onesided=(0, 1)) if parts == 1 else g.some(inverse=(0, 1))
        g.add(op, [x, *[g.constant(size)] * g.chance(0.3)], Error.SUM, **attributes)
