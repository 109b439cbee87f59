"""Output shapes that ONNX's own inference loses when dimensions are symbolic. A rule returns None if it cannot tell."""

import math
from collections.abc import Callable

import onnx_ir as ir
import sympy  # type: ignore[import-untyped]

from pyqpipe.loading.onnx_input.graphs import attribute, describe, optional_input
from pyqpipe.loading.onnx_input.symbols import Size, Symbols, is_size, is_static, plain
from qpipe_dialect.errors import Error

_TO_THE_END = 2**31 - 1  # Exporters write the largest int32 or int64.
_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
    "PRelu",
)


def listed(symbols: Symbols, node: ir.Node, index: int) -> list[Size] | None:
    """The elements of an input that is a short list of integers."""
    elements = symbols.contents(optional_input(node, index))
    return None if elements is None else list(elements.flat)


def static_list(symbols: Symbols, node: ir.Node, index: int, default: list[int] | None = None) -> list[int] | None:
    """The same, if all are known, or `default` if the input is omitted."""
    if optional_input(node, index) is None:
        return default
    elements = listed(symbols, node, index)
    return elements if elements is not None and all(map(is_static, elements)) else None


def _elementwise(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shapes = [shape for value in node.inputs if (shape := symbols.shape(value)) is not None]
    return symbols.broadcast(shapes) if len(shapes) == len(node.inputs) else None


def may_broadcast(symbols: Symbols, node: ir.Node) -> bool:
    """Whether a free size of an operand is not known to be the result's. Only then must the code allow for a 1."""
    if node.op_type not in (*_BROADCASTING, "MatMul", "Gemm") or (result := symbols.shape(node.outputs[0])) is None:
        return False
    shapes = [symbols.shape(value) or [] for value in node.inputs[2 if node.op_type == "Gemm" else 0 :]]
    if node.op_type == "MatMul":
        result = result[: max(max(map(len, shapes)) - 2, 0)]
        shapes = [shape[:-2] for shape in shapes]
    pairs = (pair for shape in shapes for pair in zip(shape[::-1], result[::-1], strict=False))
    return any(not is_static(size) and not symbols.must_equal(size, whole) for size, whole in pairs)


def _matmul(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    a, b = (symbols.shape(value) for value in node.inputs[:2])
    if a is None or b is None or min(len(a), len(b)) < 2:
        return None
    return [*symbols.broadcast([a[:-2], b[:-2]]), a[-2], b[-1]]


def _reshape(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    source, target = symbols.shape(node.inputs[0]), listed(symbols, node, 1)
    if target is None:
        return None
    sizes = []
    for axis, size in enumerate(target):
        if size == 0 and not attribute(node, "allowzero"):
            size = source[axis] if source is not None and axis < len(source) else -1
        sizes.append(size if is_size(size) else None)
    if source is not None:
        total, known = math.prod(source), math.prod(size for size in sizes if size is not None)
        missing = sizes.count(None)
        if is_static(total) and is_static(known) and (total != known if not missing else known and total % known):
            raise Error(
                f"{describe(node)} cannot reshape {source} to {target}. Check the inputs' shapes: the model may have "
                "been exported for other sizes."
            )
        if missing == 1 and known != 0:
            rest = plain(sympy.sympify(total) / known)
            sizes[sizes.index(None)] = rest if is_static(rest) or rest.is_integer else None
    return [symbols.new_size() if size is None else size for size in sizes]


def _flatten(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, axis = symbols.shape(node.inputs[0]), attribute(node, "axis", 1)
    return None if shape is None else [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _expand(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, target = symbols.shape(node.inputs[0]), listed(symbols, node, 1)
    return None if shape is None or target is None else symbols.broadcast([shape, target])


def _tile(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, repeats = symbols.shape(node.inputs[0]), listed(symbols, node, 1)
    if shape is None or repeats is None or len(shape) != len(repeats):
        return None
    return [size * count for size, count in zip(shape, repeats, strict=True)]


def _range(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    start, limit = listed(symbols, node, 0), listed(symbols, node, 1)
    if start and limit and static_list(symbols, node, 2) == [1] and is_size(length := plain(limit[0] - start[0])):
        return [length]
    return None


def _concat(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shapes = [shape for value in node.inputs if (shape := symbols.shape(value)) is not None]
    if len(shapes) != len(node.inputs):
        return None
    columns = list(zip(*shapes, strict=True))
    result = [next(filter(is_static, sizes), sizes[0]) for sizes in columns]
    result[attribute(node, "axis")] = sum(columns[attribute(node, "axis")])
    return result


def _slice(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, starts, ends = symbols.shape(node.inputs[0]), listed(symbols, node, 1), listed(symbols, node, 2)
    if shape is None or starts is None or ends is None:
        return None
    axes = static_list(symbols, node, 3, list(range(len(starts))))
    steps = static_list(symbols, node, 4, [1] * len(starts))
    if axes is None or steps is None:
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step > 0 and is_static(size) and is_static(start) and is_static(end):
            shape[axis] = len(range(size)[start:end:step])
        elif step == 1 and start == 0 and is_static(end) and end >= _TO_THE_END:
            continue
        elif step == 1 and start == 0 and is_size(end):
            shape[axis] = symbols.clamp(end, size)
        else:
            shape[axis] = symbols.new_size()
    return shape


def _pad(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape, pads = symbols.shape(node.inputs[0]), listed(symbols, node, 1)
    if shape is None:
        return None
    axes = static_list(symbols, node, 3, list(range(len(shape))))
    if pads is None or axes is None:
        return [symbols.new_size() for _ in shape]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += before + after
    return shape


def _resize(symbols: Symbols, node: ir.Node) -> list[Size] | None:
    shape = symbols.shape(node.inputs[0])
    if shape is None or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    axes = attribute(node, "axes", range(len(shape)))
    scales = optional_input(node, 2)
    if sizes := listed(symbols, node, 3):
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
    elif scales and scales.const_value and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        for axis, scale in zip(axes, scales.const_value.numpy().tolist(), strict=True):
            shape[axis] = shape[axis] * int(scale) if scale.is_integer() else symbols.new_size()
    else:
        return None
    return shape


RULES: dict[str, Callable[[Symbols, ir.Node], list[Size] | None]] = {
    **dict.fromkeys(_BROADCASTING, _elementwise),
    "Concat": _concat,
    "ConstantOfShape": lambda symbols, node: listed(symbols, node, 0),
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "MaxUnpool": lambda symbols, node: listed(symbols, node, 2),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}
