"""Ops on images: convolutions, pools and resampling."""

import math
from fractions import Fraction

import numpy as np

from conformance.random_graphs.builder import FLOAT, Error, fixed, is_fixed, maker, require


def _image(g, ranks=(3, 5), kinds=FLOAT, **options):
    return g.pick(kinds, g.choice(ranks, (4, 4)), least=1, **options)


def _window(g, x, *, dilates=True, fits=True):
    """A kernel's sizes, and the attributes that place it. Each window covers some of the image."""
    count = x.rank - 2
    kernel = [g.choice(1, 2, 3, 3) for _ in range(count)]
    attributes = g.some(strides=([g.choice(1, 2, 2, 3) for _ in kernel],))
    if g.chance(0.25):
        attributes["auto_pad"] = g.choice("SAME_UPPER", "SAME_LOWER", "VALID")
        # Else the padding may come out negative, which runtimes read in different ways.
        require(all(size >= stride for size, stride in zip(kernel, attributes.get("strides", ()), strict=False)))
    else:
        attributes |= g.some(pads=([g.between(0, size - 1) for size in kernel * 2],))
        if dilates and g.chance(0.3) and min(map(min, x.dims[2:])) > 1:
            attributes["dilations"] = [g.between(1, 2) for _ in kernel]
    pads, dilations = attributes.get("pads", [0] * 2 * count), attributes.get("dilations", [1] * count)
    for axis, size in enumerate(kernel) if fits and "SAME" not in attributes.get("auto_pad", "") else ():
        require(min(x.dims[2 + axis]) + pads[axis] + pads[count + axis] > (size - 1) * dilations[axis])
    return kernel, attributes


def _groups(g, x):
    channels = x.dims[1][0]
    return g.choice(1, *(n for n in range(1, channels + 1) if channels % n == 0))


