"""The CPU: each session has a device of its own, with its own threads."""

import os
import re
from collections.abc import Callable

import iree.runtime as rt

from pyqpipe.session import hardware
from pyqpipe.session.devices import Device
from pyqpipe.session.drivers.base import Driver
from pyqpipe.session.lifetimes import Result, this_process, without_leftovers


class CpuDevice(Device):
    """It runs on the caller's thread if `threads` is 1, and otherwise on that many workers."""

    api, dlpack_type = "cpu", 1

    def __init__(self, threads: int, keep: object) -> None:
        driver = rt._binding.create_hal_driver("local-sync") if threads == 1 else _with_workers(threads)
        # Without the cache, every call allocates its scratch memory anew, and a large block is page-faulted in anew.
        super().__init__(driver.create_default_device(allocators=["caching"]), keep)

    def read(self, work: Callable[[], Result]) -> Result:
        """It is the host's memory, so this need not wait for a call, and works after a fork."""
        return without_leftovers(work)

    def _mappable(self, view: rt.HalBufferView) -> rt.HalBufferView:
        return view


def _with_workers(threads: int) -> rt.HalDriver:
    # A plain count leaves the workers to the scheduler, which is best among other sessions, but lets them
    # escape the process's affinity mask. A maximum pins them inside it.
    pin = len(hardware.allowed_cpus()) < (os.cpu_count() or 1) and threads <= hardware.physical_cores()
    # The count reaches IREE through flags, which the whole process shares.
    rt.flags.parse_flags(
        f"--task_topology_group_count={0 if pin else threads}", f"--task_topology_max_group_count={threads}"
    )
    return rt._binding.create_hal_driver("local-task")


class CpuDriver(Driver):
    api = CpuDevice.api

    def obstacle(self, target: str) -> str | None:
        machine = "aarch64" if "arm64" in target else "x86_64" if re.search("x86|avx", target) else None
        return None if machine in (None, hardware.machine()) else f"this processor is {hardware.machine()}"

    def open(self, threads: int, keep: object = None) -> Device:
        return this_process().opening.take(lambda: CpuDevice(threads, keep))


CPU = CpuDriver()
