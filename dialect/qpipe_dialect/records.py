"""The dialect's attributes as plain Python values, which need no MLIR."""

from dataclasses import dataclass

import numpy as np

MIN_SCALE = 2.0**-60  # keeps the product of two scales, and each reciprocal, a normal float32
BLOCK_STEP = float(np.float32(1 / 127))  # the scale of a block of activations, as a share of its largest magnitude


@dataclass(frozen=True)
class Quantization:
    """How an activation is coded: `value = (code - zero_point) * scale`."""

    dtype: str
    scale: float
    zero_point: int

    @property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    @property
    def reciprocal(self) -> float:
        """Quantizing multiplies by this, since division is not exact on every device."""
        return float(np.float32(1 / self.scale))


@dataclass(frozen=True)
class Accumulation:
    """How a contraction adds its products up. Kernels are chosen by it. Types go by NumPy's names."""

    input: str
    weight: str  # of the numbers that its scales multiply: codes, a table's entries, or floats
    weight_bits: int  # of each of those
    block: int  # the steps along the depth that share their scales, or 0 for all
    accumulator: str


@dataclass(frozen=True)
class Step:
    """One elementwise step of a fused op's epilogue.

    `add` and `mul` take the op's next vector over the channels. Their `_residual` forms take its residual operand,
    whose codes `quantization` decodes if it is given.
    """

    kind: str
    numbers: tuple[float, ...] = ()
    quantization: Quantization | None = None


RESIDUAL_STEPS = ("add_residual", "mul_residual")
BINARY_STEPS = ("add", "mul", *RESIDUAL_STEPS)
STEP_NUMBERS = {  # every kind of step, and how many numbers it takes
    **dict.fromkeys(BINARY_STEPS, 0),
    "relu": 0,
    "clip": 2,
    "leaky_relu": 1,
    "sigmoid": 0,
    "tanh": 0,
    "silu": 0,
    "hard_sigmoid": 2,
    "hard_swish": 0,
    "gelu": 0,
    "gelu_tanh": 0,
    "round": 0,  # a quantize and a dequantize
    "quantize": 0,
}


@dataclass(frozen=True)
class Window:
    """Where a convolution or a pool reads, with one entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def reach(self, axis: int) -> int:
        return (self.sizes[axis] - 1) * self.dilations[axis] + 1

    def shrink(self, axis: int) -> int:
        """An input of length n gives `(n - shrink) // stride + 1` outputs."""
        return self.reach(axis) - self.before[axis] - self.after[axis]
