"""Ops that move elements, or that make tensors from sizes."""

import math

import numpy as np
from onnx import helper, numpy_helper

from conformance.random_graphs.builder import ANY, FLOAT, NUMBER, Error, fixed, is_fixed, maker, require, small


def _shape(g, dims):
    return g.given(lambda run: [dim[run] for dim in dims])


def _replaced(dims, axis, *new):
    axis %= len(dims)
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def _indices(g, dims, size, dtype=None):
    """Indices into an axis of `size`, some negative."""
    require(min(size) > 0)
    dtype = dtype or g.choice("int64", "int32")
    return g.fresh(dims, dtype, lambda shape: g.numpy.integers(-min(size), min(size), shape), stored=0.5)


@maker(4, keeps_type=True)
def transpose(g):
    x = g.pick(ranks=(1, 5))
    g.add("Transpose", [x], **({"perm": g.random.sample(range(x.rank), x.rank)} if g.chance(0.85) else {}))


@maker(4)
def reshape(g):
    x = g.pick(ranks=(0, 5))
    start = g.between(0, x.rank)
    end = g.between(start, x.rank)
    merged = [math.prod(array.shape[start:end]) for array in x.arrays]
    factor = g.choice(*(n for n in (1, 2, 3, 4) if all(size % n == 0 for size in merged)))
    middle = [tuple(size // factor for size in merged), *fixed(factor)][: 1 if factor == 1 else 2]
    dims = [*x.dims[:start], *middle[:: g.choice(1, -1)], *x.dims[end:]]
    if not all(map(all, dims)):
        g.add("Reshape", [x, _shape(g, dims)], allowzero=1)
        return
    dims[:start] = fixed(0) * start if g.chance() else dims[:start]
    if g.chance(0.7):
        dims[g.axis(len(dims))] = (-1, -1)
    g.add("Reshape", [x, _shape(g, dims)])


@maker(2)
def reshape_by_computed_shape(g):
    """As exporters write it."""
    x = g.pick(ranks=(2, 5), least=1)
    shape = g.add("Shape", [x])
    sizes = [g.add("Gather", [shape, g.constant(axis)]) for axis in g.axes(x.rank, g.between(1, x.rank - 1))]
    parts = [g.add("Unsqueeze", [size, g.constant([0])]) for size in sizes]
    parts.insert(g.between(0, len(parts)), g.constant([-1]))
    g.add("Reshape", [x, g.add("Concat", parts, axis=0)])


@maker(4)
def change_rank(g):
    op, x = g.choice("Flatten", "Squeeze", "Unsqueeze"), g.pick(ranks=(0, 4))
    if op == "Flatten":
        g.add(op, [x], axis=g.between(-x.rank, x.rank))
    elif op == "Unsqueeze":
        count = g.between(1, 2)
        g.add(op, [x, g.constant(g.axes(x.rank + count, count))])
    else:
        if (1, 1) not in x.dims:
            x = g.add("Unsqueeze", [x, g.constant(g.axes(x.rank + 1, 1))])
        ones = [axis for axis in g.axes(x.rank) if x.dims[axis] == (1, 1)]
        require(ones)
        g.add(op, [x, g.constant(ones)])


@maker(3, keeps_type=True)
def concat(g):
    x = g.pick(ranks=(1, 5))
    axis = g.axis(x.rank)
    parts = [x, *(g.operand(_replaced(x.dims, axis, g.choice(x.dims[axis], g.dim())), x.dtype) for _ in range(2))]
    g.add("Concat", g.random.sample(parts[: g.between(1, 3)] * 2, 2) + [x] * g.chance(), axis=axis)


@maker(2)
def split(g):
    x = g.pick(ranks=(1, 5))
    axis, count = g.axis(x.rank), g.between(2, 3)
    size = x.dims[axis]
    if g.chance():
        firsts = [g.between(0, min(size) // (count - 1)) for _ in range(count - 1)]
        g.add("Split", [x, g.given(lambda run: [*firsts, size[run] - sum(firsts)])], results=count, axis=axis)
    else:
        g.add("Split", [x], results=count, axis=axis, **({"num_outputs": count} if g.opset >= 18 else {}))


@maker(5, keeps_type=True)
def slice_(g):
    x = g.pick(ranks=(1, 5))
    axes, dtype = g.axes(x.rank), g.choice(np.int64, np.int64, np.int32)
    steps = [g.choice(1, 1, 1, 2, 3, -1, -2, -3) for _ in axes]
    # ONNX Runtime reads the largest integer, as the end of a backward slice, otherwise than ONNX defines it.
    limits = np.iinfo(dtype)
    lows = [g.choice(0, 0, 1, 2, -3, -100, limits.min if step < 0 else 0) for step in steps]
    highs = [g.choice(-1, -1, 2, 3, 5, 100, limits.max) for _ in steps]
    starts, ends = zip(
        *((a, b) if step > 0 else (b, a) for a, b, step in zip(lows, highs, steps, strict=True)), strict=True
    )
    require(all(step > 0 or start >= -min(x.dims[a]) for a, start, step in zip(axes, starts, steps, strict=True)))
    bounds = [g.given(lambda run, each=each: each, dtype) for each in (starts, ends)]
    in_order, by_one = axes == list(range(x.rank)) and g.chance(), set(steps) == {1} and g.chance()
    rest = [
        None if in_order else g.constant(axes, dtype),
        None if by_one else g.given(lambda run: steps, dtype, fed=0.1),
    ]
    result = g.add("Slice", [x, *bounds, *rest])
    require(all(array.size for array in result.arrays) or g.chance(0.2))


@maker(2, keeps_type=True)
def expand(g):
    x = g.pick()
    if g.chance():
        g.add("Expand", [x, _shape(g, [g.dim()] * g.chance(0.3) + g.broadcastable(x.dims))])
    else:
        repeats = [g.choice(1, 1, 1, 2, 2, 3, 0) for _ in range(x.rank)]
        require(repeats)
        g.add("Tile", [x, g.given(lambda run: repeats)])


@maker(4, keeps_type=True)
def pad(g):
    x, mode = g.pick(ranks=(1, 4)), g.choice("constant", "constant", "reflect", "edge", "wrap")
    require(mode != "wrap" or g.opset >= 19)
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance(0.3) else None
    sizes = [min(x.dims[axis]) for axis in axes or range(x.rank)] * 2
    require(mode == "constant" or all(map(all, x.dims)))
    most = {"reflect": lambda size: size - 1, "wrap": lambda size: size}.get(mode, lambda size: 3)
    least = (lambda size: -(size // 2)) if mode == "constant" and g.chance(0.3) else (lambda size: 0)
    pads = [g.between(least(size), min(3, most(size))) * g.chance(0.7) for size in sizes]
    value = g.fresh([], x.dtype, stored=0.7) if mode == "constant" and g.chance() else None
    g.add("Pad", [x, g.given(lambda run: pads), value, *([g.constant(axes)] if axes else [])], mode=mode)


@maker(keeps_type=True)
def center_crop_pad(g):
    x = g.pick(NUMBER, (1, 4), least=1)
    axes = g.axes(x.rank)
    g.add("CenterCropPad", [x, _shape(g, [g.dim(1) for _ in axes])], axes=axes)


@maker(5)
def gather(g):
    op, x = g.choice("Gather", "Gather", "GatherElements", "GatherND"), g.pick(ranks=(1, 4))
    axis = g.axis(x.rank)
    if op == "Gather":
        g.add(op, [x, _indices(g, [g.dim() for _ in range(g.between(0, 2))], x.dims[axis])], axis=axis)
    elif op == "GatherElements":
        dims = [g.choice(dim, dim, tuple(min(size, 2) for size in dim)) for dim in x.dims]
        g.add(op, [x, _indices(g, _replaced(dims, axis, g.dim()), x.dims[axis])], axis=axis)
    else:
        batch = g.between(0, x.rank - 1)
        depth = g.between(1, x.rank - batch)
        least = [min(map(min, x.dims[batch : batch + depth]))]
        dims = [*x.dims[:batch], *[g.dim()] * g.chance(0.7), *fixed(depth)]
        g.add(op, [x, _with_fixed_end(_indices(g, dims, least, "int64"))], batch_dims=batch)


def _with_fixed_end(indices):
    """Their last size decides a rank."""
    if indices.declared:
        indices.declared[-1] = indices.dims[-1][0]
    return indices


@maker(3, keeps_type=True)
def scatter(g):
    """No two updates go to one place, unless they are reduced: their order is undefined."""
    x = g.pick(ranks=(1, 4), least=1, where=small)
    reduction = g.choice("none", "none", "add", "mul", "max", "min") if g.opset >= 18 else "none"
    require(reduction == "none" or x.dtype.kind == "f" or x.dtype.name in ("int32", "int64"))
    attributes = {} if reduction == "none" else {"reduction": reduction}
    axis = g.axis(x.rank)

    def distinct(size, count, others):
        if reduction != "none":
            return g.numpy.integers(-size, size, (*others, count))
        return g.numpy.random((*others, size)).argsort(-1)[..., :count] - size * g.chance(0.3)

    if g.chance():
        size = min(x.dims[axis])
        dims = _replaced(x.dims, axis, *fixed(count := g.between(1, min(size, 4))))

        def fill(shape):
            return np.moveaxis(distinct(size, count, _replaced(list(shape), axis)), -1, axis)

        op, indices, attributes["axis"] = "ScatterElements", g.fresh(dims, g.choice("int64", "int32"), fill), axis
    else:
        sizes = [min(dim) for dim in x.dims[: g.between(1, x.rank)]]
        count = g.between(1, min(math.prod(sizes), 4))
        places = np.stack(np.unravel_index(distinct(math.prod(sizes), count, ()) % math.prod(sizes), sizes), -1)
        op, indices, dims = "ScatterND", g.given(lambda run: places, fed=0.5), fixed(count) + x.dims[len(sizes) :]
    updates = g.operand(dims, x.dtype)
    require(reduction == "none" or small(updates))
    g.add(op, [x, indices, updates], Error.SUM if reduction in ("add", "mul") else Error.NONE, **attributes)


@maker(keeps_type=True)
def trilu(g):
    k = g.between(-3, 3)
    g.add("Trilu", [g.pick(ranks=(2, 4)), g.given(lambda run: k) if g.chance(0.7) else None], **g.some(upper=(0, 1)))


@maker(2, keeps_type=True)
def depth_and_space(g):
    x = g.pick(FLOAT, (4, 4))
    if g.chance():
        x = x if not any(size % 4 for size in x.dims[1]) else g.add("Concat", [x] * 4, axis=1)
        g.add("DepthToSpace", [x], blocksize=2, **g.some(mode=("DCR", "CRD")))
    else:
        x = (
            x
            if not any(size % 2 for dim in x.dims[2:] for size in dim)
            else g.add("Tile", [x, g.constant([1, 1, 2, 2])])
        )
        g.add("SpaceToDepth", [x], blocksize=2)


@maker(keeps_type=True)
def reverse_sequence(g):
    x, time = g.pick(ranks=(2, 4), least=1), g.between(0, 1)
    lengths = g.fresh([x.dims[1 - time]], "int64", lambda shape: g.numpy.integers(1, min(x.dims[time]) + 1, shape))
    g.add("ReverseSequence", [x, lengths], time_axis=time, batch_axis=1 - time)


@maker(4)
def from_sizes(g):
    op, x = g.choice("Shape", "Size", "ConstantOfShape", "Range", "EyeLike"), g.pick(ranks=(1, 4))
    if op == "Shape":
        g.add(op, [x], **(g.some(start=(0, 1, -1, -9), end=(1, -1, 9)) if g.opset >= 15 else {}))
    elif op == "Size":
        g.add(op, [x])
    elif op == "ConstantOfShape":
        value = numpy_helper.from_array(np.array([g.between(0, 5)]).astype(g.type(ANY)))
        g.add(op, [g.add("Shape", [x])], **g.some(value=(value,)))
    elif op == "EyeLike":
        g.add(op, [x], **g.some(k=(-1, 1, 2), dtype=(helper.np_dtype_to_tensor_dtype(g.type(NUMBER)),)))
    else:
        size = g.add("Gather", [g.add("Shape", [x]), g.constant(g.axis(x.rank))])
        dtype = np.dtype(g.choice("int64", "int32", "float32"))
        size = size if dtype == np.int64 else g.add("Cast", [size], to=helper.np_dtype_to_tensor_dtype(dtype))
        step, other = g.choice(1, 2, -1, -3, 0.5 if dtype.kind == "f" else 1), g.constant(g.between(-2, 2), dtype)
        g.add(op, [*[other, size][:: 1 if step > 0 else -1], g.given(lambda run: step, dtype)])


@maker()
def one_hot(g):
    depth, dims = g.between(1, 5), g.pick(ranks=(1, 3)).dims
    indices = g.fresh(dims, "int64", lambda shape: g.numpy.integers(-depth - 1, depth + 2, shape))
    values = g.constant(g.choice([0, 1], [2, -3]), g.choice("float32", "int64"))
    g.add("OneHot", [indices, g.given(lambda run: depth), values], axis=g.axis(len(dims) + 1))


@maker(3)
def sizes_from_data(g):
    op = g.choice("NonZero", "Compress", "Unique")
    x = g.pick(ranks=(1, 3), exact=op != "Compress")
    if op == "NonZero":
        g.add(op, [x], Error.JUMPS)
    elif op == "Unique":
        require(x.all(lambda array: array.size and not (np.signbit(array) & (array == 0)).any()))
        g.add(op, [x], Error.JUMPS, results=g.between(1, 4), **g.some(sorted=(0, 1), axis=(g.axis(x.rank),)))
    else:
        attributes = g.some(axis=(g.axis(x.rank),))
        dim = x.dims[attributes["axis"]] if attributes else tuple(array.size for array in x.arrays)
        g.add(op, [x, g.operand([dim], np.dtype(bool), stored=0.3 * is_fixed(dim))], **attributes)
