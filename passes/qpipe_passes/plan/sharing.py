"""Roundings that share their parameters, and the parameters that the statistics give them."""

from collections.abc import Mapping
from dataclasses import dataclass

from qpipe_dialect.records import Quantization
from qpipe_passes.numerics import observers
from qpipe_passes.numerics.affine import Codes, activation_parameters
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.plan.options import ActivationOptions


def _observe(statistics: Statistics, options: ActivationOptions, codes: Codes) -> tuple[float, float]:
    match options.observer:
        case "minmax":
            return observers.minmax(statistics)
        case "percentile":
            return observers.percentile(statistics, options.percentile)
        case "entropy":
            return observers.entropy(statistics, codes)
        case "mse":
            return observers.mse(statistics, codes)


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
        options = self.options
        codes = Codes(8, options.symmetric if options.signed is None else options.signed, options.symmetric)
        lows, highs = zip(*(_observe(statistics[name], options, codes) for name in self.root.tensors), strict=True)
        return activation_parameters(min(lows), max(highs), codes)
