"""The kernel for max pooling. Vectors run along the channels, and only the taps inside the input are visited."""

from dataclasses import dataclass

from qpipe_dialect.records import Window
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, maximum, minimum, product, unravel
from qpipe_passes.lower.portable.windows import lowest


@dataclass(frozen=True)
class MaxPoolKernel(Kernel):
    name = "max_pool"

    window: Window

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        [source], [result], window = inputs, outputs, self.window
        channels = product(source.shape[-1:])
        with for_(*share(product(result.shape[:-1]))) as row:
            batch, *pixel = unravel(row, result.shape[:-1])
            starts = [at * window.strides[axis] - window.before[axis] for axis, at in enumerate(pixel)]

            def taps(axis: int) -> tuple[Index, Index]:
                ends = 0 - starts[axis], source.shape[axis + 1] - starts[axis]
                first, stop = (ceil_div(maximum(end, 0), window.dilations[axis]) for end in ends)
                return first, minimum(stop, window.sizes[axis])

            def run(channel: Index, lanes: int) -> None:
                def walk(axis: int, offset: Expr, largest: Expr) -> Expr:
                    if axis == len(pixel):
                        return maximum(source.load(offset * channels + channel, lanes), largest)

                    def step(tap: Expr, so_far: list[Expr]) -> list[Expr]:
                        position = offset * source.shape[axis + 1] + starts[axis] + tap * window.dilations[axis]
                        return [walk(axis + 1, position, so_far[0])]

                    return fold(*taps(axis), 1, [largest], step)[0]

                result[row * channels + channel] = walk(0, batch, constant(lowest(source.dtype), source.dtype, lanes))

            in_chunks(channels, 8 * self.isa.lanes // source.dtype.itemsize, run)
