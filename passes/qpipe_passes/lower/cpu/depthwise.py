"""The kernel for depthwise convolution. Vectors run along the channels, and the dot product sums over taps."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower.contraction import as_type
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.isa import Dot, Isa
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.cpu.results import store_results
from qpipe_passes.lower.cpu.vectors import joined
from qpipe_passes.lower.epilogue import ADD_ROW_ZERO_POINTS, row_parameters, split_operands
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, minimum, product, round_up

_VECTORS = 4
_UNROLLED = 9  # dot products


def _order(isa: Isa, dot: Dot) -> np.ndarray:
    """The channel in each accumulator lane. x86 interleaves fast only within 128 bits, so taps are woven that way."""
    return np.arange(_VECTORS * isa.lanes).reshape(-1, isa.lanes // 4, dot.depth, 4).transpose(0, 2, 1, 3).reshape(-1)


def pack_taps(isa: Isa, dot: Dot, weights: np.ndarray) -> np.ndarray:
    """From [channel, tap] to [chunk of channels, group of taps, lane, tap]."""
    order = _order(isa, dot)
    padded = np.pad(weights, ((0, -len(weights) % len(order)), (0, -weights.shape[1] % dot.depth)))
    chunks = padded.reshape(-1, len(order), padded.shape[1] // dot.depth, dot.depth)
    return chunks[:, order].transpose(0, 2, 1, 3).reshape(-1)


def _woven(taps: list[Expr]) -> list[Expr]:
    """From one register for each tap to as many with all the taps of a channel in each 32 bits."""
    if len(taps) == 1:
        return taps
    half, lanes = len(taps) // 2, taps[0].lanes or 0
    size, dtype = taps[0].dtype.itemsize * half, taps[0].dtype
    count, woven = lanes // half, []
    for first, second in zip(_woven(taps[:half]), _woven(taps[half:]), strict=True):
        for picks in np.arange(count).reshape(-1, 2, 8 // size).transpose(1, 0, 2).reshape(2, -1):
            order = np.stack([picks, picks + count], 1).reshape(-1).tolist()
            woven.append(first.view(f"i{size}").shuffle(order, second.view(f"i{size}")).view(dtype))
    return woven


@dataclass(frozen=True)
class DepthwiseKernel(Kernel):
    """Its inputs are those of a `ContractionKernel`. Its loader takes all channels as one group."""

    name = "depthwise"

    loader: Loader
    dot: Dot
    zero_point: int  # in the source's own type
    steps: tuple[Step, ...]

    @property
    def _table_bytes(self) -> int:
        return round_up(8 * self.loader.taps, CACHE_LINE)

    @property
    def scratch(self) -> int:
        """The taps' addresses, and one tap of padding."""
        return self._table_bytes + 4 * self.loader.channels

    def _accumulate(self, table: Buffer, dtype: np.dtype, weights: Buffer, channel: Index, count: int) -> Expr:
        dot, lanes, groups = self.dot, self.isa.lanes, ceil_div(self.loader.taps, self.dot.depth)
        width = lanes * dot.depth  # channels in one register of a tap

        def add_group(group: Index, totals: list[Expr]) -> list[Expr]:
            numbers = (minimum(group * dot.depth + tap, self.loader.taps - 1) for tap in range(dot.depth))
            taps, woven = [Buffer.at(table[number], dtype) + channel for number in numbers], []
            for at in range(0, count, width):
                woven += _woven(
                    [as_type(tap.load_padded(at, min(count - at, width), width), dot.row_type) for tap in taps]
                )
            own = weights + (channel * groups + group * _VECTORS * lanes) * dot.depth
            added = [
                dot.multiply(self.isa, total, x, own.load(number * width, width).astype(dot.weight_type))
                for number, (total, x) in enumerate(zip(totals, woven, strict=False))
            ]
            return added + totals[len(added) :]

        totals = [constant(0, dot.accumulator, lanes)] * _VECTORS
        if groups > _UNROLLED:
            totals = fold(0, groups, 1, totals, add_group)
        else:
            for group in range(groups):
                totals = add_group(group, totals)
        return joined(totals).shuffle(np.argsort(_order(self.isa, dot))[:count].tolist())

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        (source, weights, *rest), [result], channels = inputs, outputs, self.loader.channels
        run_time, extras = split_operands(self.steps, rest)
        table, padding = scratch.view(np.int64), (scratch + self._table_bytes).view(source.dtype)
        self.loader.write(padding, channels, None, self.zero_point)
        with for_(*share(product(result.shape[:-1]))) as row:
            of_row = row_parameters(run_time, result, row)
            if run_time and self.loader.pads:
                self.loader.write(padding, channels, None, of_row[ADD_ROW_ZERO_POINTS])
            self.loader.point(source, result, row, 0, table, padding)

            def run(channel: Index, count: int) -> None:
                totals = self._accumulate(table, source.dtype, weights, channel, count)
                store_results(self.isa, totals, self.steps, extras, result, row, channel, of_row)

            in_chunks(channels, _VECTORS * self.isa.lanes, run)
