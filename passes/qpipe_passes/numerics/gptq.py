"""Rounding that keeps a layer's results close, rather than its weights (GPTQ; Frantar et al. 2022).

Weights are rounded one place of the sum at a time, and those not yet rounded make up for the error so far. With the
Hessian H = L' D L, where L is lower triangular with a unit diagonal, an error e in the weights costs
sum(D * (L e)**2). So each weight is rounded after the earlier terms of its row of L e are added to it, and no inverse
is needed. All of it is float64, so that the order in which a BLAS adds does not change a code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.blocks import spread
from qpipe_passes.numerics.affine import Codes
from qpipe_passes.numerics.hessians import Hessian

_RUN = 64  # places whose earlier errors are gathered in one matrix product
_DAMPING, _DAMPING_OF_FEW_ROWS, _DAMPING_OF_MEAN = 0.01, 0.1, 0.1

Rounder = Callable[[int, np.ndarray], np.ndarray]  # from a place and its values, as [group, row], to rounded ones


@dataclass(frozen=True)
class Layout:
    """Views a weight as [group, depth, row]. It is summed over the last `summed` of the axes in `order`."""

    order: tuple[int, ...]
    summed: int = 1
    groups: int = 1

    def depth(self, shape: Sequence[int]) -> int:
        return int(np.prod([shape[axis] for axis in self.order[-self.summed :]]))

    def arrange(self, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        moved = np.broadcast_to(values, shape).transpose(self.order)
        return np.ascontiguousarray(moved.reshape(self.groups, -1, self.depth(shape)).swapaxes(1, 2))

    def restore(self, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        moved = matrix.swapaxes(1, 2).reshape([shape[axis] for axis in self.order])
        return np.ascontiguousarray(moved.transpose(np.argsort(self.order)))


def _factor(sums: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of the places, L and D. The strongest inputs come first, while most is left to make up for them."""
    depth, powers = sums.shape[-1], np.einsum("gii->gi", sums).astype(np.float64)
    backwards = powers.sum(0).argsort(kind="stable")
    damped = sums.take(backwards, 1).take(backwards, 2).astype(np.float64)
    # Few rows show correlations that are only chance, so they are trusted less.
    damping, means = _DAMPING + _DAMPING_OF_FEW_ROWS * depth / rows, powers.mean(1, keepdims=True)
    np.einsum("gii->gi", damped)[:] += damping * (powers[:, backwards] + _DAMPING_OF_MEAN * means) + (means == 0)
    factor = np.linalg.cholesky(damped, upper=True)[:, ::-1, ::-1]
    del damped
    roots = np.einsum("gii->gi", factor).copy()
    return backwards[::-1], factor / roots[..., None], roots**2


def share_left(hessian: Hessian) -> float:
    """What GPTQ leaves of the error that rounding to the nearest values gives a layer's results."""
    left = sum(float(_factor(sums, hessian.rows)[2].sum()) for sums in hessian.sums)
    return min(1.0, left / sum(float(np.einsum("gii->", sums)) for sums in hessian.sums))


