"""The kernel for layer normalization, which also writes the codes that the next matmul reads."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from qpipe_dialect.records import Quantization
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch
from qpipe_passes.lower.cuda.architectures import WARP
from qpipe_passes.lower.cuda.block import THREADS, Block, Buffer, Registers
from qpipe_passes.lower.cuda.kernel import Kernel
from qpipe_passes.lower.expr import Expr, Index, ceil_div, fma, minimum, product, select

LONGEST = 128 * WARP


@dataclass(frozen=True)
class LayerNormKernel(Kernel):
    """A warp holds one row in its registers."""

    name = "layer_norm"

    epsilon: float
    quantization: Quantization | None

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return ceil_div(product(shapes[0][:-1]), THREADS // WARP)

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        source, scale, bias, *factors = inputs
        rows, length = product(source.shape[:-1]), product(source.shape[-1:])
        row, width = block.number * (THREADS // WARP) + block.warp, math.gcd(4, length)
        start = minimum(row, rows - 1) * length
        columns = [block.lane * width + first for first in range(0, length, WARP * width)]
        chunks = [source.load(start + minimum(column, length - width), width) for column in columns]

        def mean(terms: list[Registers]) -> Expr:
            *whole, last = (sum(chunk[1:], chunk[0]) for chunk in terms)
            total = sum(whole, select(columns[-1] < length, last, 0.0))
            for distance in (16, 8, 4, 2, 1):
                total = total + block.exchange([total], distance)[0]
            return total / float(length)

        middle = mean(chunks)
        chunks = [[x - middle for x in chunk] for chunk in chunks]
        factor = 1.0 / (mean([[x * x for x in chunk] for chunk in chunks]) + self.epsilon).sqrt()

        def write(column: Expr, chunk: Registers) -> None:
            terms = zip(chunk, scale.load(column, width), bias.load(column, width), strict=True)
            values = [fma(x * factor, gain, offset) for x, gain, offset in terms]
            outputs[0].store(start + column, values)
            if factors:
                values = [x * each for x, each in zip(values, factors[0].load(column, width), strict=True)]
            if self.quantization:
                outputs[1].store(start + column, [epilogue.quantize(x, self.quantization) for x in values])

        for column, chunk in zip(columns, chunks, strict=True):
            branch((row < rows) & (column < length), functools.partial(write, column, chunk))
