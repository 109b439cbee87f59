"""The kernel for windows that keep channels apart: depthwise convolution and max pooling."""

import math
from dataclasses import dataclass

import numpy as np
from qpipe_dialect.records import Step, Window

from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.results import store_results
from qpipe_passes.lower.epilogue import MUL_ROW_SCALES
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, maximum, minimum, product, unravel
from qpipe_passes.lower.portable.windows import lowest


@dataclass(frozen=True)
class ChannelwiseKernel(Kernel):
    """Vectors run along the channels. Only the taps inside the input are visited, so padding costs nothing."""

    window: Window

    def start(self, source: Buffer, lanes: int) -> Expr:
        raise NotImplementedError

    def visit(self, total: Expr, seen: Expr, inputs: list[Buffer], batch: Expr, weight: Expr) -> Expr:
        raise NotImplementedError

    def finish(self, total: Expr, inputs: list[Buffer], result: Buffer, row: Expr, channel: Index) -> None:
        raise NotImplementedError

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        source, [result], window = inputs[0], outputs, self.window
        channels = product(source.shape[-1:])
        with for_(*share(product(result.shape[:-1]))) as row:
            batch, *pixel = unravel(row, result.shape[:-1])
            starts = [at * window.strides[axis] - window.before[axis] for axis, at in enumerate(pixel)]
            taps = [
                (
                    ceil_div(maximum(0 - start, 0), dilation),
                    minimum(ceil_div(maximum(length - start, 0), dilation), size),
                )
                for start, length, size, dilation in zip(
                    starts, source.shape[1:], window.sizes, window.dilations, strict=False
                )
            ]

            def run(channel: Index, lanes: int) -> None:
                def walk(axis: int, offset: Expr, tap: Index, total: Expr) -> Expr:
                    if axis == len(pixel):
                        seen = source.load(offset * channels + channel, lanes)
                        return self.visit(total, seen, inputs, batch, tap * channels + channel)

                    def step(at: Expr, totals: list[Expr]) -> list[Expr]:
                        position = offset * source.shape[axis + 1] + starts[axis] + at * window.dilations[axis]
                        return [walk(axis + 1, position, tap * window.sizes[axis] + at, totals[0])]

                    return fold(*taps[axis], 1, [total], step)[0]

                self.finish(walk(0, batch, 0, self.start(source, lanes)), inputs, result, row, channel)

            in_chunks(channels, self.chunk(source), run)

    def chunk(self, source: Buffer) -> int:
        return 4 * self.isa.lanes

    def work(self, shape: tuple[Index, ...]) -> Index:
        return product(shape) * math.prod(self.window.sizes)


@dataclass(frozen=True)
class MaxPoolKernel(ChannelwiseKernel):
    name = "max_pool"

    def chunk(self, source: Buffer) -> int:
        return 8 * self.isa.lanes // source.dtype.itemsize

    def start(self, source: Buffer, lanes: int) -> Expr:
        return constant(lowest(source.dtype), source.dtype, lanes)

    def visit(self, total: Expr, seen: Expr, inputs: list[Buffer], batch: Expr, weight: Expr) -> Expr:
        return maximum(seen, total)

    def finish(self, total: Expr, inputs: list[Buffer], result: Buffer, row: Expr, channel: Index) -> None:
        store_results(self.isa, total, (), (), result, row, channel)


def _of_sample(parameters: Buffer, batch: Expr) -> Expr:
    return parameters[batch if parameters.shape else 0]


@dataclass(frozen=True)
class DepthwiseKernel(ChannelwiseKernel):
    """Its inputs are those of a `ContractionKernel`, with the weights as [tap, channel]."""

    name = "depthwise"

    zero_point: int
    steps: tuple[Step, ...]

    def start(self, source: Buffer, lanes: int) -> Expr:
        return constant(0, np.float32 if source.dtype.kind == "f" else np.int32, lanes)

    def visit(self, total: Expr, seen: Expr, inputs: list[Buffer], batch: Expr, weight: Expr) -> Expr:
        weights = inputs[1].load(weight, total.lanes or 1).astype(total.dtype)
        if total.dtype.kind == "f":
            return fma(seen, weights, total)
        zero_point = _of_sample(inputs[2], batch).astype(np.int32) if MUL_ROW_SCALES in self.steps else self.zero_point
        return total + (seen.astype(np.int32) - zero_point) * weights

    def finish(self, total: Expr, inputs: list[Buffer], result: Buffer, row: Expr, channel: Index) -> None:
        if MUL_ROW_SCALES in self.steps:
            scale = _of_sample(inputs[3], row // product(result.shape[1:-1]))
            store_results(self.isa, total, self.steps, inputs[4:], result, row, channel, {MUL_ROW_SCALES: scale})
        else:
            store_results(self.isa, total, self.steps, inputs[2:], result, row, channel)
