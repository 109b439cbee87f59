"""What every driver answers, and what those of GPUs share."""

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any

import iree.runtime as rt

from pyqpipe.session.devices import Device


class Driver(ABC):
    api: str  # what a target's name starts with

    @abstractmethod
    def obstacle(self, target: str) -> str | None:
        """Why this machine cannot run a file for `target`, as far as its name tells. The file's guards know more."""

    @abstractmethod
    def open(self, threads: int) -> Device:
        """The device for a new session."""


class GpuDriver(Driver):
    remedy: str  # if there is no device
    device_type: type[Device]

    def __init__(self) -> None:
        self._devices: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @functools.cached_property
    def gpu(self) -> dict[str, Any] | None:
        """IREE's record of the first device. A software device comes last."""
        try:
            devices = rt.get_driver(self.api).query_available_devices()
        except (RuntimeError, ValueError, IndexError):  # no driver
            return None
        return min(devices, key=lambda device: _is_software(device["name"]), default=None)

    @property
    def name(self) -> str | None:
        return self.gpu["name"].partition(" (llvmpipe")[0] if self.gpu else None

    @property
    def is_software(self) -> bool:
        return _is_software(self.name or "")

    def obstacle(self, target: str) -> str | None:
        return None if self.gpu else f"there is no {self.api} device; {self.remedy}"

    def open(self, threads: int) -> Device:
        """Sessions share it, so that arrays can pass from one to another."""
        with self._lock:
            if (device := self._devices.get(os.getpid())) is None:
                device = self._devices[os.getpid()] = self.device_type(rt.get_driver(self.api).create_device(self.gpu))
            return device


def _is_software(name: str) -> bool:
    return name.lower().startswith(("llvmpipe", "swiftshader"))