@maker(7, keeps_type=True)
def convolution(g):
    x = _image(g, where=lambda value: is_fixed(value.dims[1]))
    kernel, attributes = _window(g, x)
    groups = _groups(g, x)
    features = groups * g.choice(1, 1, 2, 3)
    inputs = [x, g.fresh(fixed(features, x.dims[1][0] // groups, *kernel), x.dtype, stored=0.8)]
    inputs += [g.operand(fixed(features), x.dtype, stored=0.8)] * g.chance()
    g.add("Conv", inputs, Error.SUM, group=groups, **attributes, **g.some(kernel_shape=(kernel,)))


@maker()
def integer_convolution(g):
    x = _image(g, (4, 4), "u", where=lambda value: value.dtype == np.uint8 and is_fixed(value.dims[1]))
    kernel, attributes = _window(g, x)
    weight = g.fresh(fixed(g.between(1, 4), x.dims[1][0], *kernel), x.dtype, stored=0.8)
    g.add("ConvInteger", [x, weight, *(g.fresh([], x.dtype, stored=0.8) for _ in range(g.between(0, 2)))], **attributes)


@maker(3, keeps_type=True)
def transposed_convolution(g):
    x = _image(g, where=lambda value: is_fixed(value.dims[1]))
    kernel, attributes = _window(g, x, fits=False)
    groups, features = _groups(g, x), g.between(1, 3)
    if "strides" in attributes and "auto_pad" not in attributes:
        attributes |= g.some(output_padding=([g.between(0, stride - 1) for stride in attributes["strides"]],))
    inputs = [x, g.fresh(fixed(x.dims[1][0], features, *kernel), x.dtype, stored=0.8)]
    inputs += [g.operand(fixed(features * groups), x.dtype, stored=0.8)] * g.chance()
    g.add("ConvTranspose", inputs, Error.SUM, group=groups, **attributes)


@maker(7, keeps_type=True)
def pool(g):
    op = g.choice("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    x = _image(g, kinds="ffffiu" if op == "MaxPool" else FLOAT)
    kernel, attributes = _window(g, x, dilates=op == "MaxPool" or g.opset >= 19)
    if "auto_pad" not in attributes and "dilations" not in attributes and (op != "LpPool" or g.opset >= 18):
        attributes |= g.some(ceil_mode=(0, 1))
    attributes |= g.some(**{"AveragePool": {"count_include_pad": (0, 1)}, "LpPool": {"p": (1, 2, 3)}}.get(op, {}))
    if op == "MaxPool" and not x.noisy and x.all(lambda array: np.unique(array).size == array.size) and g.chance(0.4):
        g.add(op, [x], Error.JUMPS, results=2, kernel_shape=kernel, **attributes, **g.some(storage_order=(0, 1)))
    else:
        g.add(op, [x], Error.NONE if op == "MaxPool" else Error.SUM, kernel_shape=kernel, **attributes)


@maker(2, keeps_type=True)
def global_pool(g):
    op = g.choice("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    attributes = g.some(p=(1, 3)) if op == "GlobalLpPool" else {}
    g.add(op, [_image(g)], Error.NONE if op == "GlobalMaxPool" else Error.SUM, **attributes)


def _has_inexact_tie(before, after, scale, transform):
    """Whether a nearest neighbour hangs on how a quotient is rounded."""
    if transform == "align_corners":
        scale = Fraction(after - 1, before - 1) if min(before, after) > 1 else Fraction(1)
    half = Fraction(1, 2) * ("half_pixel" in transform)
    places = [(index + half) / scale - half for index in range(after)]
    exact = math.log2(scale) % 1 == 0
    return not exact and any(place * 2 % 1 == 0 for place in places if place)


@maker(5, keeps_type=True)
def resize(g):
    x, mode = _image(g, (2, 5)), g.choice("nearest", "nearest", "linear", "linear", "cubic")
    transforms = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric")
    transform = g.choice(*transforms[: 5 if g.opset >= 19 and mode != "nearest" else 4])
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes |= g.some(nearest_mode=("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))
    elif mode == "cubic":
        attributes |= g.some(cubic_coeff_a=(-0.5,), exclude_outside=(0, 1))
    if mode != "nearest" and g.opset >= 18 and g.chance(0.25):
        attributes["antialias"] = 1
    axes = [1, 2] if x.rank == 4 and g.chance(0.2) else list(range(min(2, x.rank - 2) if x.rank != 3 else 2, x.rank))
    by_scales = transform != "align_corners" and g.chance()
    scales = {axis: g.choice(0.5, 0.75, 1.5, 2, 2, 3, 4) for axis in axes}
    sizes = {axis: tuple(int(n * scales[axis]) for n in x.dims[axis]) if by_scales else g.dim(1) for axis in axes}
    for axis in axes:
        for before, after in zip(x.dims[axis], sizes[axis], strict=True):
            scale = Fraction(scales[axis]) if by_scales else Fraction(after, before)
            require(after and (after != before or scale == 1))  # ONNX Runtime copies an image that keeps its size
            require(mode != "nearest" or not _has_inexact_tie(before, after, scale, transform))
            require(after > 1 or transform != "pytorch_half_pixel" or mode != "cubic")
    listed = attributes.setdefault("axes", axes) if g.opset >= 18 and g.chance(0.3) else range(x.rank)
    if by_scales:
        rest = [g.given(lambda run: [scales.get(axis, 1) for axis in listed], np.float32, fed=0.1)]
    else:
        rest = [None, g.given(lambda run: [sizes.get(axis, x.dims[axis])[run] for axis in listed])]
    g.add("Resize", [x, None, *rest], Error.NONE if mode == "nearest" else Error.SUM, **attributes)


@maker(2, keeps_type=True)
def grid_sample(g):
    x = _image(g, (4, 5), where=lambda value: value.dtype == np.float32 and min(map(min, value.dims[2:])) > 1)
    count, modes = x.rank - 2, ("linear", "nearest", "cubic") if g.opset >= 20 else ("bilinear", "nearest", "bicubic")
    dims = [x.dims[0], *(g.dim(1) for _ in range(count)), *fixed(count)]
    grid = g.fresh(dims, x.dtype, lambda shape: g.numpy.uniform(-1.5, 1.5, shape))
    attributes = g.some(mode=modes, padding_mode=("zeros", "border", "reflection"), align_corners=(0, 1))
    for array, image in zip(grid.arrays, x.arrays, strict=True) if attributes.get("mode") == "nearest" else ():
        sizes, corners = np.array(image.shape[:1:-1]), attributes.get("align_corners", 0)
        places = (array.astype(np.float64) + 1) / 2 * (sizes - corners) - 0.5 * (1 - corners)
        require(np.abs(places % 1 - 0.5).min() > 1e-4)
    g.add("GridSample", [x, grid], Error.SUM, **attributes)


@maker()
def affine_grid(g):
    batch, count = g.dim(1), g.between(2, 3)
    dims = [batch, *(g.dim(2) for _ in range(count + 1))]
    theta = g.operand([batch, *fixed(count, count + 1)], np.dtype("float32"), stored=0)
    size = g.given(lambda run: [dim[run] for dim in dims])
    g.add("AffineGrid", [theta, size], Error.SUM, **g.some(align_corners=(0, 1)))


def _boxes(g, side):
    def fill(shape):
        corners = g.numpy.uniform(0, side / 2, (*shape[:-1], 2))
        return np.concatenate([corners, corners + g.numpy.uniform(0.2, side / 2, corners.shape)], -1)

    return fill


@maker(keeps_type=True)
def roi_align(g):
    x, count = _image(g, (4, 4), where=lambda value: value.dtype == np.float32), g.dim(1)
    boxes = g.fresh([count, *fixed(4)], x.dtype, _boxes(g, min(map(min, x.dims[2:]))))
    images = g.fresh([count], "int64", lambda shape: g.numpy.integers(0, min(x.dims[0]), shape))
    attributes = g.some(
        mode=("avg", "max"), output_height=(2, 3), output_width=(2, 4), sampling_ratio=(0, 2), spatial_scale=(0.5,)
    )
    if attributes.get("mode") == "max":
        attributes["sampling_ratio"] = 1  # ONNX Runtime warns that it is wrong with any other
    if g.opset >= 16:
        attributes |= g.some(coordinate_transformation_mode=("half_pixel", "output_half_pixel"))
    g.add("RoiAlign", [x, boxes, images], Error.SUM, **attributes)


@maker()
def non_max_suppression(g):
    batch, count = g.choice((1, 1), (2, 2), (1, 2)), g.dim(1)
    boxes = g.fresh([batch, count, *fixed(4)], "float32", _boxes(g, 4))
    scores = g.fresh([batch, *fixed(g.between(1, 2)), count], "float32", g.numpy.random)
    limits = [
        g.constant([g.between(1, 6)]),
        g.constant([g.random.random() / 2], "float32"),
        g.constant([0.3], "float32"),
    ]
    g.add(
        "NonMaxSuppression", [boxes, scores, *limits[: g.between(1, 3)]], Error.JUMPS, **g.some(center_point_box=(0, 1))
    )


@maker()
def columns_to_image(g):
    image, block = [g.between(2, 5) for _ in range(2)], [g.between(1, 2) for _ in range(2)]
    strides, pads = [g.between(1, 2) for _ in range(2)], [g.between(0, 1) for _ in range(4)]
    count = math.prod((image[n] + pads[n] + pads[n + 2] - block[n]) // strides[n] + 1 for n in range(2))
    x = g.operand([g.dim(1), *fixed(g.between(1, 2) * math.prod(block), count)], np.dtype("float32"), stored=0)
    g.add("Col2Im", [x, g.constant(image), g.constant(block)], Error.SUM, strides=strides, pads=pads)
