"""The output shapes of convolutions and pools. Free sizes stay formulas, so that equal ones are seen to be equal."""

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir
import sympy  # type: ignore[import-untyped]

from pyqpipe.loading.onnx_input.graphs import attribute
from pyqpipe.loading.onnx_input.symbols import Size, Symbols, is_static, plain


def _divided(size: Size, divisor: int) -> Size:
    """Rounded down. A quotient of a quotient becomes one, which keeps a deep network's formulas short."""
    if is_static(size) or divisor == 1:
        return size // divisor if is_static(size) else size
    whole, rest = size.as_coeff_Add()
    return plain(sympy.floor((rest.args[0] + whole if isinstance(rest, sympy.floor) else size) / divisor))


def _axes(node: ir.Node, taps: Sequence[Size]) -> Iterator[tuple[int, Size, int, int]]:
    """Each axis's stride, the window's reach, and the padding before and after."""
    rank = len(taps)
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = (attribute(node, "auto_pad", "NOTSET") == "NOTSET" and attribute(node, "pads")) or [0] * 2 * rank
    for axis, count in enumerate(taps):
        yield strides[axis], (count - 1) * dilations[axis] + 1, pads[axis], pads[rank + axis]


def _is_same(node: ir.Node) -> bool:
    return bool(attribute(node, "auto_pad", "NOTSET").startswith("SAME"))


def _counts(node: ir.Node, lengths: Sequence[Size], taps: Sequence[Size]) -> Iterator[Size]:
    for length, (stride, reach, before, after) in zip(lengths, _axes(node, taps), strict=True):
        room = length + before + after - reach
        if _is_same(node):
            room = length - 1
        elif attribute(node, "ceil_mode"):  # a window must start before the padding at the end
            room = length + before + min(after - reach + stride - 1, -1)
        yield _divided(room + stride, stride)


def _pool(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape = symbols.shape(node.inputs[0])
    return shape and [*shape[:2], *_counts(node, shape[2:], attribute(node, "kernel_shape"))]


def _conv(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, weight = (symbols.shape(value) for value in node.inputs[:2])
    if shape is None or weight is None:
        return None
    return [shape[0], weight[0], *_counts(node, shape[2:], attribute(node, "kernel_shape") or weight[2:])]


def _transposed(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, weight = (symbols.shape(value) for value in node.inputs[:2])
    if shape is None or weight is None:
        return None
    taps, lengths = attribute(node, "kernel_shape") or weight[2:], []
    extras = attribute(node, "output_padding") or [0] * len(taps)
    for count, extra, (stride, reach, before, after) in zip(shape[2:], extras, _axes(node, taps), strict=True):
        whole = (count - 1) * stride + reach + extra
        lengths.append(symbols.clamp(count * stride, whole) if _is_same(node) else whole - before - after)
    given = attribute(node, "output_shape")
    return [shape[0], weight[1] * attribute(node, "group", 1), *(given[-len(taps) :] if given else lengths)]


WINDOW_RULES: dict[str, Callable[[Symbols, ir.Node], list[Size] | None]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "DeformConv"), _conv),
    "ConvTranspose": _transposed,
}
