"""IREE devices: a CPU with threads of its own, or a GPU."""

import math
import os
import threading
from pathlib import Path

import iree.runtime as rt

from pyqpipe import hardware

# IREE's task executor has room for no more workers.
MAX_THREADS = 64

# The thread count reaches IREE through flags, which the whole process shares.
_flags_lock = threading.Lock()


def cpu_device(threads: int) -> rt.HalDevice:
    """A device that runs on the caller's thread if `threads` is 1, and otherwise on that many workers."""
    if threads == 1:
        driver = rt._binding.create_hal_driver("local-sync")
    else:
        # A plain count leaves the workers to the scheduler, which is best among other sessions, but lets them
        # escape the process's affinity mask. A maximum pins them inside it.
        pin = len(_allowed_cpus()) < (os.cpu_count() or 1) and threads <= _physical_cores()
        with _flags_lock:
            rt.flags.parse_flags(
                f"--task_topology_group_count={0 if pin else threads}", f"--task_topology_max_group_count={threads}"
            )
            driver = rt._binding.create_hal_driver("local-task")
    # Without the cache, every call allocates its scratch memory anew, and a large block is page-faulted in anew.
    return driver.create_default_device(allocators=["caching"])


def gpu_device(api: str) -> rt.HalDevice:
    return rt.get_driver(api).create_device(hardware.gpu(api))


def copy_to_host(device: rt.HalDevice, view: rt.HalBufferView) -> rt.HalBuffer:
    """Goes through a staging buffer. IREE's `to_host` imports a pointer, which some Vulkan drivers refuse."""
    staging = device.allocator.allocate_buffer(
        memory_type=int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
        allowed_usage=int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
        allocation_size=view.get_buffer().byte_length(),
    )
    timeline = device.create_semaphore(0)
    ready, done = (rt.HalFence.create_at(timeline, point) for point in (0, 1))
    device.queue_copy(view.get_buffer(), staging, wait_semaphores=ready, signal_semaphores=done)
    done.wait()
    return staging


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    cores = min(_physical_cores(), MAX_THREADS)
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No such file, or the quota is "max".
        return cores


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _physical_cores() -> int:
    """Two threads of one core share its multipliers, so they count as one."""
    cpus = _allowed_cpus()
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    except OSError:
        return len(cpus)
