"""Generations of NVIDIA GPUs, described by their `mma.sync` instructions.

In terms of 32-bit words, all of these have one layout. Lane `4 * g + q` holds word `q` of row `g` of each band of
eight rows, the same of column `g`, and the sums of row `g` in columns `2 * q` and `2 * q + 1`.
"""

from dataclasses import dataclass, replace

import numpy as np

WARP = 32
BAND = 8  # rows or columns
QUAD = 4  # the lanes that share a row
SHARED_MEMORY = 48 << 10  # what a block gets on every GPU


@dataclass(frozen=True)
class Mma:
    """Adds the products of `bands` bands of rows with one band of columns, over `words` words in each lane."""

    row_type: str
    bands: int
    words: int

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.row_type).kind != "f"

    @property
    def column_type(self) -> str:
        return "int8" if self.is_integer else self.row_type

    @property
    def sum_type(self) -> str:
        return "int32" if self.is_integer else "float32"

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


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_80", tuple(Mma(name, 2, 2) for name in ("int8", "uint8", "float16", "float32")), True),
        Architecture("sm_75", (Mma("int8", 1, 1), Mma("uint8", 1, 1), Mma("float16", 2, 1)), False),
    )
}
