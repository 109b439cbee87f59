"""The kernel for convolutions with one channel in each group, which have no matrix to multiply by."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step, Window
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch, fold
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, product
from qpipe_passes.lower.gpu.block import THREADS, Block, Buffer, Registers, int32
from qpipe_passes.lower.gpu.kernel import Kernel
from qpipe_passes.lower.gpu.loader import Loader

_MOST_UNROLLED = 8


@dataclass(frozen=True)
class DepthwiseKernel(Kernel):
    """A thread makes a few channels of one pixel. The inputs are as for a contraction, with [tap, channel] weights."""

    name = "depthwise"

    window: Window
    channels: int
    zero_point: int
    steps: tuple[Step, ...]

    @property
    def width(self) -> int:
        return math.gcd(4, self.channels)

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return ceil_div(product(shapes[-1]), THREADS * self.width)

    def _write(self, inputs: list[Buffer], result: Buffer, at: Expr) -> None:
        source, weights, *rest = inputs
        run_time, extras = epilogue.split_operands(self.steps, rest)
        taps, row, channel = math.prod(self.window.sizes), at // self.channels, at % self.channels
        of_row, loader = epilogue.row_parameters(run_time, result, row), Loader(self.window, 1, taps * self.channels)
        zero_point = int32(of_row.pop(epilogue.ADD_ROW_ZERO_POINTS, self.zero_point))
        patch, is_float = loader.patch(source, result, row, int32(0), zero_point), source.dtype.kind == "f"
        unroll = self.window.sizes[-1] if self.window.sizes[-1] <= _MOST_UNROLLED else 1

        def add_taps(first: Expr, accumulators: Registers) -> Registers:
            for tap in (int32(first) + offset for offset in range(unroll)):
                [place] = loader.places(source, [patch], tap * self.channels + channel)
                seen = place.load(source, self.width, source.dtype)
                terms = zip(seen, weights.load(tap * self.channels + channel, self.width), accumulators, strict=True)
                accumulators = [
                    fma(x.astype(np.float32), weight, total)
                    if is_float
                    else total + (int32(x) - zero_point) * int32(weight)
                    for x, weight, total in terms
                ]
            return accumulators

        accumulators = fold(0, taps, unroll, [constant(0, np.float32 if is_float else np.int32)] * self.width, add_taps)
        operands = [extra.load_widened(channel if len(extra.shape) == 1 else at, self.width) for extra in extras]
        values = (
            epilogue.apply(total, self.steps, own, of_row) for total, *own in zip(accumulators, *operands, strict=True)
        )
        result.store(at, [value.astype(result.dtype) for value in values])

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        at = (block.number * THREADS + block.thread) * self.width
        branch(at < product(outputs[0].shape), functools.partial(self._write, inputs, outputs[0], at))
