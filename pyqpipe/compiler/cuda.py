"""The backend for CUDA. docs/targets.md gives the reasons behind the flags."""

import re

from pyqpipe.compiler import ptx
from pyqpipe.compiler.backend import Target
from pyqpipe.compiler.gpu import Gpu
from pyqpipe.compiler.mending.launches import Limits, mend_launches
from pyqpipe.compiler.mending.phases import Phases
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.drivers import CUDA
from pyqpipe.session.drivers.cuda import POOL_ADDRESS
from qpipe_dialect.errors import Error
from qpipe_passes.base import Pass
from qpipe_passes.lower.cuda.pool import AddPoolAddress
from qpipe_passes.lower.lower import PORTABLE

_IREE_CUDA = (75, 80, 86, 87, 89, 120, 121)  # the architectures that IREE describes
_LIMITS = Limits((2**31 - 1, 65535, 65535))


def _cuda(architecture: int, portable: bool = False) -> Target:
    """PTX runs on every later architecture, so one that IREE lacks takes an earlier one's."""
    if architecture < _IREE_CUDA[0]:
        raise Error(f"CUDA's sm_{architecture} is too old. The first that pyqpipe compiles for is cuda:sm_75.")
    base = architecture if architecture in _IREE_CUDA else next(n for n in (120, 80, 75) if n < architecture)
    flags = (
        "--iree-hal-target-device=cuda",
        f"--iree-cuda-target=sm_{base}",
        "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false",  # it has given wrong results on real GPUs
    )
    if portable:
        return Target(f"cuda:sm_{architecture}-portable", flags)
    return Target(f"cuda:sm_{architecture}", flags, f"sm_{min(base, 80)}")


def _capability(target: Target) -> int:
    return int(target.architecture.removeprefix("sm_"))


class Cuda(Gpu):
    driver = CUDA
    examples = ("cuda:sm_80", "cuda:portable")

    def at_hand(self, *, wide: bool = False) -> Target:
        return _cuda(CUDA.architecture or _IREE_CUDA[0])

    def parse(self, variant: str) -> Target | None:
        if variant == PORTABLE:
            return _cuda(_capability(self.at_hand()), portable=True)
        found = re.fullmatch(r"sm_?([0-9]{2,3})(-portable)?", variant)
        return _cuda(int(found[1]), bool(found[2])) if found else None

    def last_passes(self) -> list[Pass]:
        return [AddPoolAddress(POOL_ADDRESS)]

    def mend(self, target: Target, phases: Phases) -> list[str]:
        with phases.after("hal") as module:
            return mend_launches(module, _LIMITS, {})

    def misfit(self, target: Target, device: str) -> str | None:
        return f"it is for a later GPU than {device}" if _capability(target) > _capability(self.at_hand()) else None

    def check_without_device(self, compiled: Compiled) -> str:
        return ptx.assemble(compiled)
