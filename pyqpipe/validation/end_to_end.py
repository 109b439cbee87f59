"""How far a compiled model's outputs may lie from the simulation's. docs/validation.md derives these numbers."""

from dataclasses import dataclass

MARGIN = 3.0  # dB: the compiled model may have twice the simulation's noise
EXACT_ENOUGH = 60.0  # dB: above it, the noise is float rounding and says nothing about the compiler
TIE_NOISE = 20.0  # dB: what flipped ties leave of a deep 8-bit model, for when no float model can tell


@dataclass(frozen=True)
class Limits:
    """The least signal-to-noise ratios of one output, in dB. That `to_simulated` also holds between two targets."""

    to_simulated: float
    to_float: float


def limits(simulated_to_float: float, *, model_rounds: bool, reference_rounds: bool) -> Limits:
    """A model that rounds activations turns float noise into whole steps, and may stray as far as it is from float."""
    quality = min(simulated_to_float, TIE_NOISE if reference_rounds else EXACT_ENOUGH)
    return Limits(quality - 2 * MARGIN if model_rounds else EXACT_ENOUGH - MARGIN, quality - MARGIN)
