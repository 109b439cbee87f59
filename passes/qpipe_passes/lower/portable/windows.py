"""Reading windows. Each read is at a clamped position, so no padded copy of the input is made."""

import itertools
from collections.abc import Sequence

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.records import Window
from qpipe_passes.lower.contraction import windowed_shape
from qpipe_passes.lower.expr import Expr, Index, Operand, maximum, minimum, select
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, generate


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else int(np.iinfo(dtype).min)


def read_tap(
    source: Tensor, window: Window, pixel: Sequence[Expr], tap: Sequence[Index], channel: Expr, padding: Operand
) -> Expr:
    """What the output at `pixel`, batch first, sees at one position of its window."""
    position, inside = [pixel[0]], None
    for axis, length in enumerate(source.shape[1:-1]):
        at = pixel[axis + 1] * window.strides[axis] + tap[axis] * window.dilations[axis] - window.before[axis]
        if window.before[axis] or window.after[axis]:
            within = (at >= 0) & (at < length)
            inside, at = within if inside is None else inside & within, minimum(maximum(at, 0), length - 1)
        position.append(at)
    element = source[(*position, channel)]
    return element if inside is None else select(inside, element, padding)


def lower_max_pool(_: Lowering, op: ops.MaxPool) -> Tensor:
    """One parallel loop. IREE's own pooling accumulates in the result, and is wrong on NVIDIA's Vulkan driver."""
    source, window = Tensor.of(op.input), op.window

    def element(position: list[Expr]) -> Expr:
        taps = itertools.product(*map(range, window.sizes))
        first, *rest = (
            read_tap(source, window, position[:-1], tap, position[-1], lowest(source.dtype)) for tap in taps
        )
        for seen in rest:
            first = maximum(seen, first)
        return first

    return generate(windowed_shape(op, source, window, source.shape[-1]), source.dtype, element)
