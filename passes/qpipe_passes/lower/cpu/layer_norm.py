"""The kernel for layer normalization, which also writes the codes that the next matmul reads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Quantization
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.results import quantize
from qpipe_passes.lower.expr import Expr, Index, constant, fma, product


@dataclass(frozen=True)
class LayerNormKernel(Kernel):
    name = "layer_norm"

    epsilon: float
    quantization: Quantization | None
    centered: bool

    def _mean(self, row: Buffer, length: int, term: Callable[[Expr], Expr]) -> Expr:
        lanes = 4 * self.isa.lanes
        whole, zeros = length - length % lanes, constant(0, np.float32, lanes)
        [sums] = fold(0, whole, lanes, [zeros], lambda at, sums: [sums[0] + term(row.load(at, lanes))])
        if whole < length:
            sums = sums + term(row.load(whole, length - whole)).shuffle(range(lanes), zeros)
        return sums.total() / float(length)

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        source, scale, bias, *factors = inputs
        length = product(source.shape[-1:])
        with for_(*share(product(source.shape[:-1]))) as number:
            row = source + number * length
            mean = self._mean(row, length, lambda x: x) if self.centered else 0
            factor = 1.0 / (self._mean(row, length, lambda x: (x - mean) * (x - mean)) + self.epsilon).sqrt()

            def write(at: Index, lanes: int) -> None:
                row.prefetch_run(length + at, lanes)
                values = fma((row.load(at, lanes) - mean) * factor, scale.load(at, lanes), bias.load(at, lanes))
                outputs[0][number * length + at] = values
                if self.quantization:
                    scaled = values * factors[0].load(at, lanes) if factors else values
                    outputs[1][number * length + at] = quantize(self.isa, scaled, self.quantization)

            in_chunks(length, 4 * self.isa.lanes, write)
