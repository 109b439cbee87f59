"""The calls to NVIDIA's driver that IREE's runtime leaves to its user."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from qpipe_dialect.errors import Error


class Context:
    """The context that is current when this is made: that of the device that IREE has just opened."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self._handle, number = ctypes.c_void_p(), ctypes.c_int()
        self._call("cuCtxGetCurrent", ctypes.byref(self._handle))
        self._call("cuCtxGetDevice", ctypes.byref(number))
        self.device_number = number.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise Error(f"CUDA's {name} failed with error {status}. If a kernel has faulted, restart the process.")

    @contextmanager
    def current(self) -> Iterator[None]:
        """IREE makes it current only for the thread that opens the device."""
        self._call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def synchronize(self) -> None:
        """Waits for the work of all streams. IREE's own stream waits for no other."""
        with self.current():
            self._call("cuCtxSynchronize")
