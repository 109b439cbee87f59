"""The backend for Vulkan. docs/targets.md gives the reasons behind the flags."""

from dataclasses import replace

from pyqpipe.compiler.backend import Target
from pyqpipe.compiler.gpu import Gpu
from pyqpipe.compiler.mending.launches import Limits, mend_launches
from pyqpipe.compiler.mending.phases import Phases
from pyqpipe.compiler.mending.shaders import mend_shaders
from pyqpipe.session.drivers import VULKAN
from pyqpipe.session.drivers.vulkan import LEAST_BOUND, MOST_BOUND
from qpipe_passes.base import Pass
from qpipe_passes.lower.lower import PORTABLE
from qpipe_passes.lower.portable.separate import SeparateOperands
from qpipe_passes.lower.vulkan.block import MOST_BLOCKS
from qpipe_passes.program import Program

_PUSH_CONSTANTS = 32  # words that every device has
# Our MLIR and IREE's spell this one attribute differently.
_THREAD_ID = '"gpu.thread_id"() <{dimension = #gpu<dim x>}>', '"gpu.thread_id"() <{dimension = #gpu.dim<x>}>'


def _vulkan(name: str, kernels: str, subgroup: int = 0, *, wide: bool, threads: int) -> Target:
    """IREE's own descriptions lack 8-bit storage, or assume a width of subgroups, or use matrix instructions that
    NVIDIA's driver rejects. `wide` adds 64-bit arithmetic, which phones lack.
    """
    processor = (
        f"compute = {'fp64|int64|' if wide else ''}fp32|fp16|int32|int16|int8, storage = b64|b32|b16|b8, "
        f"subgroup = {'shuffle|arithmetic' if subgroup else 'none'}, dot = dp4xi8toi32, "
        f"subgroup_size_choices = [{subgroup or 32}], max_workgroup_sizes = [{threads}, {threads}, 64], "
        f"max_thread_count_per_workgroup = {threads}, max_workgroup_memory_bytes = {threads * 64}, "
        "max_workgroup_counts = [65535, 65535, 65535]"
    )
    gpu = f'#iree_gpu.target<arch = "{name}", features = "spirv:v1.6,cap:Shader", wgp = <{processor}>>'
    executable = f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{iree_codegen.target_info = {gpu}}}>'
    flag = f'--iree-hal-target-device=gpu=#hal.device.target<"vulkan", [{executable}]>'
    direct = "--iree-hal-indirect-command-buffers=false"  # with free sizes, indirect ones have written to other tensors
    pieces = f"--iree-stream-resource-max-allocation-size={LEAST_BOUND}"  # of the weights, which are bound whole
    return Target(f"vulkan:{name}", (flag, direct, pieces), f"vulkan-{kernels}", subgroup=subgroup, wide=wide)


_GENERIC = _vulkan("generic", "small", wide=False, threads=256)
_GENERIC_64 = _vulkan("generic64", "large", wide=True, threads=256)
_NVIDIA = _vulkan("nvidia", "large", 32, wide=True, threads=512)
_LLVMPIPE = _vulkan("llvmpipe", "software", 8, wide=True, threads=512)


class Vulkan(Gpu):
    driver = VULKAN
    named = (_GENERIC, _GENERIC_64, _NVIDIA, _LLVMPIPE)
    examples = ("vulkan:portable", "vulkan:generic-portable")

    def at_hand(self, *, wide: bool = False) -> Target:
        device = self.driver.name or ""
        if "NVIDIA" in device:
            return _NVIDIA
        if device.startswith("llvmpipe") and "256 bits" in device:
            return _LLVMPIPE
        return _GENERIC_64 if wide else _GENERIC

    def parse(self, variant: str) -> Target | None:
        named = {f"{each.variant}-{PORTABLE}": each for each in self.named}
        base = self.at_hand(wide=True) if variant == PORTABLE else named.get(variant)
        return base and replace(base, name=f"{base.name}-{PORTABLE}", isa=PORTABLE)

    def last_passes(self) -> list[Pass]:
        return [SeparateOperands()]

    def mend(self, target: Target, phases: Phases) -> list[str]:
        phases.source.write_text(phases.source.read_text("utf-8").replace(*_THREAD_ID), "utf-8")
        is_nvidia = target.subgroup == _NVIDIA.subgroup  # its guard keeps the file off lavapipe
        with phases.after("executable-targets") as module:
            extras = mend_shaders(module, _PUSH_CONSTANTS, guard_loops=not is_nvidia)
        with phases.after("hal") as module:
            limits = Limits((MOST_BLOCKS,) * 3, MOST_BOUND if is_nvidia else LEAST_BOUND, host_waits=True)
            return mend_launches(module, limits, extras)

    def give_notices(self, program: Program, target: Target) -> None:
        if target.subgroup:
            program.notices.append(
                f"{target.name} is for one kind of device. For a file that all run, use {_GENERIC.name}"
            )

    def remedy(self, target: Target, *, wide: bool) -> str | None:
        return f"The model has 64-bit types, so first try {_GENERIC_64.name}." if wide and not target.wide else None

    def misfit(self, target: Target, device: str) -> str | None:
        return None if target.subgroup in (0, self.at_hand().subgroup) else f"it is for other devices than {device}"
