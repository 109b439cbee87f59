"""Keeps IREE's Vulkan queue from holding work back.

It holds back an allocation that must wait, and all that follows. Two threads then release that work, and race to signal
one semaphore. If the larger value comes first, the device is lost. So the host waits instead.
"""

from iree.compiler import ir

from pyqpipe.compiler.mending.helpers import Helpers
from pyqpipe.compiler.mending.phases import inside

_WAIT, _SIGNAL = 2, 3  # operands of both ops


def wait_around_allocations(module: ir.Module, helpers: Helpers) -> None:
    """An allocation starts only once its fence is reached, and all earlier memory is free."""
    for function in inside(module.operation, "util.func", "util.initializer"):
        for op in inside(function, "hal.device.queue.alloca"):
            with ir.InsertionPoint(op):
                helpers.wait_for(op.operands[_WAIT])
        for op in inside(function, "hal.device.queue.dealloca"):
            with ir.InsertionPoint.after(op):
                helpers.wait_for(op.operands[_SIGNAL])
