"""Float types of 8 and 4 bits, as tables that their bit patterns index."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class NarrowFloat:
    name: str
    dtype: type
    bits: int

    @cached_property
    def table(self) -> np.ndarray:
        """float16 holds every value exactly."""
        return np.arange(2**self.bits, dtype=np.uint8).view(self.dtype).astype(np.float16)

    @property
    def largest(self) -> float:
        return float(np.nanmax(self.table))

    @property
    def step(self) -> float:
        """Every value is a whole multiple of it."""
        return float(self.table[1])

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """Bit patterns. Ties go to the even one, and what is too large saturates."""
        return values.clip(-self.largest, self.largest).astype(np.float32).astype(self.dtype).view(np.uint8)


E4M3, E2M1 = NarrowFloat("e4m3", ml_dtypes.float8_e4m3fn, 8), NarrowFloat("e2m1", ml_dtypes.float4_e2m1fn, 4)
NARROW_FLOATS = E4M3, E2M1


def with_table(table: np.ndarray) -> NarrowFloat | None:
    return next((each for each in NARROW_FLOATS if np.array_equal(table.reshape(-1), each.table, equal_nan=True)), None)


def as_small_as_exact(scales: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return halves if np.array_equal(halves, scales) else scales.astype(np.float32)
