"""One driver for each API. Whatever differs between them is asked of the driver, or of the device that it opens."""

from pyqpipe.session.drivers.base import Driver, GpuDriver
from pyqpipe.session.drivers.cpu import CPU
from pyqpipe.session.drivers.cuda import CUDA
from pyqpipe.session.drivers.vulkan import VULKAN

DRIVERS: dict[str, Driver] = {driver.api: driver for driver in (CPU, VULKAN, CUDA)}

__all__ = ["CPU", "CUDA", "DRIVERS", "VULKAN", "Driver", "GpuDriver"]
