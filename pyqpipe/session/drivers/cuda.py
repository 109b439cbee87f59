"""CUDA, with the calls to NVIDIA's driver that IREE's runtime leaves to its user."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import iree.runtime as rt

from pyqpipe.session.devices import Device
from pyqpipe.session.drivers.base import GpuDriver
from qpipe_dialect.errors import Error


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise Error(f"CUDA's {name} failed with error {status}. If a kernel has faulted, restart the process.")


class CudaDevice(Device):
    api, dlpack_type, borrows = "cuda", 2, True

    def __init__(self, hal: rt.HalDevice) -> None:
        """The current context is that of the device that IREE has just opened."""
        super().__init__(hal)
        self._context, number = ctypes.c_void_p(), ctypes.c_int()
        _call("cuCtxGetCurrent", ctypes.byref(self._context))
        _call("cuCtxGetDevice", ctypes.byref(number))
        self.number = number.value

    @contextmanager
    def current(self) -> Iterator[None]:
        """IREE makes the context current only for the thread that opens the device."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def wait_for_others(self) -> None:
        """Waits for the work of all streams. IREE's own stream waits for no other."""
        with self.current():
            _call("cuCtxSynchronize")


class CudaDriver(GpuDriver):
    api, device_type = CudaDevice.api, CudaDevice
    remedy = "it takes an NVIDIA GPU and its driver"

    @property
    def architecture(self) -> int | None:
        """The first GPU's compute capability, such as 86. IREE does not tell it, so this asks the driver."""
        if not self.gpu:
            return None
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        failed = (
            _library().cuInit(0)
            or _library().cuDeviceGet(ctypes.byref(device), 0)
            or _library().cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        )
        return None if failed else 10 * major.value + minor.value


CUDA = CudaDriver()
