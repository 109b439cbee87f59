"""Times several calls against each other."""

import time
from collections.abc import Callable, Sequence

_ROUNDS = 5


def in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Taking turns lets a change in the machine's speed reach all alike. Each turn's first call refills the caches."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            call()
            end = time.perf_counter() + seconds / _ROUNDS / len(calls)
            while True:
                start = time.perf_counter()
                call()
                own.append((now := time.perf_counter()) - start)
                if now >= end:
                    break
    return times
