"""Vulkan, on a GPU or in software."""

import ctypes
import os
import sys

import iree.runtime as rt

from pyqpipe.session.devices import Device
from pyqpipe.session.drivers.base import GpuDriver


class VulkanDevice(Device):
    api, dlpack_type = "vulkan", 7
    cannot_share = "IREE's runtime cannot share Vulkan's memory"


class VulkanDriver(GpuDriver):
    api, device_type = VulkanDevice.api, VulkanDevice
    remedy = "install the GPU's Vulkan driver, or the software one (on Debian: mesa-vulkan-drivers and libvulkan1)"

    def _load(self) -> rt.HalDriver:
        driver = super()._load()
        if sys.platform == "linux":
            os.register_at_fork(after_in_child=_skip_exit_handlers)
        return driver


def _skip_exit_handlers() -> None:
    """Mesa's handler waits for the parent's threads. So once Python has shut down, the child ends as by `os._exit`."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)  # Handlers run from the last to the first, and get the exit code.


VULKAN = VulkanDriver()
