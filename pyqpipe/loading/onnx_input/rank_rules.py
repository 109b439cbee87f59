"""The ranks of results whose sizes or axes are known only at run time. A rule returns None if it cannot tell."""

from collections.abc import Callable

import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import attribute


def _length(shape: ir.Shape | None) -> int | None:
    """Of a list of axes or sizes."""
    size = None if shape is None else shape[-1] if len(shape) else 1
    return size if isinstance(size, int) else None


def _with_length(formula: Callable[[int, int], int], position: int = 1) -> Callable[..., int | None]:
    """A rank that follows from the first operand's, and from the length of another."""

    def rule(_: ir.Node, *shapes: ir.Shape) -> int | None:
        length = _length(shapes[position]) if position < len(shapes) else None
        return None if length is None else formula(len(shapes[0]), length)

    return rule


def _same(_: ir.Node, shape: ir.Shape, *__: ir.Shape) -> int:
    return len(shape)


def _reduced(node: ir.Node, shape: ir.Shape, axes: ir.Shape | None = None) -> int | None:
    length = 0 if axes is None else _length(axes)
    if attribute(node, "keepdims", 1) or (length == 0 and attribute(node, "noop_with_empty_axes")):
        return len(shape)
    return None if length is None else len(shape) - length if length else 0


def _tuples(node: ir.Node, shape: ir.Shape, indices: ir.Shape) -> int | None:
    length = _length(indices)
    return None if length is None else len(indices) - 1 + len(shape) - attribute(node, "batch_dims", 0) - length


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

RANKS: dict[str, Callable[..., int | None]] = {
    **{f"Reduce{kind}": _reduced for kind in _REDUCTIONS},
    **dict.fromkeys(("ConvTranspose", "MaxUnpool", "Pad", "Resize", "Slice", "Split", "Tile", "TopK"), _same),
    "Col2Im": _with_length(lambda _, length: length + 2),
    "Compress": lambda node, shape, _: 1 if attribute(node, "axis") is None else len(shape),
    "ConstantOfShape": _with_length(lambda _, length: length, 0),
    "ConvInteger": _same,
    "Expand": _with_length(max),
    "GatherND": _tuples,
    "OneHot": lambda _, shape, *__: len(shape) + 1,
    "Reshape": _with_length(lambda _, length: length),
    "Squeeze": _with_length(lambda rank, length: rank - length),
    "Unsqueeze": _with_length(lambda rank, length: rank + length),
}
