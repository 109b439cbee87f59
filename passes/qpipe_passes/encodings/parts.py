"""What passes hand to an encoding, and what they get back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect.packing import packed_size
from qpipe_dialect.tensors import tensor_type
from qpipe_dialect.weight_ops import SparseToDense
from qpipe_passes.numerics.palettes import Tables


@dataclass(frozen=True)
class Readers:
    """How the nodes that read a weight see it. Its axes are those of the first."""

    shape: tuple[int, ...]
    output_axis: int
    input_axis: int
    agree: bool  # on the output axis
    look_up: bool  # one of them is a Gather
    notice: Callable[[str], None]


@dataclass(frozen=True)
class Encoded:
    values: np.ndarray  # codes, indices or floats
    kept: np.ndarray | None = None  # what pruning leaves
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    tables: Tables | None = None
    channel_scale: np.ndarray | None = None  # of `scale`, where that holds codes


@dataclass(frozen=True)
class Parts:
    """Stores the tensors of one weight, each under the weight's key and a word of its own."""

    key: str
    shape: tuple[int, ...]
    store: Callable[[str, np.ndarray, int], ir.Value]

    @property
    def type(self) -> ir.Type:
        return tensor_type(self.shape, np.float32)

    def tensor(self, part: str, array: np.ndarray, bits: int = 8) -> ir.Value:
        return self.store(f"{self.key}.{part}", array, bits)

    def values(self, part: str, encoded: Encoded, bits: int) -> ir.Value:
        """All values, or a mask and the kept ones if that is smaller. What is not kept stands for 0 either way."""
        array = encoded.values
        if encoded.kept is not None:
            kept = encoded.kept.copy()
            kept.flat[0] |= not kept.any()  # no tensor is empty
            if packed_size(kept.size, 1) + packed_size(int(kept.sum()), bits) < packed_size(kept.size, bits):
                mask, values = self.tensor(f"{part}.mask", kept.view(np.uint8), 1), self.tensor(part, array[kept], bits)
                return SparseToDense(mask, values, tensor_type(array.shape, array.dtype)).output
        return self.tensor(part, array, bits)


def masked(weight: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    return weight if kept is None else np.where(kept, weight, np.float32(0))


def extent(block: Sequence[int], shape: Sequence[int]) -> str:
    """Says what shares a scale or a table."""
    if not any(block):
        return "per tensor"
    sizes = (size or length for size, length in zip(block, shape, strict=True))
    return "per channel" if sum(block) == 1 else f"in blocks of {'x'.join(map(str, sizes))}"
