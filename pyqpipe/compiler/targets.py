"""What a model can be compiled for. docs/targets.md gives the reasons behind the flags."""

import re
from dataclasses import dataclass, replace

from pyqpipe.session import hardware
from pyqpipe.session.drivers import CUDA, VULKAN
from pyqpipe.session.hardware import host_features
from qpipe_dialect.errors import Error, suggest


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]
    isa: str = "portable"  # of our kernels
    features: tuple[str, ...] = ()  # that the processor must have
    machine: str = ""  # the processor's architecture; none for a GPU
    faster: tuple["Target", ...] = ()  # further variants in the same file, best first
    subgroup: int = 0  # the width that a GPU's subgroups must have, if the code uses them
    wide: bool = True  # whether it has 64-bit arithmetic

    @property
    def api(self) -> str:
        return self.name.partition(":")[0]

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]

    @property
    def architecture(self) -> str:
        """Of a CUDA target, such as "sm_80"."""
        return self.variant.removesuffix("-portable")


def _cpu(
    name: str, machine: str, processor: str, isa: str = "portable", features: tuple[str, ...] = (), extra: str = ""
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
    _cpu("x86-64-v3", "x86_64", "x86-64-v3", "avx2", _V3),
    _cpu("x86-64-v2", "x86_64", "x86-64-v2", features=_V2),
)
_ARM = (
    _cpu("arm64-dotprod", "aarch64", "generic", "arm-dotprod", extra="dotprod"),
    _cpu("arm64", "aarch64", "generic"),
)


def _vulkan(name: str, subgroup: int = 0, *, wide: bool, threads: int) -> Target:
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
    flag = f'--iree-hal-target-device=#hal.device.target<"vulkan", [{executable}]>'
    return Target(f"vulkan:{name}", (flag,), subgroup=subgroup, wide=wide)


_GENERIC = _vulkan("generic", wide=False, threads=256)
_GENERIC_64 = _vulkan("generic64", wide=True, threads=256)
_NVIDIA = _vulkan("nvidia", 32, wide=True, threads=512)
_LLVMPIPE = _vulkan("llvmpipe", 8, wide=True, threads=512)

_IREE_CUDA = (75, 80, 86, 87, 89, 120, 121)  # the architectures that IREE describes


def _cuda(architecture: int, portable: bool = False) -> Target:
    """PTX runs on every later architecture, so one that IREE lacks takes an earlier one's."""
    if architecture < _IREE_CUDA[0]:
        raise Error(f"CUDA's sm_{architecture} is too old. The first that pyqpipe compiles for is cuda:sm_75.")
    base = architecture if architecture in _IREE_CUDA else next(n for n in (120, 80, 75) if n < architecture)
    flags = (
        "--iree-hal-target-device=cuda",
        f"--iree-cuda-target=sm_{base}",
        "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false",  # it has given wrong sums on real GPUs
    )
    if portable:
        return Target(f"cuda:sm_{architecture}-portable", flags)
    return Target(f"cuda:sm_{architecture}", flags, f"sm_{min(base, 80)}")


NAMED = (*_X86, *_ARM, _GENERIC, _GENERIC_64, _NVIDIA, _LLVMPIPE)


def missing_features(target: Target) -> list[str]:
    """What this processor lacks, for a target of its own architecture."""
    return [feature for feature in target.features if feature not in host_features()]


def _host() -> Target:
    levels = [target for target in (*_X86, *_ARM) if target.machine == hardware.machine()]
    if not levels:
        return _cpu(hardware.machine(), hardware.machine(), "host")
    return next((target for target in levels if not missing_features(target)), levels[-1])


def _vulkan_at_hand(wide: bool) -> Target:
    device = VULKAN.name or ""
    if "NVIDIA" in device:
        return _NVIDIA
    if device.startswith("llvmpipe") and "256 bits" in device:
        return _LLVMPIPE
    return _GENERIC_64 if wide else _GENERIC


def _combined(names: list[str]) -> Target:
    known = [target.variant for target in _X86]
    for name in names:
        if name not in known:
            raise Error(f"Only x86 variants can share a file, and {name!r} is not one. {suggest(name, known)}")
    *faster, base = chosen = [target for target in _X86 if target.variant in names]
    return replace(base, name="cpu:" + "+".join(target.variant for target in chosen[::-1]), faster=tuple(faster))


def find_target(name: "str | Target", *, wide: bool = False) -> Target:
    """`cpu`, `vulkan` and `cuda` stand for what this machine has. `wide` says that the model has 64-bit types."""
    if isinstance(name, Target):
        return name
    wanted, named = str(name).lower(), {target.name: target for target in NAMED}
    if wanted in named:
        return named[wanted]
    if wanted == "cpu":
        return _host()
    if wanted == "cpu:portable":
        return replace(_host(), name=wanted, isa="portable")
    if wanted.startswith("cpu:") and "+" in wanted:
        return _combined([part.removeprefix("cpu:") for part in wanted.split("+")])
    if wanted == "vulkan":
        return _vulkan_at_hand(wide)
    if wanted in ("cuda", "cuda:portable"):
        return _cuda(CUDA.architecture or _IREE_CUDA[0], wanted != "cuda")
    if found := re.fullmatch(r"cuda:sm_?([0-9]{2,3})(-portable)?", wanted):
        return _cuda(int(found[1]), bool(found[2]))
    hint = suggest(wanted, ["cpu", "vulkan", "cuda", "cuda:sm_80", "cuda:portable", "cpu:portable", *named])
    raise Error(f"There is no target {name!r}. {hint} `pyqpipe targets` lists them all.")
