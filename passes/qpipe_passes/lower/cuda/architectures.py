"""Generations of NVIDIA GPUs, described by their `mma.sync` instructions.

In terms of 32-bit words, all of these have one layout. Lane `4 * g + q` holds word `q` of row `g` of each band of
eight rows, the same of column `g`, and the accumulators of row `g` in columns `2 * q` and `2 * q + 1`.
"""

from dataclasses import dataclass, replace

import numpy as np

from qpipe_passes.lower.gpu.weights import QUAD

SHARED_MEMORY = 48 << 10  # what a block gets on every GPU


@dataclass(frozen=True)
class Mma:
    """Adds the products of `bands` bands of rows with one band of columns, over `words` words in each lane."""

    row_type: str
    column_type: str
    accumulator: str
    bands: int
    words: int

    @property
    def depth(self) -> int:
        return QUAD * self.words * 4 // np.dtype(self.row_type).itemsize


@dataclass(frozen=True)
class Architecture:
    name: str
    instructions: tuple[Mma, ...]  # the one for float32 reads only the top 19 bits of each number: TF32
    copies_async: bool
    plain: bool = False  # emulate the GPU, so that any machine can test the kernels

    def spelled_out(self) -> "Architecture":
        return replace(self, plain=True)

    def mma(self, row_type: np.dtype) -> Mma | None:
        return next((each for each in self.instructions if each.row_type == row_type), None)


_SIGNED, _UNSIGNED = ("int8", "int8", "int32"), ("uint8", "int8", "int32")
_HALF, _TF32 = ("float16", "float16", "float32"), ("float32", "float32", "float32")
ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_80", tuple(Mma(*types, 2, 2) for types in (_SIGNED, _UNSIGNED, _HALF, _TF32)), True),
        Architecture("sm_75", (Mma(*_SIGNED, 1, 1), Mma(*_UNSIGNED, 1, 1), Mma(*_HALF, 2, 1)), False),
    )
}
