"""Scales, zero points and codes of affine quantization."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qpipe_dialect.blocks import reduce_blocks, spread
from qpipe_dialect.records import MIN_SCALE, Quantization

_SLAB = 1 << 20  # elements that are worked on at once, to keep float64 copies small
_CLIPPINGS = 10  # how many ranges are tried for each scale
_MOST_CLIPPED = {2: 0.75, 4: 0.55}  # by bits, the share of a range that may be cut off. At 8 that gains nothing


@dataclass(frozen=True)
class Codes:
    """A range of integer codes. A symmetric range drops one code, to have as many above its middle as below."""

    bits: int = 8
    signed: bool = True
    symmetric: bool = True

    @property
    def low(self) -> int:
        return -(2 ** (self.bits - 1)) + self.symmetric if self.signed else 0

    @property
    def high(self) -> int:
        return 2 ** (self.bits - 1) - 1 if self.signed else 2**self.bits - 1 - self.symmetric

    @property
    def dtype(self) -> str:
        return f"{'' if self.signed else 'u'}int{max(self.bits, 8)}"


def parameters(
    low: ArrayLike, high: ArrayLike, codes: Codes, scale_type: DTypeLike = np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and zero point that cover each range, which is stretched to hold 0."""
    low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
    if codes.symmetric:
        high = np.maximum(-low, high)
        low = -high
    exact = (high - low) / (codes.high - codes.low)
    floor = max(float(np.finfo(scale_type).smallest_subnormal), MIN_SCALE)
    scale = np.maximum(exact, floor).astype(scale_type)
    clips = scale.astype(np.float64) < exact * (1 - 2**-10)  # a tiny float16 scale has few digits
    scale = np.where(clips, np.nextafter(scale, np.array(np.inf, scale.dtype)), scale)
    if codes.symmetric:
        return scale, np.full(scale.shape, (codes.low + codes.high) // 2, codes.dtype)
    return scale, np.clip(np.rint(codes.low - low / scale), codes.low, codes.high).astype(codes.dtype)


def activation_parameters(low: float, high: float, codes: Codes) -> Quantization:
    scale, zero_point = parameters(low, high, codes)
    return Quantization(codes.dtype, float(scale), int(zero_point))


def encode(
    weight: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, block: Sequence[int], codes: Codes
) -> np.ndarray:
    """The nearest code of each value, by the scale as it is stored."""
    result = np.empty(weight.shape, codes.dtype)
    rows = max(1, _SLAB * len(weight) // weight.size)
    for start in range(0, len(weight), rows):
        slab = weight[start : start + rows]
        which = np.arange(start, start + len(slab)) // (block[0] or len(weight))
        step, zero = (spread(part[which], slab.shape, (1, *block[1:])) for part in (scale, zero_point))
        result[start : start + rows] = np.clip(np.rint(slab / step.astype(np.float64)) + zero, codes.low, codes.high)
    return result


def _clipped(
    weight: np.ndarray, block: Sequence[int], codes: Codes, importance: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each block's range that gives the least weighted error."""
    ratios, costs = 1 - _MOST_CLIPPED[codes.bits] * np.linspace(0, 1, _CLIPPINGS) ** 1.5, []
    unit = max(-low.min(), high.max(), MIN_SCALE)  # squares of the weights themselves could leave float32's range
    for ratio in ratios:
        scale, zero_point = parameters(low * ratio, high * ratio, codes)
        steps, zeros = weight / spread(scale, weight.shape, block), spread(zero_point, weight.shape, block)
        errors = np.clip(np.rint(steps) + zeros, codes.low, codes.high) - zeros - steps
        costs.append(reduce_blocks(np.add, errors * errors * importance, block) * np.square(scale / unit))
    best = ratios[np.argmin(costs, 0)]
    return low * best, high * best


def weight_parameters(
    weight: np.ndarray, block: Sequence[int], codes: Codes, importance: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points. With the `importance` of each value, ranges are clipped where that pays.

    Blocks have many scales, so theirs are float16 where that can hold them.
    """
    low, high = reduce_blocks(np.minimum, weight, block), reduce_blocks(np.maximum, weight, block)
    if importance is not None and codes.bits in _MOST_CLIPPED:
        low, high = _clipped(weight, block, codes, importance, low, high)
    scale, zero_point = parameters(low, high, codes)
    used = scale[(low != 0) | (high != 0)]
    if max(block) > 1 and used.size and used.max() < 2**15 and np.quantile(used, 0.01) > 2**-20:
        return parameters(low, high, codes, np.float16)
    return scale, zero_point


def quantize_weight(
    weight: np.ndarray, block: Sequence[int], codes: Codes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and zero points."""
    scale, zero_point = weight_parameters(weight, block, codes)
    return encode(weight, scale, zero_point, block, codes), scale, zero_point