class Feedback:
    """Rounds one weight, given its Hessian."""

    def __init__(self, weight_shape: Sequence[int], layout: Layout, hessian: Hessian) -> None:
        self.shape, self.layout, self._factors = tuple(weight_shape), layout, []
        self._costs = np.empty((layout.groups, layout.depth(weight_shape), 1))
        for part, sums in hessian.parts():
            order, lower, costs = _factor(sums, hessian.rows)
            self._factors.append((part.start + order, lower))
            self._costs[:, part.start + order, 0] = costs / hessian.rows

    def importance(self) -> np.ndarray:
        """What a squared rounding error costs at each weight, once later weights have made up for it. At most 1."""
        rows = int(np.prod(self.shape)) // self._costs.size
        costs = (self._costs / self._costs.max()).astype(np.float32)
        return self.layout.restore(np.broadcast_to(costs, (*costs.shape[:2], rows)), self.shape)

    def run(self, weight: np.ndarray, rounder: Rounder) -> None:
        """Hands each place to `rounder` once, with the errors so far made up for. It keeps the codes itself."""
        matrix = self.layout.arrange(weight, self.shape)
        for places, lower in self._factors:
            errors = matrix[:, places].astype(np.float64)  # the weights, until they are rounded
            for start in range(0, len(places), _RUN):
                run = slice(start, start + _RUN)
                wanted = errors[:, run] + lower[:, run, :start] @ errors[:, :start]
                for at, place in enumerate(places[run], start):
                    recent = lower[:, at, None, start:at] @ errors[:, start:at]
                    errors[:, at] -= rounder(place, wanted[:, at - start] + recent[:, 0])

    def codes(
        self,
        weight: np.ndarray,
        scale: np.ndarray,
        zero_point: np.ndarray,
        block: Sequence[int],
        codes: Codes,
        kept: np.ndarray | None,
    ) -> np.ndarray:
        steps, zeros = (
            self.layout.arrange(spread(each, self.shape, block), self.shape) for each in (scale, zero_point)
        )
        mask, result = None if kept is None else self.layout.arrange(kept, self.shape), np.empty_like(zeros)

        def rounder(place: int, values: np.ndarray) -> np.ndarray:
            step, zero = steps[:, place].astype(np.float64), zeros[:, place]
            values = values if mask is None else values * mask[:, place]
            result[:, place] = nearest = np.minimum(np.maximum(np.rint(values / step) + zero, codes.low), codes.high)
            return (nearest - zero) * step

        self.run(weight, rounder)
        return self.layout.restore(result, self.shape)

    def scaled_indices(
        self,
        weight: np.ndarray,
        scales: np.ndarray,
        table: np.ndarray,
        nearest: Callable[[np.ndarray], np.ndarray],
        kept: np.ndarray | None = None,
    ) -> np.ndarray:
        """Into one `table`, whose entries `scales` multiply. `nearest` gives the index of an entry."""
        steps = self.layout.arrange(scales, self.shape)
        mask, result = None if kept is None else self.layout.arrange(kept, self.shape), np.empty(steps.shape, np.uint8)

        def rounder(place: int, values: np.ndarray) -> np.ndarray:
            values = values if mask is None else values * mask[:, place]
            result[:, place] = found = nearest(values / steps[:, place])
            return table[found] * steps[:, place]

        self.run(weight, rounder)
        return self.layout.restore(result, self.shape)

    def indices(self, weight: np.ndarray, tables: np.ndarray, axis: int, kept: np.ndarray | None) -> np.ndarray:
        """`tables` is [vector of channels along `axis`, entry, channel]. What is not kept takes entry 0."""
        tables, channels, (vectors, _, length) = tables.astype(np.float64), self.shape[axis], tables.shape
        halves, numbers, by_channel = np.square(tables).sum(2) / 2, np.arange(vectors), tables.transpose(2, 0, 1).copy()
        filled = np.minimum(np.arange(vectors * length), channels - 1)  # the last channel fills a short last vector
        mask = None if kept is None else self.layout.arrange(kept, self.shape)
        result = self.layout.arrange(np.zeros((), np.uint8), self.shape).copy()

        def rounder(place: int, values: np.ndarray) -> np.ndarray:
            points, distances = values.reshape(-1, channels)[:, filled].reshape(-1, vectors, length), halves
            for channel, entries in enumerate(by_channel):
                distances = distances - points[..., channel, None] * entries
            nearest = distances.argmin(2)
            if mask is not None:
                nearest *= mask[:, place].reshape(nearest.shape)
            result[:, place] = nearest.repeat(length, 1)[:, :channels].reshape(values.shape)
            return tables[numbers, nearest].reshape(len(points), -1)[:, :channels].reshape(values.shape)

        self.run(weight, rounder)
        return self.layout.restore(result, self.shape).take(numbers * length, axis)
