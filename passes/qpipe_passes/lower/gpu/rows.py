"""Kernels in which a warp holds one whole row in its registers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Quantization
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, minimum, product, select
from qpipe_passes.lower.gpu.block import THREADS, WARP, Block, Buffer, Registers
from qpipe_passes.lower.gpu.kernel import Kernel
from qpipe_passes.lower.onnx.maths import larger

LONGEST = 128 * WARP

_ROWS = THREADS // WARP  # of a block


class _Row:
    """A lane's part of its warp's row: chunks of adjacent elements. The axes after the first `leading` make a row."""

    def __init__(self, block: Block, source: Buffer, leading: int) -> None:
        rows, self.length = product(source.shape[:leading]), product(source.shape[leading:])
        self.block, self.number, self.width = block, block.number * _ROWS + block.warp, math.gcd(4, self.length)
        self.exists, self.start = self.number < rows, minimum(self.number, rows - 1) * self.length
        self.columns = [block.lane * self.width + first for first in range(0, self.length, WARP * self.width)]
        last = self.length - self.width
        self.chunks = [source.load(self.start + minimum(column, last), self.width) for column in self.columns]

    def reduce(self, combine: Callable[[Expr, Expr], Expr], chunks: list[Registers]) -> Expr:
        """Over the whole row, starting from 0."""
        *whole, last = (functools.reduce(combine, chunk) for chunk in chunks)
        total = functools.reduce(
            combine, [*whole, select(self.columns[-1] < self.length, last, 0.0)], constant(0, np.float32)
        )
        return self.block.over_warp(total, combine)

    def for_each(self, chunks: list[Registers], write: Callable[[Expr, Registers], None]) -> None:
        for column, chunk in zip(self.columns, chunks, strict=True):
            branch(self.exists & (column < self.length), functools.partial(write, column, chunk))


@dataclass(frozen=True)
class LayerNormKernel(Kernel):
    """It also writes the codes that the next matmul reads."""

    name = "layer_norm"

    epsilon: float
    quantization: Quantization | None
    centered: bool

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return ceil_div(product(shapes[0][:-1]), _ROWS)

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        source, scale, bias, *factors = inputs
        row = _Row(block, source, len(source.shape) - 1)
        mean = row.reduce(operator.add, row.chunks) / float(row.length) if self.centered else 0
        centred = [[x - mean for x in chunk] for chunk in row.chunks]
        variance = row.reduce(operator.add, [[x * x for x in chunk] for chunk in centred]) / float(row.length)
        factor = 1.0 / (variance + self.epsilon).sqrt()

        def write(column: Expr, chunk: Registers) -> None:
            terms = zip(chunk, scale.load(column, row.width), bias.load(column, row.width), strict=True)
            values = [fma(x * factor, gain, offset) for x, gain, offset in terms]
            outputs[0].store(row.start + column, values)
            if factors:
                values = [x * each for x, each in zip(values, factors[0].load(column, row.width), strict=True)]
            if self.quantization:
                outputs[1].store(row.start + column, [epilogue.quantize(x, self.quantization) for x in values])

        row.for_each(centred, write)


@dataclass(frozen=True)
class DynamicQuantizeKernel(Kernel):
    name = "dynamic_quantize"

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return ceil_div(product(shapes[-1]), _ROWS)

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        codes, scales, zero_points = outputs
        row = _Row(block, inputs[0], len(scales.shape))
        scale, zero_point = epilogue.run_time_parameters(*(row.reduce(end, row.chunks) for end in (minimum, larger)))

        def write(column: Expr, chunk: Registers) -> None:
            codes.store(row.start + column, [epilogue.quantize_at_run_time(x, scale, zero_point) for x in chunk])

        def write_parameters() -> None:
            scales[row.number], zero_points[row.number] = scale, zero_point

        row.for_each(row.chunks, write)
        branch(row.exists & block.lane.equals(0), write_parameters)
