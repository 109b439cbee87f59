"""An open IREE device. Each driver has a kind of its own."""

import functools
from contextlib import AbstractContextManager, nullcontext

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_STAGING_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)
_ALWAYS = nullcontext()

_element_type = functools.cache(rt.array_interop.map_dtype_to_element_type)


class Device:
    """An IREE device, and copies to and from it."""

    api: str
    dlpack_type: int  # DLPack's number for this kind of device
    number = 0  # among the devices of its kind
    borrows = False  # whether other libraries' tensors on it are used where they are
    cannot_share = ""  # why other libraries cannot use its memory
    survives_fork = False

    def __init__(self, hal: rt.HalDevice) -> None:
        self.hal, self.allocator = hal, hal.allocator

    def current(self) -> AbstractContextManager[None]:
        """Lets this thread use the device."""
        return _ALWAYS

    def wait_for_others(self) -> None:
        """Waits for the work that other libraries have started on the device."""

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
        return (
            self._mappable(view).map().asarray(shape, rt.HalElementType.map_to_dtype(view.element_type)).astype(dtype)
        )

    def _mappable(self, view: rt.HalBufferView) -> rt.HalBuffer | rt.HalBufferView:
        """IREE's own `to_host` imports a pointer, which some Vulkan drivers refuse."""
        return self._copied(view, _STAGING_MEMORY, _STAGING_USAGE)
