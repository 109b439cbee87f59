"""What every lowering of causal attention agrees on: how keys and values are rounded for the cache."""

import numpy as np

from qpipe_passes.lower.expr import Expr, maximum

BLOCK = 128  # a cache's capacity is a multiple of so many tokens
_TINY = 1e-30


def scale_for(largest: Expr) -> Expr:
    """Of the int8 codes of one head of one token, from the largest magnitude in it."""
    return maximum(_TINY, largest) * (1 / 127)


def codes_of(values: Expr, scale: Expr) -> Expr:
    return (values * (1.0 / scale) + 0.5).floor().astype(np.int32).astype(np.int8)
