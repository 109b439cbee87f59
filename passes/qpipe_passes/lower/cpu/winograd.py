"""3 x 3 convolutions of bytes by Winograd's F(4x4, 3x3), which takes a quarter of the multiplies. It is exact.

A patch of 6 x 6 inputs gives 4 x 4 results. Patches and weights are transformed into 16 bits, and multiplied place by
place, summing over the channels. Transformed back, that is 576 times each result, modulo 2^32. Since 576 is 9 * 64, and
9 has an inverse modulo 2^32, a result of up to 26 bits comes back whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step, Window
from qpipe_passes.lower.contraction import Contraction
from qpipe_passes.lower.control import branch, for_, in_chunks
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.kernel import Kernel
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer, on_stack
from qpipe_passes.lower.cpu.panels import Panels, Tile
from qpipe_passes.lower.cpu.results import rows_at_once, store_rows
from qpipe_passes.lower.cpu.shares import slabs
from qpipe_passes.lower.expr import Expr, Index, ceil_div, minimum, product, ravel, round_up, unravel
from qpipe_passes.lower.matrices import Int8Weights, Weights
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor

_TAPS, _PATCH, _RESULTS = 3, 6, 4  # along one axis
_PLACES = _PATCH * _PATCH
_LARGEST = 1 << 25
_INVERSE_OF_9 = pow(9, -1, 1 << 32)
_BLOCK_PATCHES = 56  # that share one transform of the weights
_MANY_THREADS = 32
_MOST_CHANNELS = 512  # or the transformed operands leave the cache
_FREE_LENGTH = 32  # what the estimate takes for a length that is not fixed


def _of_inputs(d: Sequence[Expr]) -> list[Expr]:
    """It grows numbers at most tenfold, so twice over a byte stays within 16 bits."""
    even, odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    outer, inner = d[4] - d[2], d[3] - d[1]
    twice = inner + inner
    ends = ((d[0] - d[2]) << 2) + outer, d[5] - d[3] - (inner << 2)
    return [ends[0], even + odd, even - odd, outer + twice, outer - twice, ends[1]]


def _of_weights(g: Sequence[Expr]) -> list[Expr]:
    """24 times Winograd's, but for two signs and a factor of 2 that `_of_sums` brings. They grow at most 12-fold."""
    last, twice = g[2] << 2, g[1] + g[1]
    ends, middle, skewed = (g[0] << 2) + last, twice + twice, g[0] + last
    return [g[0] * 6, ends + middle, ends - middle, skewed + twice, skewed - twice, g[2] * 12]


def _of_sums(m: Sequence[Expr]) -> list[Expr]:
    near, near_odd, far, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = (far_odd << 2) + m[5]
    return [m[0] - near + far, far_odd + far_odd - near_odd, (far << 2) - near, last + last - near_odd]


def _both_ways(transform: Callable[[Sequence[Expr]], list[Expr]], size: int, at: Callable[[int], Expr]) -> list[Expr]:
    """Of a square whose elements `at` gives, row by row."""
    columns = [transform([at(row * size + column) for row in range(size)]) for column in range(size)]
    return [each for row in zip(*columns, strict=True) for each in transform(row)]


