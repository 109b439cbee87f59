"""The backend for processors. docs/targets.md gives the reasons behind the flags."""

from dataclasses import replace

from pyqpipe.compiler import emulator
from pyqpipe.compiler.backend import Backend, Place, Runner, Target
from pyqpipe.session import hardware
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.drivers import CPU
from qpipe_dialect.errors import Error, suggest
from qpipe_passes.base import Pass
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.lower import PORTABLE
from qpipe_passes.lower.native.fusion import FuseLoops
from qpipe_passes.lower.native.host import TidyHost
from qpipe_passes.lower.native.library import LinkKernels
from qpipe_passes.lower.onnx.lower import LowerOnnx
from qpipe_passes.program import Program


def _cpu(
    name: str, machine: str, processor: str, isa: str = PORTABLE, features: tuple[str, ...] = (), extra: str = ""
) -> Target:
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={processor}",
        *([f"--iree-llvmcpu-target-cpu-features=+{extra}"] if extra else []),
        *([f"--iree-llvmcpu-target-triple={machine}-unknown-unknown-eabi-elf"] if processor != "host" else []),
    )
    return Target(f"cpu:{name}", flags, isa, (*features, extra) if extra else features, machine)


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")

# Levels rather than this very processor, so that a file runs on every machine of its kind. Best first.
_X86 = (
    _cpu("avx512-vnni", "x86_64", "x86-64-v4", "avx512-vnni", _V4, "avx512vnni"),
    _cpu("avx-vnni", "x86_64", "x86-64-v3", "avx-vnni", _V3, "avxvnni"),
    _cpu("x86-64-v4", "x86_64", "x86-64-v4", "avx512", _V4),
    _cpu("x86-64-v3", "x86_64", "x86-64-v3", "avx2", _V3),
    _cpu("x86-64-v2", "x86_64", "x86-64-v2", features=_V2),
)
_ARM = (
    _cpu("arm64-dotprod", "aarch64", "generic", "arm-dotprod", extra="dotprod"),
    _cpu("arm64", "aarch64", "generic"),
)


def _missing_features(target: Target) -> list[str]:
    """What this processor lacks, for a target of its own architecture."""
    return [feature for feature in target.features if feature not in hardware.host_features()]


def _combined(names: list[str]) -> Target:
    known = [target.variant for target in _X86]
    for name in names:
        if name not in known:
            raise Error(f"Only x86 variants can share a file, and {name!r} is not one. {suggest(name, known)}")
    *faster, base = chosen = [target for target in _X86 if target.variant in names]
    return replace(base, name="cpu:" + "+".join(target.variant for target in chosen[::-1]), faster=tuple(faster))


def _is_emulated(target: Target) -> bool:
    return target.machine == "aarch64" != hardware.machine()


class Cpu(Backend):
    driver = CPU
    named = (*_X86, *_ARM)
    examples = ("cpu:portable",)

    def at_hand(self, *, wide: bool = False) -> Target:
        levels = [target for target in self.named if target.machine == hardware.machine()]
        if not levels:
            return _cpu(hardware.machine(), hardware.machine(), "host")
        return next((target for target in levels if not _missing_features(target)), levels[-1])

    def parse(self, variant: str) -> Target | None:
        if variant == PORTABLE:
            return replace(self.at_hand(), name=f"cpu:{PORTABLE}", isa=PORTABLE)
        return _combined([part.removeprefix("cpu:") for part in variant.split("+")]) if "+" in variant else None

    def native_passes(self, target: Target) -> list[Pass]:
        if target.isa not in ISAS:
            return []
        machine = "arm_64" if target.machine == "aarch64" else target.machine
        return [LowerOnnx(native=True), TidyHost(), FuseLoops(target.isa), LinkKernels(f"embedded-elf-{machine}")]

    def give_notices(self, program: Program, target: Target) -> None:
        if target.isa == PORTABLE:
            base = "its lowest variant" if target.faster else target.name
            program.notices.append(f"{base} has no tuned kernels, so every op takes the portable lowering")

    def place(self, target: Target) -> Place:
        if _is_emulated(target):
            missing = emulator.what_to_install()
            return Place(obstacle=f"to emulate Arm: {missing}") if missing else Place(f"{emulator.QEMU}, an emulator")
        if target.machine != hardware.machine():
            return Place(obstacle=f"this processor is {hardware.machine()}")
        lacks = _missing_features(target)
        return Place(obstacle=f"this processor lacks {', '.join(lacks)}") if lacks else Place("this processor")

    def start(self, compiled: Compiled) -> Runner:
        emulated = [target.name for target in self.named if _is_emulated(target)]
        return emulator.Emulator(compiled) if compiled.target in emulated else super().start(compiled)

    def can_profile(self, target: Target) -> bool:
        return not target.faster
