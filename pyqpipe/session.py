"""Runs a compiled model. A server needs only this, NumPy and IREE's runtime."""

import numbers
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from pyqpipe import hardware
from pyqpipe.compiled import ENTRY_POINT, IREE_ERRORS, Compiled, iree_reason, map_module, vm_instance
from pyqpipe.devices import MAX_THREADS, copy_to_host, cpu_device, gpu_device, usable_cores
from pyqpipe.files import StrPath
from pyqpipe.inputs import Shape, check_inputs
from qpipe_dialect.errors import Error

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
_USAGE = int(rt.BufferUsage.DEFAULT)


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
        self._api = self.target.partition(":")[0]
        if self._api != "cpu" and not hardware.gpu(self._api):
            remedy = hardware.GPU_REMEDIES.get(self._api, "upgrade pyqpipe")
            raise WrongDevice(self._path, self.target, f"there is no {self._api} device; {remedy}")
        machine = "aarch64" if "arm64" in self.target else "x86_64" if re.search("x86|avx", self.target) else None
        if machine not in (None, hardware.machine()):
            raise WrongDevice(self._path, self.target, f"this processor is {hardware.machine()}")
        try:
            self._device = cpu_device(self.threads) if self._api == "cpu" else gpu_device(self._api)
            self._context = rt.VmContext(vm_instance(), [rt.create_hal_module(vm_instance(), self._device), module])
        except IREE_ERRORS as error:
            reason = iree_reason(error)
            if reason.startswith("this model needs"):  # one of the file's own guards
                raise WrongDevice(self._path, self.target, reason) from None
            raise Error(
                f"Cannot load {self._path}, compiled for {self.target}: {reason}. Compile the model for this machine."
            ) from error
        self._module = module
        self._function = module.lookup_function(ENTRY_POINT)
        self._allocator = self._device.allocator
        self._input_types = [
            rt.array_interop.map_dtype_to_element_type(np.dtype(spec.dtype)) for spec in self.signature.inputs
        ]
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
        """The outputs by name, as arrays of the caller's own."""
        arrays = check_inputs(inputs, self.signature.inputs)
        if (self.threads > 1 or self._api != "cpu") and os.getpid() != self._process:
            raise Error("A Session's threads do not survive a fork. Create the Session in the process that uses it.")
        with self._lock:
            try:
                return self._invoke(arrays)
            except IREE_ERRORS as error:
                failure = iree_reason(error)
        # Raised out here, since the traceback of IREE's error holds buffers, which must not outlive the device.
        given = ", ".join(f"{s.name} {list(a.shape)}" for s, a in zip(self.signature.inputs, arrays, strict=True))
        raise Error(f"{self._path} failed to run: {failure}. Check that the model accepts these inputs: {given}.")

    def _invoke(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Calls the context directly, which takes half the time of IREE's FunctionInvoker."""
        shapes = [array.shape for array in arrays]
        if shapes != self._last_shapes:
            # The allocator reuses only blocks of equal size, so those of other shapes would pile up.
            self._allocator.trim()
            self._last_shapes = shapes
        arguments = rt.VmVariantList(len(arrays))
        for array, element_type in zip(arrays, self._input_types, strict=True):
            view = self._allocator.allocate_buffer_copy(_MEMORY, _USAGE, self._device, array, element_type)
            arguments.push_ref(view.ref)
        results = rt.VmVariantList(len(self.signature.outputs))
        self._context.invoke(self._function, arguments, results)
        return {
            spec.name: self._to_numpy(results.get_as_object(index, rt.HalBufferView), spec.dtype)
            for index, spec in enumerate(self.signature.outputs)
        }

    def _to_numpy(self, view: rt.HalBufferView, dtype: str) -> np.ndarray:
        """A copy, since the mapping dies with the device. IREE's integers have no sign, and `dtype` restores it."""
        shape = view.shape
        if 0 in shape:
            return np.empty(shape, dtype)
        memory = view if self._api == "cpu" else copy_to_host(self._device, view)
        return memory.map().asarray(shape, rt.HalElementType.map_to_dtype(view.element_type)).astype(dtype)

    def __repr__(self) -> str:
        return f"<Session of {self._path} on {self.target}, threads={self.threads}>"
