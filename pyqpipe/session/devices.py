"""IREE devices: a CPU with threads of its own, or a GPU."""

import functools
import math
import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike

from pyqpipe.session import cuda_driver, hardware

# IREE's task executor has room for no more workers.
MAX_THREADS = 64

# The thread count reaches IREE through flags, which the whole process shares.
_flags_lock = threading.Lock()

_gpus: "weakref.WeakValueDictionary[tuple[str, int], Device]" = weakref.WeakValueDictionary()
_gpus_lock = threading.Lock()

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_STAGING_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)
_ALWAYS = nullcontext()

_element_type = functools.cache(rt.array_interop.map_dtype_to_element_type)


class Device:
    """An IREE device, and copies to and from it."""

    def __init__(self, api: str, hal: rt.HalDevice) -> None:
        self.api, self.hal, self.allocator = api, hal, hal.allocator
        self._cuda = cuda_driver.Context() if api == "cuda" else None
        self.number = self._cuda.device_number if self._cuda else 0

    def current(self) -> AbstractContextManager[None]:
        """Lets this thread use the device."""
        return self._cuda.current() if self._cuda else _ALWAYS

    def wait_for_others(self) -> None:
        """Waits for the work that other libraries have started on the device."""
        if self._cuda:
            self._cuda.synchronize()

    def upload(self, array: np.ndarray) -> rt.HalBufferView:
        with self.current():
            return self.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self.hal, array, _element_type(array.dtype))

    def _copied(self, view: rt.HalBufferView, memory: int, usage: int) -> rt.HalBuffer:
        with self.current():
            target = self.allocator.allocate_buffer(memory, usage, view.get_buffer().byte_length())
            timeline = self.hal.create_semaphore(0)
            ready, done = (rt.HalFence.create_at(timeline, point) for point in (0, 1))
            self.hal.queue_copy(view.get_buffer(), target, wait_semaphores=ready, signal_semaphores=done)
            done.wait()
        return target

    def copy(self, view: rt.HalBufferView) -> rt.HalBufferView:
        return rt.HalBufferView(self._copied(view, _MEMORY, _USAGE), view.shape, view.element_type)

    def download(self, view: rt.HalBufferView, dtype: DTypeLike) -> np.ndarray:
        """A copy, since a mapping dies with the device. IREE's integers have no sign, and `dtype` restores it."""
        shape = view.shape
        if 0 in shape:
            return np.empty(shape, dtype)
        # IREE's own `to_host` imports a pointer, which some Vulkan drivers refuse.
        memory = view if self.api == "cpu" else self._copied(view, _STAGING_MEMORY, _STAGING_USAGE)
        return memory.map().asarray(shape, rt.HalElementType.map_to_dtype(view.element_type)).astype(dtype)


def cpu_device(threads: int) -> Device:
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
    return Device("cpu", driver.create_default_device(allocators=["caching"]))


def gpu_device(api: str) -> Device:
    """Sessions share it, so that arrays can pass from one to another."""
    with _gpus_lock:
        if (device := _gpus.get((api, os.getpid()))) is None:
            device = _gpus[api, os.getpid()] = Device(api, rt.get_driver(api).create_device(hardware.gpu(api)))
        return device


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
