"""What every driver answers, and what those of GPUs share."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import iree.runtime as rt

from pyqpipe.session.devices import Device
from pyqpipe.session.lifetimes import Held, this_process
from qpipe_dialect.errors import Error


class Driver(ABC):
    api: str  # what a target's name starts with

    @abstractmethod
    def obstacle(self, target: str) -> str | None:
        """Why this machine cannot run a file for `target`, as far as its name tells. The file's guards know more."""

    @abstractmethod
    def open(self, threads: int, keep: object = None) -> Device:
        """The device for a new session. One that serves only this session holds `keep` for as long as it lives."""


class GpuDriver(Driver):
    remedy: str  # if there is no device

    def __init__(self) -> None:
        self._driver: Held | None = None
        self._device: Callable[[], Device | None] = lambda: None

    def _load(self) -> rt.HalDriver:
        return rt._binding.create_hal_driver(self.api)

    @abstractmethod
    def _create(self, driver: rt.HalDriver, gpu: dict[str, Any]) -> Device: ...

    def _loaded(self) -> rt.HalDriver:
        self._driver = self._driver or Held(self._load())
        if self._driver.is_inherited:  # Its threads and its link to the GPU stay with the parent.
            raise Error(
                f"A {self.api} device does not work in a child that was forked after its parent looked for one. "
                "Compile and create sessions only after the fork, or start the workers with `spawn`."
            )
        return self._driver.objects[0]

    @functools.cached_property
    def gpu(self) -> dict[str, Any] | None:
        """IREE's record of the first device. A software device comes last."""
        try:
            devices = this_process().opening.take(lambda: self._loaded().query_available_devices())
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

    def open(self, threads: int, keep: object = None) -> Device:
        """Sessions share it, so that arrays can pass from one to another."""
        gpu = self.gpu

        def shared() -> Device:
            driver = self._loaded()
            if (device := self._device()) is None or device.failure:
                device = self._create(driver, gpu or {})
            self._device = weakref.ref(device)
            return device

        return this_process().opening.take(shared)


def _is_software(name: str) -> bool:
    return name.lower().startswith(("llvmpipe", "swiftshader"))
