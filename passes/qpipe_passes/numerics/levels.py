"""Blocks of weights as small integers, the levels, times a scale that is itself an int8 code of its channel's scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qpipe_dialect.records import MIN_SCALE

_SLAB = 1 << 16  # values that are worked on at once, so that they stay in cache
_BEND = {3: 0.3, 4: 0.35, 5: 0.3}  # by bits. Other widths gain less than a look-up costs
_REACH = 64  # of uneven levels: products of 7 bits with bytes cannot saturate AVX2's 16-bit sums
_STRETCHES = (-0.8, -0.4, 0, 0.4, 0.8)  # steps by which a block's peak may pass the last level


@dataclass(frozen=True)
class Levels:
    """Integers around 0, with one more below it than above. Uneven ones lie on a cubic, densest at 0."""

    bits: int
    even: bool = False

    @property
    def is_even(self) -> bool:
        return self.even or self.bits not in _BEND

    @cached_property
    def values(self) -> np.ndarray:
        half = 2 ** (self.bits - 1)
        if self.is_even:
            return np.arange(-half, half).astype(np.int8)
        place, bend = np.arange(-half, half) / half, _BEND[self.bits]
        return np.rint(_REACH * place * (1 - bend + bend * place**2)).astype(np.int8)

    @cached_property
    def _nearest(self) -> np.ndarray:
        """For each half of an integer from the lowest level on: the middles between levels lie on that grid."""
        doubled = 2 * self.values.astype(np.int32)
        middles = (doubled[1:] + doubled[:-1]) // 2
        return np.searchsorted(middles, np.arange(doubled[0], doubled[-1]), "right").astype(np.uint8)

    @cached_property
    def noise(self) -> float:
        """The power of the errors on normally distributed values, as a share of theirs."""
        values = np.random.default_rng(0).standard_normal((256, 32), np.float32)
        scales = np.multiply(*self.scales(values, 32))
        return float(np.square(self.values[self.indices(values / scales)] * scales - values).mean())

    def _look_up(self, table: np.ndarray, values: np.ndarray) -> np.ndarray:
        return table.take((2 * values - 2.0 * int(self.values[0])).astype(np.intp), mode="clip")

    def indices(self, values: np.ndarray) -> np.ndarray:
        """Of the nearest level."""
        slabs = np.array_split(values, -(-values.size // _SLAB)) if values.size > _SLAB else [values]
        return np.concatenate([self._look_up(self._nearest, slab) for slab in slabs])

    def _fitted(self, blocks: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """The best of a few scales for each row. Its sign puts the longer side of the levels at the peak."""
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
        unit = blocks / np.where(np.abs(peaks) > MIN_SCALE, peaks, np.inf)
        lowest, step = float(self.values[0]), float(self.values[1]) - float(self.values[0])
        rounded, weighted = self.values[self._nearest].astype(np.float32), unit * importance
        total, scales, errors = np.einsum("bi,bi->b", weighted, unit, dtype=np.float64), [], []
        for stretch in _STRETCHES:
            levels = self._look_up(rounded, unit * np.float32(lowest - stretch * step))
            along, norm = np.einsum("bi,bi->b", weighted, levels), np.einsum("bi,bi,bi->b", importance, levels, levels)
            scales.append(along / np.maximum(norm, np.float32(MIN_SCALE)))
            errors.append(total - along * scales[-1].astype(np.float64))
        return np.choose(np.argmin(errors, 0), scales) * peaks[:, 0]

    def scales(
        self, matrix: np.ndarray, run: int, importance: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For [channel, depth] in blocks of `run`: int8 [channel, block], never 0, and float32 [channel, 1]."""
        importance = np.broadcast_to(np.float32(1) if importance is None else importance, matrix.shape)
        rows, padding, parts = max(1, _SLAB // matrix.shape[1]), ((0, 0), (0, -matrix.shape[1] % run)), []
        for start in range(0, len(matrix), rows):
            slabs = (np.pad(each[start : start + rows], padding).reshape(-1, run) for each in (matrix, importance))
            parts.append(self._fitted(*slabs))
        exact = np.concatenate(parts).reshape(len(matrix), -1)
        of_channel = np.maximum(np.abs(exact).max(1, keepdims=True) / 127, np.float32(MIN_SCALE))
        sizes = np.abs(exact) / of_channel
        # At many bits, a scale that is a little too small clips the peak by more than a step.
        sizes = np.ceil(sizes - 1e-3) if self.bits > 5 else np.rint(sizes)
        return np.copysign(sizes.clip(1, 127), exact).astype(np.int8), of_channel
