"""An open IREE device. Each driver has a kind of its own."""

import functools
import math
from collections.abc import Callable, Sequence

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike

from pyqpipe.session.lifetimes import Held, Result, Turns, this_process
from qpipe_dialect.errors import Error

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
STAGING_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
STAGING_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED)

element_type = functools.cache(rt.array_interop.map_dtype_to_element_type)
_stored_dtype = functools.cache(rt.HalElementType.map_to_dtype)

Call = Callable[..., rt.VmVariantList]  # of one of a file's functions, with integers


class Device:
    """An IREE device, and copies to and from it."""

    api: str
    dlpack_type: int  # DLPack's number for this kind of device
    number = 0  # among the devices of its kind
    borrows = False  # whether other libraries' tensors on it are used where they are
    cannot_share = ""  # why other libraries cannot use its memory
    failure = ""  # why it can no longer be used

    def __init__(self, hal: rt.HalDevice, keep: object = None, prepare: Callable[[], object] | None = None) -> None:
        """`keep` is freed after the device, whose threads may read it until then. `prepare` is as for `Held`."""
        self.hold = functools.partial(Held, prepare=prepare)  # for all that must be freed before the device
        self.held, self._turns = self.hold(keep, hal, hal.allocator), Turns(this_process())

    @property
    def hal(self) -> rt.HalDevice:
        return self.held.objects[1]

    @property
    def allocator(self) -> rt.HalAllocator:
        return self.held.objects[2]

    def use(self, work: Callable[[], Result]) -> Result:
        """Calls `work` in this thread's turn. The methods that take or give IREE's objects are for use inside it."""
        if self.held.is_inherited:
            raise Error(
                f"This array's {self.api} device does not survive a fork. Copy it with .numpy() before the fork."
            )
        return self._turns.take(self._while_current(work))

    def _while_current(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """For a device that a thread must select first."""
        return work

    def read(self, work: Callable[[], Result]) -> Result:
        """Like `use`, for work that only downloads."""
        return self.use(work)

    def wait_for_others(self) -> None:
        """Waits for the work that other libraries have started on the device."""

    def set_up(self, function: Callable[[str], Call | None]) -> None:
        """For a file that has just been loaded. `function` finds one of its own by name."""

    def trim(self) -> None:
        """Frees the memory that is kept for the next call."""
        self.allocator.trim()

    def upload_for_call(self, array: np.ndarray) -> rt.HalBufferView:
        return self.upload(array)

    def upload(self, array: np.ndarray) -> rt.HalBufferView:
        return self.allocator.allocate_buffer_copy(_MEMORY, _USAGE, self.hal, array, element_type(array.dtype))

    def allocate(self, shape: Sequence[int], dtype: np.dtype) -> rt.HalBufferView:
        buffer = self.allocator.allocate_buffer(_MEMORY, _USAGE, math.prod(shape) * dtype.itemsize)
        return rt.HalBufferView(buffer, list(shape), element_type(dtype))

    def _copy_to(self, source: rt.HalBuffer, target: rt.HalBuffer) -> rt.HalBuffer:
        timeline = self.hal.create_semaphore(0)
        ready, done = rt.HalFence.create_at(timeline, 0), rt.HalFence.create_at(timeline, 1)
        self.hal.queue_copy(source, target, wait_semaphores=ready, signal_semaphores=done)
        done.wait()
        return target

    def _copied(self, view: rt.HalBufferView, memory: int, usage: int) -> rt.HalBuffer:
        source = view.get_buffer()
        return self._copy_to(source, self.allocator.allocate_buffer(memory, usage, source.byte_length()))

    def copy(self, view: rt.HalBufferView) -> rt.HalBufferView:
        return rt.HalBufferView(self._copied(view, _MEMORY, _USAGE), view.shape, view.element_type)

    def download(self, view: rt.HalBufferView, dtype: DTypeLike) -> np.ndarray:
        """A copy, since a mapping dies with the device. IREE's integers have no sign, and `dtype` restores it."""
        shape = view.shape
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, _stored_dtype(view.element_type), self._mappable(view).map()).astype(dtype)

    def _mappable(self, view: rt.HalBufferView) -> rt.HalBuffer | rt.HalBufferView:
        """IREE's own `to_host` imports a pointer, which some Vulkan drivers refuse."""
        return self._copied(view, STAGING_MEMORY, STAGING_USAGE)
