"""From logits to the next token."""

import math
from numbers import Integral

import numpy as np

from qpipe_dialect.errors import Error

_NUMBERS = (int, float, np.number)


class Sampler:
    """The temperature applies first, then `top_k`, and then `top_p` to what is left."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBERS) and 0 <= temperature < math.inf):
            raise Error(f"The temperature must be 0 or more, not {temperature!r}.")
        if not (isinstance(top_p, _NUMBERS) and 0 < top_p <= 1):
            raise Error(f"top_p must be over 0 and at most 1, not {top_p!r}.")
        for name, number in ("top_k", top_k), ("The seed", seed):
            if number is not None and not (isinstance(number, Integral) and number >= 0):
                raise Error(f"{name} must be a whole number of 0 or more, not {number!r}.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise Error(
                "The model's logits are not finite. If its keys or values overflow float16, compile it with a float32 "
                "cache."
            )
        if not self._temperature:
            return best
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            weights[weights < falling[np.searchsorted(totals, self._top_p * totals[-1])]] = 0
        return int(self._random.choice(tokens, p=weights / weights.sum()))
