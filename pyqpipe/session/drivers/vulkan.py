"""Vulkan, on a GPU or in software."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

import iree.runtime as rt

from pyqpipe.session.devices import Call, Device
from pyqpipe.session.drivers.base import GpuDriver

LIMIT_BINDINGS = "limit_bindings"  # a file's function, which takes the most bytes that the device can bind
LEAST_BOUND = 1 << 27  # the bytes that every device can bind
MOST_BOUND = (1 << 31) - 1  # that a kernel's offsets reach

_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_PROPERTIES = struct.Struct("20x256s48xI")  # deviceName and maxStorageBufferRange, in VkPhysicalDeviceProperties


class VulkanDevice(Device):
    api, dlpack_type = "vulkan", 7
    cannot_share = "IREE's runtime cannot share Vulkan's memory"

    def __init__(self, hal: rt.HalDevice, name: str) -> None:
        super().__init__(hal)
        self._name = name

    @functools.cached_property
    def binding_limit(self) -> int | None:
        ranges = [limit for name, limit in _storage_ranges() if self._name.startswith(name)]
        return min(*ranges, MOST_BOUND) if ranges else None

    def set_up(self, function: Callable[[str], Call | None]) -> None:
        if (limit_bindings := function(LIMIT_BINDINGS)) and self.binding_limit:
            limit_bindings(self.binding_limit)


def _storage_ranges() -> list[tuple[str, int]]:
    """Each device's name and maxStorageBufferRange, which IREE does not tell."""
    vulkan, instance = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1")), ctypes.c_void_p()
    if vulkan.vkCreateInstance(struct.pack("I60x", 1), None, ctypes.byref(instance)):  # the defaults, after its type
        return []
    count, devices, found = ctypes.c_uint32(64), (ctypes.c_void_p * 64)(), []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
        for device in devices[: count.value]:
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties := (ctypes.c_uint64 * 128)())
            name, limit = _PROPERTIES.unpack_from(properties)
            found.append((name.partition(b"\0")[0].decode(errors="replace"), limit))
    vulkan.vkDestroyInstance(instance, None)
    return found


class VulkanDriver(GpuDriver):
    api = VulkanDevice.api
    remedy = "install the GPU's Vulkan driver, or the software one (on Debian: mesa-vulkan-drivers and libvulkan1)"

    def _create(self, driver: rt.HalDriver, gpu: dict[str, Any]) -> Device:
        return VulkanDevice(driver.create_device(gpu), gpu["name"])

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
