"""Rotary positions: the angle by which each pair of features turns from one token to the next."""

import math
from collections.abc import Callable

import numpy as np

from pyqpipe.loading.checkpoints.settings import Settings

Rope = tuple[np.ndarray, float]  # the frequencies, and a factor on their cosines and sines


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """Each is slowed by the factor, but for its share that is `kept`."""
    kept = kept.clip(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3(rope: Settings, frequencies: np.ndarray, _: float, trained: int) -> Rope:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refusal("high_freq_factor", "It must exceed low_freq_factor.")
    turns = trained * frequencies / (2 * math.pi)
    return _blend(frequencies, rope.number("factor"), (turns - low) / (high - low)), 1


def _yarn(rope: Settings, frequencies: np.ndarray, base: float, trained: int) -> Rope:
    rope.only(mscale=None, mscale_all_dim=None)
    factor, pairs = rope.number("factor"), len(frequencies)
    first, last = (  # the pairs that make so many turns in the trained length
        pairs * math.log(trained / (2 * math.pi * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / (last - first or 0.001)
    return _blend(frequencies, factor, kept), rope.number("attention_factor", 1 + math.log(max(factor, 1)) / 10)


_KINDS: dict[str, Callable[[Settings, np.ndarray, float, int], Rope]] = {
    "default": lambda rope, frequencies, *_: (frequencies, 1),
    "linear": lambda rope, frequencies, *_: (frequencies / rope.number("factor"), 1),
    "llama3": _llama3,
    "yarn": _yarn,
}


def read_rope(config: Settings, features: int, longest: int) -> Rope:
    """Older files have `rope_scaling` and `rope_theta`, and newer ones both in `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(fields := config.get(key) or {}, dict):
        raise config.refusal(key, "It must hold named settings.")
    rope = Settings(fields, f"{key}.")
    for each in (config, rope):
        each.only(partial_rotary_factor=1, rope_interleaved=False)
    kind = rope.choice("rope_type", _KINDS) if "rope_type" in fields else rope.choice("type", _KINDS, "default")
    base = rope.number("rope_theta", config.number("rope_theta", 10000))
    trained = config.count("original_max_position_embeddings", rope.count("original_max_position_embeddings", longest))
    frequencies, factor = _KINDS[kind](rope, base ** -(np.arange(0, features, 2) / features), base, trained)
    for name in sorted({*rope.unread()} - {"type"}):
        raise rope.refusal(name, "Give a checkpoint without it.")
    return frequencies.astype(np.float32), factor
