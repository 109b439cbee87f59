"""What a model can be compiled for."""

import functools
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qpipe_dialect.errors import Error, suggest


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]
    isa: str = "portable"  # of our kernels
    features: tuple[str, ...] = ()  # that the processor must have, by IREE's names

    @property
    def runs_here(self) -> bool:
        return set(self.features) <= host_features()


def _cpu(name: str, cpu: str, isa: str, features: tuple[str, ...], extra: str = "") -> Target:
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
        *([f"--iree-llvmcpu-target-cpu-features={extra}"] if extra else []),
        *(["--iree-llvmcpu-target-triple=x86_64-unknown-unknown-eabi-elf"] if cpu.startswith("x86-64") else []),
    )
    return Target(f"cpu:{name}", flags, isa, features)


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")

# Levels rather than this very processor, so that a file runs on every machine of its kind. Best first.
_X86 = (
    _cpu("avx512-vnni", "x86-64-v4", "avx512-vnni", (*_V4, "avx512vnni"), "+avx512vnni"),
    _cpu("x86-64-v3", "x86-64-v3", "avx2", _V3),
    _cpu("x86-64-v2", "x86-64-v2", "portable", _V2),
)


@functools.cache
def host_features() -> frozenset[str]:
    import iree._runtime_libs

    tool = Path(iree._runtime_libs.__path__[0]) / "iree-cpuinfo"
    rows = (
        line.split() for line in subprocess.run([tool], capture_output=True, text=True, check=True).stdout.splitlines()
    )
    return frozenset(row[0] for row in rows if row[1:] == ["1"])


def _host() -> Target:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return next((target for target in _X86 if target.runs_here), _X86[-1])
    return _cpu(platform.machine().lower(), "host", "portable", ())


def find_target(name: "str | Target") -> Target:
    """`cpu` is the best level that this machine runs, and `cpu:portable` is the same without our kernels."""
    if isinstance(name, Target):
        return name
    host = _host()
    known = {"cpu": host, "cpu:portable": Target("cpu:portable", host.flags, "portable", host.features)}
    known |= {target.name: target for target in _X86}
    if str(name).lower() not in known:
        raise Error(f"There is no target {name!r}. {suggest(str(name), known)}")
    return known[name.lower()]
