"""Layers whose weights are large enough for a preset to compress them."""

import math

import numpy as np

from conformance.random_graphs.builder import Error, fixed, is_fixed, require

_MIN_SIZE = 2048  # the presets leave weights up to this size alone


def _weight(g, sizes, depth):
    return g.fresh(fixed(*sizes), "float32", lambda shape: g.numpy.standard_normal(shape) / depth**0.5, stored=1)


def _features(g, others):
    return max(_MIN_SIZE // others + 1, 8) + g.choice(0, 1, 7, 16, 23)


def _input(g, ranks, axis):
    """A float32 tensor with enough features along `axis`."""
    found = [
        value
        for value in g.pool
        if value.dtype == np.float32 and value.rank in ranks and all(map(all, value.dims))
        if is_fixed(value.dims[axis]) and value.dims[axis][0] >= 12
    ]
    if found:
        return found[-1]
    dims = [tuple(min(size, 7) for size in g.dim(1)) for _ in range(g.choice(*ranks))]
    dims[axis] = fixed(g.choice(16, 24, 32, 33, 48, 64, 70))[0]
    x = g.fresh(dims, "float32")
    x.declared[axis] = dims[axis][0]
    return x


def linear(g):
    x = _input(g, (2, 3, 4), -1)
    depth = x.dims[-1][0]
    features = _features(g, depth)
    if x.rank == 2 and g.chance():
        flipped = g.between(0, 1)
        weight = _weight(g, (features, depth) if flipped else (depth, features), depth)
        bias = [_weight(g, [features], 1)] * g.chance()
        g.add("Gemm", [x, weight, *bias], Error.SUM, transB=flipped, **g.some(alpha=(0.5,), beta=(2.0,)))
        return
    result = g.add("MatMul", [x, _weight(g, (depth, features), depth)], Error.SUM)
    if g.chance():
        g.add("Add", [result, _weight(g, [features], 1)], Error.ROUNDING)


def convolution(g):
    x = _input(g, (3, 4, 4), 1)
    channels, kernel = x.dims[1][0], [g.choice(1, 2, 3, 3) for _ in x.dims[2:]]
    groups = g.choice(1, 1, *(n for n in (2, 4, channels) if channels % n == 0))
    depth = channels // groups * math.prod(kernel)
    features = channels if groups == channels else -(-_features(g, depth) // groups) * groups
    require(features <= 256)
    pads = [g.between(size // 2, size - 1) for size in kernel * 2]
    attributes = {"group": groups, "pads": pads, **g.some(strides=([g.between(1, 2) for _ in kernel],))}
    bias = [_weight(g, [features], 1)] * g.chance(0.7)
    if g.chance(0.15):
        weight = _weight(g, (channels, features // groups, *kernel), depth)
        g.add("ConvTranspose", [x, weight, *bias], Error.SUM, **attributes)
    else:
        g.add("Conv", [x, _weight(g, (features, channels // groups, *kernel), depth), *bias], Error.SUM, **attributes)


def embedding(g):
    rows = g.choice(70, 100, 129)
    tokens = g.fresh([g.dim(1), g.dim(1)], "int64", lambda shape: g.numpy.integers(0, rows, shape))
    g.add("Gather", [_weight(g, (rows, g.choice(32, 40, 64)), 1), tokens])


LAYERS = (linear, linear, linear, convolution, convolution, convolution, embedding)