@dataclass(frozen=True)
class WinogradKernel(Kernel):
    """Its inputs are the source, the weights and the extras. A row of its tiles is a patch.

    The weights stay bytes in the file, and each panel is transformed as it is needed.
    """

    name = "winograd"

    before: tuple[int, ...]
    panels: Panels  # of one place
    tile_rows: int
    tiles: int  # in a block
    zero_point: int
    steps: tuple[Step, ...]

    @property
    def _channels(self) -> int:
        return 2 * self.panels.steps

    @property
    def _patch_words(self) -> int:
        """With a line to spare, or the rows of a tile would meet in a few sets of the cache."""
        return round_up(_PLACES * self._channels, CACHE_LINE) + CACHE_LINE // 2

    @property
    def _place_words(self) -> int:
        return self._channels * self.panels.width + CACHE_LINE // 2

    @property
    def _parts(self) -> list[int]:
        """The 16-bit words in scratch memory: of a block of patches, a panel, a tile's sums and a row of padding."""
        sums = 2 * self.tile_rows * _PLACES * self.panels.width
        return [self.tiles * self.tile_rows * self._patch_words, _PLACES * self._place_words, sums, self._channels]

    @property
    def scratch(self) -> int:
        return 2 * sum(self._parts)

    def _transform_patch(self, table: Buffer, dtype: np.dtype, target: Buffer) -> None:
        def run(channel: Index, count: int) -> None:
            def pixel(place: int) -> Expr:
                return Buffer.at(table[place], dtype).load(channel, count).astype(np.int16)

            own = target + channel
            for place, words in enumerate(_both_ways(_of_inputs, _PATCH, pixel)):
                own[place * self._channels] = words

        in_chunks(self._channels, 2 * self.isa.lanes, run)

    def _transform_panel(self, packed: Buffer, target: Buffer) -> None:
        count, length = 2 * self.isa.lanes, self._channels * self.panels.width
        with for_(0, length, count) as at:
            taps, own = packed + at * _TAPS**2, target + at
            for line in range(0, count * _TAPS**2, CACHE_LINE):
                taps.prefetch(line + 4096)
            found = _both_ways(_of_weights, _TAPS, lambda tap: taps.load(tap * count, count).astype(np.int16))
            for place, words in enumerate(found):
                own[place * self._place_words] = words

    def _multiply(self, patches: Buffer, panel: Buffer, sums: Buffer) -> None:
        """The sums lie as [patch, vector, place]."""
        with for_(0, _PLACES) as place:
            first, own = patches + place * self._channels, sums + place * self.isa.lanes
            tile = Tile(self.tile_rows, 1, lambda _: [first + row * self._patch_words for row in range(self.tile_rows)])
            for number, total in enumerate(self.panels.multiply(panel + place * self._place_words, tile, None, 0)):
                own[number * _PLACES * self.isa.lanes] = total

    def _transform_sums(self, sums: Buffer, totals: Buffer) -> None:
        """The totals lie as [pixel, column]."""
        lanes = self.isa.lanes
        with for_(0, self.panels.width, lanes) as column:
            own, target = sums + column * _PLACES, totals + column
            for pixel, total in enumerate(_both_ways(_of_sums, _PATCH, lambda place: own.load(place * lanes, lanes))):
                target[pixel * self.panels.width] = total * _INVERSE_OF_9 >> 6

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        (source, weights, *extras), [result], width = inputs, outputs, self.panels.width
        patches, panel_words, sums, padding = (
            scratch.view(np.int16) + sum(self._parts[:number]) for number in range(len(self._parts))
        )
        sums, padding = sums.view(np.int32), padding.view(source.dtype)
        table, totals = on_stack(_PLACES, np.int64), on_stack(_RESULTS**2 * width, np.int32)
        grid = (result.shape[0], *(ceil_div(length, _RESULTS) for length in result.shape[1:3]))
        count, columns = product(grid), product(result.shape[3:])
        panels, rest = ceil_div(columns, width), columns % width
        window = Window((_PATCH,) * 2, (_RESULTS,) * 2, (1, 1), self.before, (_PATCH,) * 2)
        loader = Loader(window, 1, _PLACES * self._channels, 4 * self.isa.lanes)
        loader.write(padding, self._channels, None, self.zero_point)

        def store(patch: Expr, panel: Expr, lanes: int) -> None:
            batch, *place = unravel(patch, grid)
            top, left = (at * _RESULTS for at in place)
            together, last = rows_at_once(self.isa, lanes), minimum(result.shape[2] - left, _RESULTS) - 1
            with for_(0, minimum(result.shape[1] - top, _RESULTS)) as down, for_(0, last + 1, together) as across:
                own, corner = [minimum(across + at, last) for at in range(together)], (batch, top + down, left)
                values = [totals.load((down * _RESULTS + at) * width, lanes) for at in own]
                rows = [ravel(corner, result.shape[:3]) + at for at in own]
                store_rows(self.isa, values, self.steps, extras, result, rows, panel * width, [{}] * together)

        with slabs(ceil_div(count, self.tile_rows), self.tiles, 1, panels) as slab:
            first, (start, stop) = slab.first * self.tile_rows, slab.needed
            # The rest of a short last tile is multiplied as it happens to be, and dropped.
            with for_(start * self.tile_rows, minimum(stop * self.tile_rows, count - first)) as row:
                loader.point(source, Buffer(result.pointer, result.dtype, (*grid, 1)), first + row, 0, table, padding)
                self._transform_patch(table, source.dtype, patches + row * self._patch_words)
            with slab.panels() as (panel, tiles):
                self._transform_panel(weights + panel * (_TAPS**2 * self._channels * width), panel_words)
                with for_(*tiles) as tile:
                    top = tile * self.tile_rows
                    self._multiply(patches + top * self._patch_words, panel_words, sums)
                    with for_(0, minimum(count - first - top, self.tile_rows)) as row:
                        self._transform_sums(sums + row * (_PLACES * width), totals)
                        patch, is_whole = first + top + row, not rest or (panels > 1 and panel < panels - 1)
                        branch(is_whole, lambda: store(patch, panel, width), lambda: store(patch, panel, rest))


