"""A module that is loaded on a device, in one process."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import iree.runtime as rt
import numpy as np

from pyqpipe.session.compiled import ENTRY_POINT, VM, LoadedModule
from pyqpipe.session.device_arrays import DeviceArray
from pyqpipe.session.devices import Call, Device
from pyqpipe.session.inputs import Shape

Array = TypeVar("Array")
Fetch = Callable[[Device, rt.HalBufferView, str], Array]


class Context:
    def __init__(self, device: Device, loaded: LoadedModule) -> None:
        self.device, self._outputs, module = device, loaded.signature.outputs, loaded.module
        self._held = device.use(
            lambda: device.hold(
                loaded, device.held.objects, rt.VmContext(VM, [rt.create_hal_module(VM, device.hal), module])
            )
        )
        self._last_shapes: list[Shape] = []
        device.use(lambda: device.set_up(self._function))

    def _function(self, name: str) -> Call | None:
        def call(*numbers: int) -> rt.VmVariantList:
            arguments = rt.VmVariantList(len(numbers))
            for number in numbers:
                arguments.push_int(number)
            return self._results(self._held.objects[0].module.lookup_function(name), arguments, 1)

        return call if self._held.objects[0].module.lookup_function(name) else None

    def _results(self, function: rt.VmFunction, arguments: rt.VmVariantList, count: int) -> rt.VmVariantList:
        """Calls IREE's context directly, which takes half the time of its FunctionInvoker."""
        results = rt.VmVariantList(count)
        self._held.objects[2].invoke(function, arguments, results)
        return results

    def number(self, function: rt.VmFunction) -> int:
        """The result of a function that takes nothing."""
        return self.device.use(lambda: int(self._results(function, rt.VmVariantList(0), 1).get_variant(0)))

    def call(
        self, arrays: Sequence[np.ndarray | DeviceArray], fetch: Fetch[Array], name: str = ENTRY_POINT
    ) -> dict[str, Array]:
        return self.device.use(lambda: self._call(arrays, fetch, name))

    def _call(self, arrays: Sequence[np.ndarray | DeviceArray], fetch: Fetch[Array], name: str) -> dict[str, Array]:
        shapes = [array.shape for array in arrays]
        if shapes != self._last_shapes:
            # The allocator reuses only blocks of equal size, so those of other shapes would pile up.
            self.device.trim()
            self._last_shapes = shapes
        arguments = rt.VmVariantList(len(arrays))
        for array in arrays:
            arguments.push_ref(
                (array.view if isinstance(array, DeviceArray) else self.device.upload_for_call(array)).ref
            )
        function = self._held.objects[0].module.lookup_function(name)
        results, outputs = self._results(function, arguments, len(self._outputs)), {}
        for index, spec in enumerate(self._outputs):  # A comprehension's cell would outlive the cleared frame.
            outputs[spec.name] = fetch(self.device, results.get_as_object(index, rt.HalBufferView), spec.dtype)
        return outputs
