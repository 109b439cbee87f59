"""What a backend answers for. `cpu.py`, `vulkan.py` and `cuda.py` each hold one, and `targets.py` lists them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from pyqpipe.compiler.mending.phases import Phases
from pyqpipe.session import Session
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.drivers import Driver
from qpipe_passes.base import Pass
from qpipe_passes.lower.lower import KERNEL_SETS, PORTABLE, Lower
from qpipe_passes.program import Program


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]
    isa: str = PORTABLE  # of our kernels
    features: tuple[str, ...] = ()  # that the processor must have
    machine: str = ""  # the processor's architecture; none for a GPU
    faster: tuple["Target", ...] = ()  # further variants in the same file, best first
    subgroup: int = 0  # the width that a GPU's subgroups must have, if the code uses them
    wide: bool = True  # whether it has 64-bit arithmetic

    @classmethod
    def of(cls, compiled: Compiled) -> "Target":
        """As much of a file's target as its name tells."""
        return cls(compiled.target, ())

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


@dataclass(frozen=True)
class Place:
    """The `device` that runs a target here, or else the `obstacle`, with its remedy."""

    device: str | None = None
    obstacle: str | None = None


class Runner(Protocol):
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...


class Backend(ABC):
    driver: Driver  # opens its device. Its `api` is what the targets' names start with
    named: ClassVar[tuple[Target, ...]] = ()  # the targets that are listed
    examples: ClassVar[tuple[str, ...]] = ()  # other names that it reads, to suggest

    @abstractmethod
    def at_hand(self, *, wide: bool = False) -> Target:
        """The target for this machine. `wide` says that the model has 64-bit types."""

    def parse(self, variant: str) -> Target | None:
        """The target for a variant that is not in `named`."""
        return None

    def passes(self, target: Target) -> list[Pass]:
        """What runs between the layout stage and the lowering."""
        return list(KERNEL_SETS[target.isa].preparation)

    def lowering(self, target: Target, *, plain: bool = False) -> Lower:
        faster = "+".join(each.isa for each in reversed(target.faster))
        return Lower(target.isa, plain, "+".join(target.features), faster, target.subgroup)

    def native_passes(self, target: Target) -> list[Pass]:
        """What follows the lowering if pyqpipe writes all the target's code. With none, IREE generates the rest."""
        return []

    def last_passes(self) -> list[Pass]:
        """What runs on the lowered program, just before IREE gets it."""
        return []

    def mend(self, target: Target, phases: Phases) -> list[str]:
        """Changes what IREE makes in its earlier phases, and returns notices."""
        return []

    def give_notices(self, program: Program, target: Target) -> None:
        """Tells what may be slow or wrong on the target, of a program that is about to be lowered."""
        return None

    def remedy(self, target: Target, *, wide: bool) -> str | None:
        """What to try first when IREE fails to compile a model."""
        return None

    @abstractmethod
    def place(self, target: Target) -> Place: ...

    def start(self, compiled: Compiled) -> Runner:
        return Session(compiled)

    def check_without_device(self, compiled: Compiled) -> str | None:
        """Checks a file that cannot run here as far as it can be, and says what was checked."""
        return None

    def can_profile(self, target: Target) -> bool:
        """Whether IREE's tools record the time of each kernel."""
        return False
