"""Fake quantizations that share their parameters, and the parameters that the statistics give them."""

from collections.abc import Mapping
from dataclasses import dataclass

from qpipe_dialect.records import Quantization
from qpipe_passes.numerics import observers
from qpipe_passes.numerics.affine import Codes, activation_parameters
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.plan.options import ActivationOptions

_SPARE_RANGE = 4  # 16-bit codes spend two bits on inputs that are unlike the samples


def codes_for(options: ActivationOptions) -> Codes:
    return Codes(options.bits, options.symmetric if options.signed is None else options.signed, options.symmetric)


def observe(statistics: Statistics, options: ActivationOptions) -> tuple[float, float]:
    """An equalized tensor has no histogram: the observer has had its say on the tensor before it."""
    codes = codes_for(options)
    if options.bits > 8:
        return _SPARE_RANGE * statistics.low, _SPARE_RANGE * statistics.high
    match options.observer if statistics.counts.any() else "minmax":
        case "percentile":
            return observers.percentile(statistics, options.percentile)
        case "entropy":
            return observers.entropy(statistics, codes)
        case "mse":
            return observers.mse(statistics, codes)
    return observers.minmax(statistics)


@dataclass(eq=False)
class Share:
    """A group while it is planned: a node of a union-find forest. Its codes must cover the ranges of its `tensors`."""

    tensors: list[str]
    options: ActivationOptions
    parent: "Share | None" = None

    @property
    def root(self) -> "Share":
        share = self
        while share.parent:
            share = share.parent
        return share

    def join(self, other: "Share") -> None:
        if self.root is not other.root:
            large, small = sorted((self.root, other.root), key=lambda share: -len(share.tensors))
            large.tensors += small.tensors
            small.parent = large

    def quantization(self, statistics: Mapping[str, Statistics]) -> Quantization:
        lows, highs = zip(*(observe(statistics[name], self.options) for name in self.root.tensors), strict=True)
        return activation_parameters(min(lows), max(highs), codes_for(self.options))
