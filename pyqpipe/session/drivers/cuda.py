"""CUDA, with the calls to NVIDIA's driver that IREE's runtime leaves to its user."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt
import numpy as np

from pyqpipe.session.compiled import IREE_ERRORS, iree_reason
from pyqpipe.session.devices import STAGING_MEMORY, STAGING_USAGE, Call, Device, element_type
from pyqpipe.session.drivers.base import GpuDriver
from pyqpipe.session.lifetimes import Result, without_leftovers
from qpipe_dialect.errors import Error

POOL_ADDRESS = "pool_address"  # a file's function, whose result lies in IREE's pool and holds its own address

_POOL_OF_POINTER, _RELEASE_THRESHOLD = 17, 4  # the numbers of these attributes in CUDA's API
_MOST_STAGING_BUFFERS = 32


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise Error(f"CUDA's {name} failed with error {status}. If a kernel has faulted, restart the process.")


@functools.cache
def _primary_context(number: int) -> ctypes.c_void_p:
    """The one that IREE and PyTorch use. It is never released, so it may stay current on any thread."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), number)
    return context


@contextmanager
def _current(context: ctypes.c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _adopter(context: ctypes.c_void_p) -> Callable[[], None]:
    """What gives a thread the context if it has none, without which IREE's frees fail silently."""
    library, pointer, address = _library(), ctypes.c_void_p, ctypes.byref  # the module's names may be gone by then

    def adopt() -> None:
        if not library.cuCtxGetCurrent(address(own := pointer())) and not own:
            library.cuCtxSetCurrent(context)

    return adopt


class CudaDevice(Device):
    api, dlpack_type, borrows = "cuda", 2, True

    def __init__(self, driver: rt.HalDriver, gpu: dict[str, Any]) -> None:
        self.number = gpu["device_id"] - 1
        self._context = _primary_context(self.number)
        with _current(self._context):  # IREE replaces the current context, which may be the caller's for another GPU
            _call("cuCtxSynchronize")  # fails after a fault
            super().__init__(driver.create_device(gpu), prepare=_adopter(self._context))
        # IREE's caching allocator would free each block twice, so the pool and these buffers stand in for it.
        self._staging, self._keeps_memory = self.hold(self.held.objects, {}), False

    @contextmanager
    def current(self) -> Iterator[None]:
        if self.failure:
            raise Error(self.failure)
        with _current(self._context):
            try:
                yield
            except IREE_ERRORS as error:
                self._diagnose(iree_reason(error))
                if not self.failure:
                    raise
        if self.failure:
            raise Error(self.failure)

    def _while_current(self, work: Callable[[], Result]) -> Callable[[], Result]:
        def current_work() -> Result:
            with self.current():
                return without_leftovers(work)  # so that they are freed while the device is current

        return current_work

    def _diagnose(self, reason: str) -> None:
        """Once IREE's queue has failed, its next use may crash, and freeing it never ends."""
        if status := _library().cuCtxSynchronize():
            self.failure = (
                f"A kernel has faulted, with CUDA's error {status}. Restart the process to use the GPU again."
            )
        elif reason.isupper():  # a wait on the queue tells only the kind of its error
            self.failure = "CUDA's driver refused a launch. Compile the model again, and open it in a new session."
        if self.failure:
            self.held.keep_for_ever()

    def set_up(self, function: Callable[[str], Call | None]) -> None:
        """As IREE makes it, the pool gives all its memory back to the system at each wait."""
        if self._keeps_memory or not (pool_address := function(POOL_ADDRESS)):
            return
        result, pool = pool_address().get_as_object(0, rt.HalBufferView), ctypes.c_void_p()
        address = ctypes.c_uint64(int(self.download(result, np.int64)[0]))
        if not _library().cuPointerGetAttribute(ctypes.byref(pool), _POOL_OF_POINTER, address) and pool:
            _call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))
        self._keeps_memory = True  # or the GPU has no pools

    def trim(self) -> None:
        self._staging.objects[1].clear()

    def _stage(self, size: int) -> rt.HalBuffer:
        """Host memory that the GPU reaches. Unless it is cached, it is write-combined, and very slow to read."""
        if size not in (buffers := self._staging.objects[1]):
            if len(buffers) == _MOST_STAGING_BUFFERS:
                self.trim()
            memory = STAGING_MEMORY | int(rt.MemoryType.HOST_CACHED)
            buffers[size] = self.allocator.allocate_buffer(memory, STAGING_USAGE, size)
        return buffers[size]

    def upload_for_call(self, array: np.ndarray) -> rt.HalBufferView:
        if not array.size:
            return self.upload(array)
        stage, timeline = self._stage(array.nbytes), self.hal.create_semaphore(0)
        stage.map().asarray(array.shape, array.dtype)[...] = array
        target = self.hal.queue_alloca(array.nbytes, [(timeline, 0)], [(timeline, 1)])
        return rt.HalBufferView(self._copy_to(stage, target), list(array.shape), element_type(array.dtype))

    def _mappable(self, view: rt.HalBufferView) -> rt.HalBuffer:
        return self._copy_to(source := view.get_buffer(), self._stage(source.byte_length()))

    def wait_for_others(self) -> None:
        """Waits for the work of all streams. IREE's own stream waits for no other."""
        with self.current():
            _call("cuCtxSynchronize")


class CudaDriver(GpuDriver):
    api = CudaDevice.api
    remedy = "it takes an NVIDIA GPU and its driver"

    def _create(self, driver: rt.HalDriver, gpu: dict[str, Any]) -> Device:
        return CudaDevice(driver, gpu)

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
