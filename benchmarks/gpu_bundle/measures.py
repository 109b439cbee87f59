"""How close a result is, and how long a call takes."""

import statistics
import time
from collections.abc import Callable

import numpy as np

_BUCKETS = 251
_SECONDS, _CALLS = 1.0, 500  # timing ends at either


def snr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Of the worst sample, in dB, so that one wrong row in many shows."""
    if actual.shape != expected.shape:
        return -200.0
    actual, expected = (each.astype(np.float64).reshape(len(each), -1) for each in (actual, expected))
    noise = np.nan_to_num(np.square(actual - expected).sum(1), nan=np.inf)
    ratios = np.divide(np.square(expected).sum(1), noise, out=np.full(len(noise), np.inf), where=noise > 0)
    return float(10 * np.log10(np.clip(ratios.min(), 1e-20, 1e20)))


def sketch(tensor: np.ndarray, batch: int, middle: float) -> np.ndarray:
    """A few sums of each sample, with random signs. Two sketches have about the ratio that their tensors have."""
    rows = np.nan_to_num(tensor.reshape(batch, -1).astype(np.float32)).clip(-1e9, 1e9) - np.float32(middle)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _BUCKETS)))
    rows *= np.random.RandomState(0).randint(0, 2, rows.shape[1], np.int8) * 2 - 1
    return rows.reshape(batch, -1, _BUCKETS).sum(1, np.float64).astype(np.float32)


def milliseconds(call: Callable[[], object]) -> float:
    """The median by the wall clock, of a call that has run before."""
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < _CALLS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def timed_if_right(call: Callable[[], object], closeness: Callable[[], float], least: float) -> dict[str, object]:
    found, time = closeness(), None
    if found >= least:
        time = milliseconds(call)
        found = min(found, closeness())  # a race may show only once the GPU is busy
    detail = f"{found:.1f} dB, and {least:.1f} are needed"
    return (
        {"result": "right", "detail": detail, "ms": time} if found >= least else {"result": "WRONG", "detail": detail}
    )
