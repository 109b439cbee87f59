"""Runs a compiled model. A server needs only this, NumPy and IREE's runtime."""

import numbers
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import iree.runtime as rt
import numpy as np

from pyqpipe.session.compiled import ENTRY_POINT, IREE_ERRORS, Compiled, iree_reason, map_module, vm_instance
from pyqpipe.session.device_arrays import DeviceArray
from pyqpipe.session.drivers import DRIVERS
from pyqpipe.session.hardware import MAX_THREADS, usable_cores
from pyqpipe.session.inputs import Shape, as_array, check_mapping, check_names, check_shapes, convert
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

Array = TypeVar("Array")


class WrongDevice(Error):
    """The file is sound, but for a processor or a GPU that this machine lacks."""

    def __init__(self, path: Path, target: str, reason: str) -> None:
        super().__init__(f"Cannot load {path}, compiled for {target}: {reason}. Compile the model for this machine.")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args  # a worker process can then hand it to its parent


class Session:
    """A model, mapped into memory, with `threads` threads of its own: by default, one for each usable core.

    Several threads may call one session, and take turns. For calls that overlap, give each thread its own session:
    those of one file share the weights' memory. A file for Vulkan or CUDA runs on the first such GPU.
    """

    def __init__(self, model: StrPath | Compiled, threads: int | None = None) -> None:
        if not isinstance(model, Compiled | str | os.PathLike):
            raise Error(f"A Session takes a .vmfb path or the result of pyqpipe.compile, not {type(model).__name__}.")
        if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= threads <= MAX_THREADS):
            raise Error(f"The number of threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
        self.threads = usable_cores() if threads is None else int(threads)
        self._model = model  # A Compiled may own the file.
        self._path = model.path if isinstance(model, Compiled) else Path(model)
        module, self.signature, self.target = map_module(self._path)
        api = self.target.partition(":")[0]
        if (
            obstacle := DRIVERS[api].obstacle(self.target)
            if api in DRIVERS
            else f"this pyqpipe has no driver for {api}"
        ):
            raise WrongDevice(self._path, self.target, obstacle)
        try:
            self._device = DRIVERS[api].open(self.threads)
            with self._device.current():
                hal = rt.create_hal_module(vm_instance(), self._device.hal)
                self._context = rt.VmContext(vm_instance(), [hal, module])
        except IREE_ERRORS as error:
            reason = iree_reason(error)
            if reason.startswith("this model needs"):  # one of the file's own guards
                raise WrongDevice(self._path, self.target, reason) from None
            raise Error(
                f"Cannot load {self._path}, compiled for {self.target}: {reason}. Compile the model for this machine."
            ) from error
        self._module = module
        self._function = module.lookup_function(ENTRY_POINT)
        self._last_shapes: list[Shape] = []
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def variant(self) -> str:
        """The target, or of a file with several variants, the one that was picked for this processor."""
        function = self._module.lookup_function("variant")
        if not function:
            return self.target
        results = rt.VmVariantList(1)
        with self._lock:
            self._context.invoke(function, rt.VmVariantList(0), results)
        return "cpu:" + self.target.partition(":")[2].split("+")[results.get_variant(0)]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, as arrays of the caller's own. Inputs that are on the device are used where they are."""
        outputs = self._run(inputs, self._device.download)
        for spec in self.signature.outputs:
            if spec.declared:  # Only such a model needs ml_dtypes.
                outputs[spec.name] = outputs[spec.name].astype(getattr(import_module("ml_dtypes"), spec.declared))
        return outputs

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """Like `run`, with outputs that stay on the device."""
        return self._run(inputs, lambda view, dtype: DeviceArray(self._device, view, dtype))

    def to_device(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """Checks some or all of the inputs, and puts them on the device for any number of calls."""
        self._check_process()
        check_mapping(inputs, self.signature.inputs)
        specs = [spec for spec in self.signature.inputs if spec.name in inputs]
        if len(specs) < len(inputs):
            check_names(inputs, self.signature.inputs)
        try:
            arrays = (
                each if isinstance(each, DeviceArray) else DeviceArray.upload(self._device, each)
                for each in self._checked(inputs, specs)
            )
            return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
        except IREE_ERRORS as error:
            failure = iree_reason(error)
        raise Error(f"Cannot copy the inputs to the {self._device.api} device: {failure}. Free some of its memory.")

    def _check_process(self) -> None:
        if not self._device.survives_fork and os.getpid() != self._process:
            raise Error("A Session's threads do not survive a fork. Create the Session in the process that uses it.")

    def _resident(self, value: Any, spec: TensorSpec) -> DeviceArray | None:
        """`value` as it lies on the device, or None if it has to come by way of the host."""
        if isinstance(value, DeviceArray):
            if value.device is not self._device or value.dtype != spec.dtype:
                return None
            if value.is_shared:
                self._device.wait_for_others()
            return value
        place = getattr(value, "__dlpack_device__", None) if self._device.borrows else None
        if place is None or tuple(place()) != (self._device.dlpack_type, self._device.number):
            return None
        return DeviceArray.borrow(self._device, value, spec.name, spec.dtype)

    def _checked(self, inputs: Mapping[str, Any], specs: Sequence[TensorSpec]) -> list[np.ndarray | DeviceArray]:
        arrays: list[np.ndarray | DeviceArray] = []
        for spec in specs:
            resident = self._resident(inputs[spec.name], spec)
            if resident is not None and spec.bounds:
                convert(resident.extremes(), spec)
            arrays.append(convert(as_array(inputs[spec.name], spec.name), spec) if resident is None else resident)
        check_shapes([array.shape for array in arrays], specs)
        return arrays

    def _run(self, inputs: Mapping[str, Any], fetch: Callable[[rt.HalBufferView, str], Array]) -> dict[str, Array]:
        specs = self.signature.inputs
        self._check_process()
        check_mapping(inputs, specs)
        check_names(inputs, specs)
        arrays = self._checked(inputs, specs)
        with self._lock, self._device.current():
            try:
                return self._invoke(arrays, fetch)
            except IREE_ERRORS as error:
                failure = iree_reason(error)
        # Raised out here, since the traceback of IREE's error holds buffers, which must not outlive the device.
        given = ", ".join(f"{spec.name} {list(array.shape)}" for spec, array in zip(specs, arrays, strict=True))
        raise Error(f"{self._path} failed to run: {failure}. Check that the model accepts these inputs: {given}.")

    def _invoke(
        self, arrays: list[np.ndarray | DeviceArray], fetch: Callable[[rt.HalBufferView, str], Array]
    ) -> dict[str, Array]:
        """Calls the context directly, which takes half the time of IREE's FunctionInvoker."""
        shapes = [array.shape for array in arrays]
        if shapes != self._last_shapes:
            # The allocator reuses only blocks of equal size, so those of other shapes would pile up.
            self._device.allocator.trim()
            self._last_shapes = shapes
        arguments = rt.VmVariantList(len(arrays))
        for array in arrays:
            arguments.push_ref((array.view if isinstance(array, DeviceArray) else self._device.upload(array)).ref)
        results = rt.VmVariantList(len(self.signature.outputs))
        self._context.invoke(self._function, arguments, results)
        return {
            spec.name: fetch(results.get_as_object(index, rt.HalBufferView), spec.dtype)
            for index, spec in enumerate(self.signature.outputs)
        }

    def __repr__(self) -> str:
        return f"<Session of {self._path} on {self.target}, threads={self.threads}>"
