"""Vulkan, on a GPU or in software."""

from pyqpipe.session.devices import Device
from pyqpipe.session.drivers.base import GpuDriver


class VulkanDevice(Device):
    api, dlpack_type = "vulkan", 7
    cannot_share = "IREE's runtime cannot share Vulkan's memory"


class VulkanDriver(GpuDriver):
    api, device_type = VulkanDevice.api, VulkanDevice
    remedy = "install the GPU's Vulkan driver, or the software one (on Debian: mesa-vulkan-drivers and libvulkan1)"


VULKAN = VulkanDriver()
