"""Runs a compiled model. A server needs only this, NumPy and IREE's runtime."""

import copy
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.session.compiled import IREE_ERRORS, Compiled, iree_reason, load_module
from pyqpipe.session.contexts import Array, Context, Fetch
from pyqpipe.session.device_arrays import DeviceArray
from pyqpipe.session.devices import Device
from pyqpipe.session.drivers import DRIVERS
from pyqpipe.session.hardware import check_threads
from pyqpipe.session.inputs import Shape, as_array, check_mapping, check_names, check_shapes, convert
from pyqpipe.session.module_files import Reading, read_attached
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error


class WrongDevice(Error):
    """The file is sound, but for a processor or a GPU that this machine lacks."""

    def __init__(self, path: Path, target: str, reason: str) -> None:
        super().__init__(f"Cannot load {path}, compiled for {target}: {reason}. Compile the model for this machine.")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args  # a worker process can then hand it to its parent


class Session:
    """A model in memory, with `threads` threads of its own: by default, one for each usable core.

    Several threads may call one session, and take turns. For calls that overlap, give each thread its own session:
    those of one file share the weights' memory, and so do forked children. A file for Vulkan or CUDA runs on the first
    such GPU.

    The file is read once, and may change afterwards. With `mapped`, it is mapped instead, so that unrelated processes
    share it, and it must be replaced only by a rename. `verify=False` skips the checksums of its weights.
    """

    def __init__(
        self, model: StrPath | Compiled, threads: int | None = None, *, mapped: bool = False, verify: bool = True
    ) -> None:
        if not isinstance(model, Compiled | str | os.PathLike):
            raise Error(f"A Session takes a .vmfb path or the result of pyqpipe.compile, not {type(model).__name__}.")
        self.threads = check_threads(threads)
        self._model = model  # A Compiled may own the file.
        self._path = model.path if isinstance(model, Compiled) else Path(model)
        self._loaded = load_module(self._path, Reading.MAP if mapped else Reading.COPY, verify)
        self.signature, self.target = self._loaded.signature, self._loaded.target
        self._names = {spec.name for spec in self.signature.inputs}
        self._fitting_shapes: list[Shape] = []  # the last that were checked
        self._opened = self._open()

    def _open(self) -> Context:
        api = self.target.partition(":")[0]
        if api not in DRIVERS:
            raise WrongDevice(self._path, self.target, f"this pyqpipe has no driver for {api}")
        if obstacle := DRIVERS[api].obstacle(self.target):
            raise WrongDevice(self._path, self.target, obstacle)
        try:
            return Context(DRIVERS[api].open(self.threads, keep=self._loaded), self._loaded)
        except IREE_ERRORS as error:
            reason = iree_reason(error)
        if reason.startswith("this model needs"):  # one of the file's own guards
            raise WrongDevice(self._path, self.target, reason)
        raise Error(
            f"Cannot load {self._path}, compiled for {self.target}: {reason}. Compile the model for this machine."
        )

    def _context(self) -> Context:
        if self._loaded.memory.has_changed():
            raise Error(
                f"{self._path} was written to while this session had it mapped. Open it again, and next time "
                "replace it by a rename, or leave out mapped=True."
            )
        if self._opened.device.held.is_inherited:  # A device's threads do not survive a fork, but the weights do.
            self._opened = self._open()
        return self._opened

    @property
    def variant(self) -> str:
        """The target, or of a file with several variants, the one that was picked for this processor."""
        context, function = self._context(), self._loaded.module.lookup_function("variant")
        if not function:
            return self.target
        return "cpu:" + self.target.partition(":")[2].split("+")[context.number(function)]

    def with_threads(self, threads: int) -> "Session":
        """Another session of the model that this one loaded. Their calls can overlap, and they share the weights."""
        other = copy.copy(self)
        other.threads = check_threads(threads)
        other._opened = other._open()
        return other

    def attached(self, name: str) -> bytes | None:
        """A file that travels with the model, such as its tokenizer.json."""
        return read_attached(self._loaded.memory, name)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, as arrays of the caller's own. Inputs that are on the device are used where they are."""
        outputs = self._run(inputs, lambda device, view, dtype: device.download(view, dtype))
        for spec in self.signature.outputs:
            if spec.declared:  # Only such a model needs ml_dtypes.
                outputs[spec.name] = outputs[spec.name].astype(getattr(import_module("ml_dtypes"), spec.declared))
        return outputs

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """Like `run`, with outputs that stay on the device."""
        return self._run(inputs, DeviceArray)

    def to_device(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """Checks some or all of the inputs, and puts them on the device for any number of calls."""
        device = self._context().device
        check_mapping(inputs, self.signature.inputs)
        specs = [spec for spec in self.signature.inputs if spec.name in inputs]
        if len(specs) < len(inputs):
            check_names(inputs, self.signature.inputs)
        arrays = [_converted(device, inputs[spec.name], spec) for spec in specs]
        check_shapes([array.shape for array in arrays], specs)
        try:
            return {
                spec.name: array if isinstance(array, DeviceArray) else DeviceArray.upload(device, array)
                for spec, array in zip(specs, arrays, strict=True)
            }
        except IREE_ERRORS as error:
            failure = iree_reason(error)
        raise Error(f"Cannot copy the inputs to the {device.api} device: {failure}. Free some of its memory.")

    def _run(self, inputs: Mapping[str, Any], fetch: Fetch[Array]) -> dict[str, Array]:
        context, specs = self._context(), self.signature.inputs
        if type(inputs) is not dict or inputs.keys() != self._names:  # a small model's call is over in 0.1 ms
            check_mapping(inputs, specs)
            check_names(inputs, specs)
        arrays = [_converted(context.device, inputs[spec.name], spec) for spec in specs]
        if (shapes := [array.shape for array in arrays]) != self._fitting_shapes:
            check_shapes(shapes, specs)
            self._fitting_shapes = shapes
        try:
            return context.call(arrays, fetch)
        except IREE_ERRORS as error:
            failure = iree_reason(error)
        given = ", ".join(f"{spec.name} {list(array.shape)}" for spec, array in zip(specs, arrays, strict=True))
        raise Error(f"{self._path} failed to run: {failure}. Check that the model accepts these inputs: {given}.")

    def __repr__(self) -> str:
        return f"<Session of {self._path} on {self.target}, threads={self.threads}>"


def _resident(device: Device, value: Any, spec: TensorSpec) -> DeviceArray | None:
    """`value` as it lies on the device, or None if it has to come by way of the host."""
    if isinstance(value, DeviceArray):
        if value.device is not device or value.dtype != spec.dtype:
            return None
        if value.is_shared:
            device.wait_for_others()
        return value
    place = getattr(value, "__dlpack_device__", None) if device.borrows else None
    if place is None or tuple(place()) != (device.dlpack_type, device.number):
        return None
    return DeviceArray.borrow(device, value, spec.name, spec.dtype)


def _converted(device: Device, value: Any, spec: TensorSpec) -> np.ndarray | DeviceArray:
    if type(value) is np.ndarray:
        return convert(value, spec)
    if (resident := _resident(device, value, spec)) is None:
        return convert(as_array(value, spec.name), spec)
    if spec.bounds:
        convert(resident.extremes(), spec)
    return resident
