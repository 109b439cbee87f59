"""This machine's processor: its features and its cores."""

import functools
import math
import numbers
import os
import platform
import subprocess
from pathlib import Path

import iree._runtime_libs

# IREE's task executor has room for no more workers.
from qpipe_dialect.errors import Error

MAX_THREADS = 64


def runtime_tool(name: str) -> Path:
    return Path(iree._runtime_libs.__path__[0]) / name


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def host_features() -> frozenset[str]:
    listing = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout
    features = {row[0] for row in map(str.split, listing.splitlines()) if row[1:] == ["1"]}
    linux = Path("/proc/cpuinfo")  # IREE's runtime does not know AVX-VNNI
    if "avx2" in features and linux.exists() and "avx_vnni" in linux.read_text().split():
        features.add("avxvnni")
    return frozenset(features)


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    cores = min(physical_cores(), MAX_THREADS)
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No such file, or the quota is "max".
        return cores


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """Two threads of one core share its multipliers, so they count as one."""
    cpus = allowed_cpus()
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    except OSError:
        return len(cpus)


def check_threads(threads: int | None) -> int:
    """By default, one for each usable core."""
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= threads <= MAX_THREADS):
        raise Error(f"The number of threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
    return usable_cores() if threads is None else int(threads)
