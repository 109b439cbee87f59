"""Kernels that pass over the rows of a tensor: a bare epilogue, and quantization with run-time scales."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from qpipe_dialect.records import Quantization, Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.results import quantize, store_results
from qpipe_passes.lower.expr import Expr, Index, constant, fma, maximum, minimum, product


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    name = "elementwise"

    steps: tuple[Step, ...]

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        source, length = inputs[0], product(inputs[0].shape[-1:])
        with for_(*share(product(source.shape[:-1]))) as row:

            def run(at: Index, lanes: int) -> None:
                store_results(
                    self.isa, source.load(row * length + at, lanes), self.steps, inputs[1:], outputs[0], row, at
                )

            in_chunks(length, 4 * self.isa.lanes, run)


@dataclass(frozen=True)
class _Computed:
    """Stands for a `Quantization` whose numbers the kernel has computed."""

    reciprocal: Expr
    zero_point: Expr
    dtype = "uint8"
    limits = 0, 255


@dataclass(frozen=True)
class DynamicQuantizeKernel(Kernel):
    """A second input holds factors for the channels."""

    name = "dynamic_quantize"

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        (source, *factors), (codes, scales, zero_points) = inputs, outputs
        length, lines = product(source.shape[-1:]), product(source.shape[len(scales.shape) : -1])
        lanes = min(4 * self.isa.lanes, 1 << length.bit_length() - 1)

        def load(line: Expr, at: Index, count: int) -> Expr:
            values = source.load(line * length + at, count)
            return values * factors[0].load(at, count) if factors else values

        with for_(*share(product(scales.shape))) as group:
            first, last = group * lines, (group + 1) * lines

            def widen(line: Expr, ends: list[Expr]) -> list[Expr]:
                def see(at: Expr, ends: list[Expr]) -> list[Expr]:
                    values = load(line, minimum(at, length - lanes), lanes)
                    return [minimum(values, ends[0]), maximum(values, ends[1]), fma(values, 0.0, ends[2])]

                return fold(0, length, lanes, ends, see)

            # The third is 0 unless there is a NaN, which the other two pass over.
            low, high, nan = fold(first, last, 1, [constant(0, np.float32, lanes)] * 3, widen)
            scale, zero_point = epilogue.run_time_parameters(low.total(minimum), high.total(maximum) + nan.total())
            scales[group], zero_points[group] = scale, zero_point
            coding = cast(Quantization, _Computed(1.0 / scale, zero_point.astype(np.int32)))
            with for_(first, last) as line:

                def write(at: Index, count: int) -> None:
                    source.prefetch_run((line + 1) * length + at, count)
                    codes[line * length + at] = quantize(self.isa, load(line, at, count), coding)

                in_chunks(length, lanes, write)
