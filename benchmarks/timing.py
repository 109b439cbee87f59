"""Measures time and memory on a machine that is never quite idle."""

import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def interleaved_medians(calls: Mapping[str, Callable[[], object]], rounds: int, burst: int = 3) -> dict[str, float]:
    """The median seconds of each call.

    The calls take turns, so that a change in the machine's speed reaches all of them. Each turn opens with a call
    that is not timed, which refills the caches that the others have used.
    """
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            call = calls[name]
            call()
            for _ in range(burst):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def cpu_seconds() -> float:
    """Of this process, and of the children that have ended."""
    return sum(os.times()[:4])


def measure_command(command: Sequence[str | Path]) -> tuple[float, int]:
    """Run a command. Return its seconds, and the peak of the summed resident bytes of it and its descendants."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command) as root:
        while root.poll() is None:
            resident = 0
            with suppress(psutil.NoSuchProcess):
                for process in root, *root.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        resident += process.memory_info().rss
            peak = max(peak, resident)
            time.sleep(0.02)
    if root.returncode:
        raise subprocess.CalledProcessError(root.returncode, " ".join(map(str, command)))
    return time.perf_counter() - start, peak


def processor() -> tuple[str, set[str]]:
    """The processor's name, and its features where the system lists them."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # Virtual machines often leave the generation out of the name.
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return name, set(fields.get("flags", fields.get("Features", "")).split())
