"""From an image to a model's input."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.session.answering.pixels import from_pillow, open_image
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import ImageRules
from pyqpipe.support.extras import require
from qpipe_dialect.errors import Error

_MODES = {1: "L", 3: "RGB"}


def pair(size: Any) -> Any:
    return None if size is None else tuple(size) if isinstance(size, Sequence) else (size, size)


def _layout(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, bool, int, Any]:
    """The input, whether its channels come last, their number, and its height and width."""
    if len(specs) == 1 and len(specs[0].shape) in (3, 4):
        first, middle, last = specs[0].shape[-3:]
        if isinstance(first, int) and first in _MODES:
            return specs[0], False, first, (middle, last)
        if isinstance(last, int) and last in _MODES:
            return specs[0], True, last, (first, middle)
    raise Error(
        f"Images need a model with one input of 1 or 3 channels, and this one takes {'; '.join(map(str, specs))}. "
        "Fix the channels with --shape, or give arrays."
    )


class ImageInputs:
    def __init__(self, specs: Sequence[TensorSpec], rules: ImageRules) -> None:
        self.spec, self._is_last, channels, size = _layout(specs)
        self._rules, self._mode, crop = rules, _MODES[channels], pair(rules.crop)
        if crop and any(isinstance(own, int) and own != side for own, side in zip(size, crop, strict=True)):
            raise Error(f"The crop is {crop[0]}x{crop[1]}, but the model takes {self.spec}. Leave the crop out.")
        self._crop = crop = crop or (size if all(isinstance(side, int) for side in size) else None)
        if crop and rules.resize and any(a < b for a, b in zip(pair(rules.resize), crop, strict=True)):
            raise Error(f"Images resized to {rules.resize} do not cover {crop[0]}x{crop[1]}. Resize to at least that.")
        if any(len(numbers) not in (1, channels) for numbers in (rules.mean, rules.std)):
            raise Error(f"The model takes {channels} channel(s). Give one mean and std, or one for each channel.")

    def arrays(self, source: Any, notices: list[str]) -> dict[str, np.ndarray]:
        """Of one image: a path, one of Pillow's, or an array of uint8."""
        is_path = isinstance(source, str | os.PathLike)
        image = open_image(Path(source), self._mode, notices) if is_path else from_pillow(source, self._mode, notices)
        pixels = np.atleast_3d(self._fitted(image))[..., :: -1 if self._rules.bgr else 1]
        if np.dtype(self.spec.dtype).kind == "f":
            pixels = (pixels / 255 - self._rules.mean) / self._rules.std
        pixels = pixels if self._is_last else np.moveaxis(pixels, -1, 0)
        return {self.spec.name: pixels[None] if len(self.spec.shape) == 4 else pixels}

    def _fitted(self, image: Any) -> np.ndarray:
        size, crop, rules = (image.height, image.width), self._crop, self._rules
        if isinstance(rules.resize, Sequence):
            size = pair(rules.resize)
        elif least := pair(rules.resize) or crop:
            # In whole numbers, so that the side that decides comes out exact.
            new, old = least[0], size[0]
            if least[1] * size[0] > least[0] * size[1]:
                new, old = least[1], size[1]
            size = size[0] * new // old, size[1] * new // old
        pillow = require("PIL.Image", "images", "Reading images")
        pixels = np.asarray(image.resize(size[::-1], pillow.Resampling[rules.interpolation.upper()]))
        spare = (side - kept for side, kept in zip(size, crop or size, strict=True))
        top, left = (each // 2 if rules.rounds_down else round(each / 2) for each in spare)
        return pixels[top : top + crop[0], left : left + crop[1]] if crop else pixels
