"""Matrix products and convolutions that no fused op took in."""

from collections.abc import Callable, Sequence
from typing import Any

from qpipe_passes.lower.expr import Expr, Index, constant, index, maximum, minimum, product, ravel
from qpipe_passes.lower.onnx.general import (
    accumulator,
    cast,
    common_shape,
    converted,
    expanded,
    loops_of,
    mapped,
    over,
    stretches,
    where,
    widened,
)
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.sampling import interpolated
from qpipe_passes.lower.onnx.sizes import clamped, equal, every, inside, position_of
from qpipe_passes.lower.onnx.windows import AutoPad, Slide, slides, tap_of
from qpipe_passes.lower.tensor import Axes, Tensor, dynamic_sizes, generate, summed


def _product(operands: Sequence[tuple[Tensor, Axes]], shape: Sequence[Index]) -> Tensor:
    dtype = accumulator(operands[0][0].dtype)
    return summed([(converted(each, dtype), loops) for each, loops in operands], shape, dtype)


@lowers("MatMul")
def matmul(node: Node, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    node.check_equal(left.shape[-1:], right.shape[-2:])
    batch = common_shape(node, [left.shape[:-2], right.shape[:-2]], stretches(node))
    count = len(batch)

    def batched(x: Tensor, loops: list[int]) -> tuple[Tensor, Axes]:
        """Batch axes of size 1 are dropped, so that IREE sees a plain contraction."""
        if stretches(node) and dynamic_sizes(x.shape[:-2]):
            x = expanded(x, [*batch, *x.shape[-2:]])
        outer = [loop for loop in loops_of(x.shape[:-2], count) if loop is not None]
        if len(outer) < x.rank - 2:
            x = x.reshape([*(size for size in x.shape[:-2] if size != 1), *x.shape[-2:]])
        return x, [*outer, *loops]

    depth = count + len(rows) + len(columns)
    operands = [batched(left, [*[count] * len(rows), depth]), batched(right, [depth, *[depth - 1] * len(columns)])]
    return converted(_product(operands, node.shape([*batch, *rows, *columns])), node.dtype)


@lowers("Gemm")
def gemm(
    node: Node,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    (rows, depth), (other, columns) = left.shape[:: -1 if transA else 1], right.shape[:: -1 if transB else 1]
    node.check_equal([depth], [other])
    shape = node.shape([rows, columns])
    terms = [_product([(left, (2, 0) if transA else (0, 2)), (right, (1, 2) if transB else (2, 1))], shape)]
    if bias is not None and beta:
        node.check_equal(common_shape(node, [shape, bias.shape], stretch=True), shape)
        terms.append(expanded(bias, shape))

    def element(total: Expr, *shift: Expr) -> Expr:
        if total.dtype.kind != "f" and (alpha % 1 or beta % 1):
            total = total.astype("float64")
        return cast(sum((cast(each, total.dtype) * beta for each in shift), total * alpha), node.dtype)

    return mapped(shape, node.dtype, terms, element)


def _with_bias(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return converted(x, node.dtype)
    node.check_equal(bias.shape, x.shape[1:])
    column = bias.reshape([x.shape[1], *[1] * (x.rank - 2)])
    return mapped(x.shape, node.dtype, [x, column], lambda total, shift: cast(total + widened(shift), node.dtype))


def _convolved(
    node: Node, x: Tensor, weight: Tensor, group: int, window: Sequence[Slide], read: Callable[..., Expr]
) -> Tensor:
    """`read(position, tap)` gives what the output sees. The position has the input's channel."""
    (outputs, channels, *sizes), counts = weight.shape, [slide.count for slide in window]
    fits = [equal(x.shape[1], channels * group), equal(outputs % group, 0)]
    node.check(every(fits), "has channels that do not fit its weight")
    shape, depth = node.shape([x.shape[0], outputs, *counts]), product(weight.shape[1:])

    def patch(at: list[Expr]) -> Expr:
        channel, *tap = position_of(at[2], [channels, *sizes])
        return read([at[0], at[1] * channels + channel, *at[3:]], tap)

    patches = generate([shape[0], group, depth, *shape[2:]], accumulator(x.dtype), patch)
    patches = patches.reshape([shape[0], group, depth, product(shape[2:])])
    matrices = weight.reshape([group, outputs // group, depth])
    result = [shape[0], group, outputs // group, patches.shape[-1]]
    return _product([(matrices, (1, 2, 4)), (patches, (0, 1, 4, 3))], result).reshape(shape)


@lowers("Conv", like=slides)
def convolution(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **rest: Any,
) -> Tensor:
    node.check_equal(kernel_shape, weight.shape[2:])
    window = slides(node, x.shape[2:], kernel_shape or weight.shape[2:], **rest)

    def read(at: list[Expr], tap: list[Expr]) -> Expr:
        value, within = tap_of(x, window, at, tap)
        return where(within, widened(value), 0)

    return _with_bias(node, _convolved(node, x, weight, group, window, read), bias)


@lowers("DeformConv", like=slides)
def deformed_convolution(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **rest: Any,
) -> Tensor:
    node.check_equal(kernel_shape, weight.shape[2:])
    window, taps = slides(node, x.shape[2:], weight.shape[2:], **rest), product(weight.shape[2:])
    for tensor, each in ((offsets, len(window)), (mask, 1)):
        if tensor is not None:
            node.check_equal(tensor.shape, [x.shape[0], taps * offset_group * each, *(slide.count for slide in window)])

    def read(at: list[Expr], tap: list[Expr]) -> Expr:
        own = at[1] // maximum(x.shape[1] // offset_group, 1) * taps + ravel(tap, weight.shape[2:])
        points = []
        for axis, slide in enumerate(window):
            shift = widened(offsets[[at[0], own * len(window) + axis, *at[2:]]])
            points.append(shift + index(slide.place(at[2 + axis], tap[axis])).astype("int32").astype(shift.dtype))
        value = interpolated(x, at[:2], points)
        return value if mask is None else value * widened(mask[[at[0], own, *at[2:]]])

    return _with_bias(node, _convolved(node, x, weight, group, window, read), bias)


def _overlapped(columns: Tensor, shape: Sequence[Index], window: Sequence[Slide]) -> Tensor:
    """Adds up [batch, channel, tap, position] where the taps lie: the opposite of reading windows."""
    # Without dilation, only every stride-th tap can reach a given place.
    jumps = [slide.stride if slide.dilation == 1 else 1 for slide in window]
    extents = [(slide.taps + jump - 1) // jump for slide, jump in zip(window, jumps, strict=True)]

    def element(at: list[Expr]) -> Expr:
        def step(turns: list[Index], total: Expr) -> list[Expr]:
            taps, positions, within = [], [], []
            for slide, place, turn, jump in zip(window, at[2:], turns, jumps, strict=True):
                padded = place + slide.before
                tap = maximum(padded, 0) % jump + turn * jump
                distance = padded - tap * slide.dilation
                position = maximum(distance, 0) // slide.stride
                within += [equal(position * slide.stride, distance), position < slide.count, inside(tap, slide.taps)]
                taps.append(clamped(tap, slide.taps))
                positions.append(clamped(position, slide.count))
            offsets = ravel(taps, [slide.taps for slide in window]), ravel(positions, [slide.count for slide in window])
            return [total + where(every(within), widened(columns[[*at[:2], *offsets]]), 0)]

        return over(extents, [constant(0, accumulator(columns.dtype))], step)[0]

    return generate(shape, accumulator(columns.dtype), element)


@lowers("ConvTranspose")
def transposed_convolution(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    (channels, outputs, *sizes), window = weight.shape, []
    node.check_equal([x.shape[1], channels % group, *kernel_shape], [channels, 0, *sizes])
    for axis, (count, taps) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        whole = (count - 1) * stride + (taps - 1) * dilation + 1 + (output_padding[axis] if output_padding else 0)
        before, after = list[Index](pads[axis :: len(sizes)]) if pads and auto_pad == "NOTSET" else (0, 0)
        length = whole - before - after
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - len(sizes)] if output_shape else minimum(count * stride, whole)
            before = (maximum(whole - length, 0) + int(auto_pad != "SAME_UPPER")) // 2
        window.append(Slide(length, taps, stride, dilation, before, after, count))
    shape = node.sized([x.shape[0], outputs * group, *(slide.length for slide in window)])
    pixels, taps = product(x.shape[2:]), product(sizes)
    matrices = weight.reshape([group, channels // group, outputs * taps])
    planes = x.reshape([shape[0], group, channels // group, pixels])
    columns = _product([(matrices, (1, 4, 2)), (planes, (0, 1, 4, 3))], [shape[0], group, outputs * taps, pixels])
    return _with_bias(node, _overlapped(columns.reshape([*shape[:2], taps, pixels]), shape, window), bias)


@lowers("Col2Im", like=slides)
def columns_to_image(node: Node, x: Tensor, image: Tensor, block: Tensor, **rest: Any) -> Tensor:
    lengths, sizes = (node.integers(each, length=node.rank - 2) for each in (image, block))
    window, taps = slides(node, lengths, sizes, **rest), maximum(product(sizes), 1)
    fits = [equal(x.shape[1] % taps, 0), equal(x.shape[2], product([slide.count for slide in window]))]
    node.check(every([*fits, *(size > 0 for size in sizes)]), "has columns that do not fit its image")
    shape = node.sized([x.shape[0], x.shape[1] // taps, *lengths])
    return converted(_overlapped(x.reshape([*shape[:2], taps, x.shape[2]]), shape, window), node.dtype)
