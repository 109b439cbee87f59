"""Holds each launch in the host's program to the device's limits. IREE's runtime checks none of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from iree.compiler import ir

from pyqpipe.compiler.iree_compile import CompilerFault, node_in
from pyqpipe.compiler.mending.helpers import SLOT, Helpers
from pyqpipe.compiler.mending.phases import constant_of, inside, operand_groups, rebuild
from pyqpipe.compiler.mending.shaders import MOST_TURNS, Extras

_LAUNCH, _ALLOCATION, _RELEASE = "hal.command_buffer.dispatch", "hal.device.queue.alloca", "hal.device.queue.dealloca"
_WAIT, _SIGNAL = 2, 3  # the fences among the operands of the last two
_CALLS, _LOADING, _EMPTY = range(3)  # slots of the spare buffer: marks from calls and from loading, and no tensor

Binding = tuple[ir.Value, ...]  # a buffer, an offset and a length


@dataclass(frozen=True)
class Limits:
    grid: tuple[int, int, int]
    binding: int | None = None  # the bytes that every device can bind, where a binding has a length
    # IREE's Vulkan queue holds back an allocation that must wait, and two threads then race to signal one semaphore,
    # which can lose the device. So the host waits instead: before each allocation, and after each release.
    host_waits: bool = False


def _index(number: int) -> ir.Value:
    kind = ir.IndexType.get()
    return ir.Operation.create("arith.constant", [kind], attributes={"value": ir.IntegerAttr.get(kind, number)}).result


def _kernel(launch: ir.Operation) -> str:
    return str(launch.operands[2].owner.attributes["entry_point"].value[-1])


def _subject(launch: ir.Operation) -> str:
    node = node_in(str(launch.location))
    return f"node {node!r}" if node else f"the kernel {_kernel(launch)}"


class _Launches:
    def __init__(self, module: ir.Module, limits: Limits, extras: Mapping[str, Extras]) -> None:
        self.helpers, self.limits, self.extras = Helpers(module), limits, extras
        self.marks: dict[int, str] = {}
        self.largest: tuple[int, str] = 0, ""  # of the bindings over the limit whose length is fixed
        self._bindings: dict[tuple[ir.Block, Binding], Binding] = {}

    def _grid(self, launch: ir.Operation, counts: list[ir.Value]) -> list[ir.Value]:
        most, fixed = self.limits.grid, [constant_of(count) for count in counts]
        cause = f"needs more workgroups than the device's limit of {' x '.join(f'{count:,}' for count in most)}"
        if any(count is not None and count > limit for count, limit in zip(fixed, most, strict=True)):
            nodes = [node] if (node := node_in(str(launch.location))) else []
            raise CompilerFault(f"{_subject(launch)} {cause}. Use smaller sizes.", f"it {cause}", nodes)
        if all(fixed):
            return counts
        *counts, is_over = self.helpers.grid(counts, most)
        self.helpers.fail_if(is_over, f"{_subject(launch)} {cause}")
        return counts

    def _binding(self, launch: ir.Operation, binding: Binding, limit: int) -> Binding:
        key, length = (launch.block, binding), constant_of(binding[2])
        if key not in self._bindings:
            if length is None or length > limit:
                cause = "needs a larger buffer than the device can bind, its maxStorageBufferRange"
                self.helpers.fail_if(self.helpers.is_over_limit(binding[2], limit), f"{_subject(launch)} {cause}")
                self.largest = max(self.largest, (length or 0, _subject(launch)))
            # A kernel never reads an empty tensor, but Vulkan cannot bind one.
            self._bindings[key] = binding if length else tuple(self.helpers.or_spare(binding, _EMPTY))
        return self._bindings[key]

    def mend(self, launch: ir.Operation, slot: int) -> None:
        groups = operand_groups(launch)
        target, constants, extras = groups[:3], groups[6], self.extras.get(_kernel(launch), Extras())
        counts = self._grid(launch, [count for (count,) in groups[3:6]])
        bindings: list[Binding] = list(zip(*groups[7:], strict=True))[: len(groups[7]) - len(extras)]
        if self.limits.binding:
            bindings = [self._binding(launch, each, self.limits.binding) for each in bindings]
        if extras.spills:
            bindings.append((self.helpers.buffer_of(constants), _index(0), _index(4 * len(constants))))
            constants = []
        if extras.mark:
            bindings.append((self.helpers.spare(), _index(slot * SLOT), _index(SLOT)))
            cause = f"takes more than {MOST_TURNS:,} turns of its loops in one thread, after which lavapipe ends them"
            self.marks.setdefault(extras.mark, f"{_subject(launch)} {cause}")
        parts = [[binding[part] for binding in bindings] for part in range(3)]
        if (mended := [*target, *([count] for count in counts), constants, *parts]) != groups:
            rebuild(launch, mended)

    def mend_allocation(self, allocation: ir.Operation) -> None:
        if not constant_of(size := allocation.operands[-1]):  # no API allocates 0 bytes
            allocation.operands[len(allocation.operands) - 1] = self.helpers.not_empty(size)
        if self.limits.host_waits:
            self.helpers.wait_for(allocation.operands[_WAIT])

    def check_marks(self, function: ir.Operation) -> None:
        """Its kernels have ended when it returns."""
        with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
            self.helpers.clear(_CALLS)
        for end in inside(function, "util.return"):
            with ir.InsertionPoint(end):
                self.helpers.check_marks(_EMPTY, self.marks)


def _is_called_and_waits(function: ir.Operation) -> bool:
    return "iree.abi.stub" in function.attributes and "iree.abi.model" not in function.attributes


def mend_launches(module: ir.Module, limits: Limits, extras: Mapping[str, Extras]) -> list[str]:
    """Returns notices."""
    functions, launches = inside(module.operation, "util.func", "util.initializer"), _Launches(module, limits, extras)
    for function in functions:
        for op in inside(function, _LAUNCH, _ALLOCATION):
            with ir.InsertionPoint(op):
                if op.name == _LAUNCH:
                    launches.mend(op, _LOADING if function.name == "util.initializer" else _CALLS)
                else:
                    launches.mend_allocation(op)
        for op in inside(function, _RELEASE) if limits.host_waits else ():
            with ir.InsertionPoint.after(op):
                launches.helpers.wait_for(op.operands[_SIGNAL])
    for function in filter(_is_called_and_waits, functions) if launches.marks else ():
        launches.check_marks(function)
    size, subject = launches.largest
    cause = (
        f"so the model runs only on devices whose maxStorageBufferRange is as large. Some have {limits.binding or 0:,}"
    )
    return [f"{subject} binds a buffer of {size:,} bytes, {cause}"] if size else []
