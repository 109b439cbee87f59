"""What a pass is."""

from dataclasses import dataclass
from typing import ClassVar

from qpipe_passes.program import Program


@dataclass(frozen=True)
class Pass:
    """Valid IR in, valid IR out. A pass's fields are its options in a textual pipeline."""

    name: ClassVar[str]

    def __call__(self, program: Program) -> None:
        raise NotImplementedError
