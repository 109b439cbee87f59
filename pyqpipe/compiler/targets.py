"""The backends, and their targets by name."""

from pyqpipe.compiler.backend import Backend, Target
from pyqpipe.compiler.cpu import Cpu
from pyqpipe.compiler.cuda import Cuda
from pyqpipe.compiler.vulkan import Vulkan
from qpipe_dialect.errors import Error, suggest

__all__ = ["BACKENDS", "NAMED", "Target", "backend_of", "find_target"]

BACKENDS: dict[str, Backend] = {backend.driver.api: backend for backend in (Cpu(), Vulkan(), Cuda())}
NAMED = tuple(target for backend in BACKENDS.values() for target in backend.named)


def backend_of(target: Target) -> Backend:
    return BACKENDS[target.api]


def find_target(name: "str | Target", *, wide: bool = False) -> Target:
    """`cpu`, `vulkan` and `cuda` stand for what this machine has. `wide` says that the model has 64-bit types."""
    if isinstance(name, Target):
        return name
    wanted, named = str(name).lower(), {target.name: target for target in NAMED}
    if wanted in named:
        return named[wanted]
    if wanted in BACKENDS:
        return BACKENDS[wanted].at_hand(wide=wide)
    api, _, variant = wanted.partition(":")
    if api in BACKENDS and (found := BACKENDS[api].parse(variant)):
        return found
    examples = [example for backend in BACKENDS.values() for example in backend.examples]
    hint = suggest(wanted, [*BACKENDS, *examples, *named])
    raise Error(f"There is no target {name!r}. {hint} `pyqpipe targets` lists them all.")
