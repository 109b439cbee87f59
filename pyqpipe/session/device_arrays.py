"""Arrays that stay on a device between calls, and their exchange with other libraries through DLPack."""

import ctypes
import math
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import DTypeLike

from pyqpipe.session.compiled import IREE_ERRORS, iree_reason
from pyqpipe.session.devices import Device
from qpipe_dialect.errors import Error

# DLPack's numbers for kinds of element.
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6

_ALIGNMENT = 64  # that compiled code takes for granted


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _inside(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class _Memory:
    """Shows NumPy an address, and keeps its owner alive. NumPy only passes the address on, so it may be a GPU's."""

    def __init__(self, owner: "DeviceArray", address: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": owner.shape,
            "typestr": owner.dtype.str,
            "data": (address, False),
        }


class DeviceArray:
    """An array in a device's memory. It outlives its session, and all sessions on one GPU take it as it is."""

    def __init__(self, device: Device, view: rt.HalBufferView, dtype: DTypeLike) -> None:
        self.device, self.dtype = device, np.dtype(dtype)  # IREE's integers have no sign
        self._held = device.hold(device.held.objects, view)
        self.shape: tuple[int, ...] = tuple(view.shape)
        self._extremes: np.ndarray | None = None
        self.is_shared = False  # with another library, which may write to it

    @property
    def view(self) -> rt.HalBufferView:
        return self._held.objects[1]

    @staticmethod
    def upload(device: Device, array: np.ndarray) -> "DeviceArray":
        return device.use(lambda: DeviceArray(device, device.upload(array), array.dtype))

    @staticmethod
    def empty(device: Device, shape: tuple[int, ...], dtype: DTypeLike) -> "DeviceArray":
        return device.use(lambda: DeviceArray(device, device.allocate(shape, np.dtype(dtype)), dtype))

    @staticmethod
    def borrow(device: Device, tensor: Any, name: str, dtype: str) -> "DeviceArray":
        """Another library's tensor of type `dtype`, which lies on `device`."""
        try:
            capsule = (tensor.detach() if hasattr(tensor, "detach") else tensor).__dlpack__()
            about = _inside(capsule)
            address, shape = about.data, about.shape[: about.ndim]
            found = "bool" if about.code == _DLPACK_BOOL else f"{_DLPACK_KINDS.get(about.code, 'type')}{about.bits}"
            if found != dtype:
                raise Error(f"Input {name!r} has type {found}, but the model takes {dtype}. Convert it on the device.")
            if not math.prod(shape):
                return DeviceArray.upload(device, np.empty(shape, dtype))
            device.wait_for_others()
            borrowed = device.use(lambda: DeviceArray(device, device.hal.from_dlpack_capsule(capsule), dtype))
            borrowed = borrowed._copy() if address % _ALIGNMENT else borrowed
            borrowed.is_shared = True
            return borrowed
        except (BufferError, *IREE_ERRORS) as error:
            reason = iree_reason(error)
        raise Error(f"Input {name!r} cannot be used where it is: {reason}. Make it contiguous, or pass a NumPy array.")

    def _copy(self) -> "DeviceArray":
        return self.device.use(lambda: DeviceArray(self.device, self.device.copy(self.view), self.dtype))

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        try:
            return self.device.read(lambda: self.device.download(self.view, self.dtype))
        except IREE_ERRORS as error:
            raise Error(f"Cannot copy {self!r} to the host: {iree_reason(error)}. Free some memory.") from None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DeviceArray becomes a NumPy array only by a copy.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def extremes(self) -> np.ndarray:
        """The smallest and the largest element, if there are any. It takes a copy to the host, once if it can."""
        if self._extremes is None or self.is_shared:
            values = self.numpy()
            self._extremes = np.array([values.min(), values.max()] if values.size else [], self.dtype)
        return self._extremes

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_type, self.device.number

    def _address(self) -> int:
        capsule = self.device.hal.create_dlpack_capsule(self.view, *self.__dlpack_device__())
        return int(_inside(capsule).data)

    def _shared_address(self) -> int:
        try:
            address = self._address() if math.prod(self.shape) else _ALIGNMENT
        except IREE_ERRORS:  # IREE does not share memory from CUDA's pools, where it puts results
            address = 0
        if not address:
            self._held = self._copy()._held
        return address or self._address()

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """A call has ended when it returns, so no `stream` needs to wait for it."""
        if self.device.cannot_share:
            raise BufferError(f"{self.device.cannot_share}. Copy the array with .numpy().")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"The array is on {self.device.api}. Copy it to the host with .numpy().")
        if copy:
            return self._copy().__dlpack__()
        address = self.device.use(self._shared_address)
        self.is_shared = True
        rt._binding.disable_leak_checker()  # what is still shared when Python exits is never released
        # IREE's own capsule would not keep the device alive, and would give the wrong sign.
        capsule = np.asarray(_Memory(self, address)).__dlpack__()
        about = _inside(capsule)
        about.device_type, about.device_id = self.__dlpack_device__()
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray of {self.dtype}{list(self.shape)} on {self.device.api}>"