def _packed(panels: Panels, codes: np.ndarray) -> np.ndarray:
    """From [column, tap, channel] to [panel, step, vector, tap, lane, 2]."""
    by_tap = panels.pack(codes.transpose(1, 0, 2)).reshape(_TAPS**2, -1, 2 * panels.isa.lanes)
    return by_tap.transpose(1, 0, 2).reshape(-1)


def _pays(isa: Isa, shape: Sequence[Index], channels: int) -> bool:
    """Both sides count dot products of bytes. The weights of the transforms were fitted to measurements."""
    batch, *lengths = (size if isinstance(size, int) else _FREE_LENGTH for size in shape[:3])
    batch = batch if isinstance(shape[0], int) else 1
    patches = batch * math.prod(ceil_div(length, _RESULTS) for length in lengths)
    vectors = ceil_div(shape[3], isa.lanes)
    direct = batch * math.prod(lengths) * vectors * _TAPS**2 * channels / 4
    products = vectors * channels / 2 * (patches * _PLACES + 130 * ceil_div(patches, _BLOCK_PATCHES))
    transforms = patches * (300 * ceil_div(channels, 2 * isa.lanes) + 200 * vectors)
    # Where bytes take five instructions for two steps, words take four.
    return (products + transforms) * (0.72 if isa.dot.saturates else 1) < 0.9 * direct


def lower_winograd(lowering: Lowering, isa: Isa, contraction: Contraction, weights: Weights) -> list[Tensor]:
    """Gives nothing if the direct kernel should serve."""
    window, channels, shape = contraction.window, contraction.channels, contraction.shape
    if not window or (window.sizes, window.strides, window.dilations) != ((_TAPS,) * 2, (1, 1), (1, 1)):
        return []
    if isa.word_dot is None or contraction.groups > 1 or contraction.run_time or contraction.source.dtype.itemsize > 1:
        return []
    if not isinstance(weights, Int8Weights) or not weights.is_stored_plainly or weights.shifts is not None:
        return []
    if channels % 2 or channels > _MOST_CHANNELS or not _pays(isa, shape, channels):
        return []
    codes = weights.numbers.reshape(contraction.columns, _TAPS**2, channels)
    one_sign = max(np.abs(part.sum((1, 2))).max() for part in (np.maximum(codes, 0), np.minimum(codes, 0)))
    if 255 * one_sign >= _LARGEST:
        return []
    patches = product([shape[0], *(ceil_div(length, _RESULTS) for length in shape[1:3])])
    for vectors in (2, 1):  # they are about as fast, and a small layer needs narrow panels to serve many threads
        panels = Panels(isa, isa.word_dot, vectors, channels // 2)
        height = tiling.tile_rows(isa, panels.dot, vectors, patches)
        units = ceil_div(patches, height) * ceil_div(contraction.columns, panels.width)
        if contraction.columns > isa.lanes and (isinstance(units, Expr) or units >= _MANY_THREADS):
            break
    tiles = tiling.even_blocks(patches, height, _BLOCK_PATCHES)
    zero_point = contraction.zero_point(np.int16)
    steps, extras = weights.epilogue(contraction, zero_point)
    kernel = WinogradKernel(isa, window.before, panels, height, tiles, zero_point, steps)
    inputs = [contraction.source, lowering.parameter(_packed(panels, codes)), *extras]
    work = product(shape) * contraction.depth // 2
    return kernel.launch(lowering, inputs, [(shape, contraction.dtype)], work=work, scratch=kernel.scratch)
