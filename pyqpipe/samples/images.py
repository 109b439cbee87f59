"""A folder of images as samples."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.label_files import read_by_name
from pyqpipe.samples.pixels import open_image
from pyqpipe.samples.raw import Prepared, RawSamples, check_count, spread
from pyqpipe.samples.rows import class_number
from pyqpipe.samples.sources import IMAGE_SUFFIXES, natural_order, read_labels, skipped
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.extras import require
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error, suggest

# The mean and the deviation, for pixels from 0 to 1.
NORMALIZATIONS: dict[str, tuple[Any, Any]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "symmetric": (0.5, 0.5),
    "unit": (0, 1),
    "none": (0, 1 / 255),
}
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
_MODES = {1: "L", 3: "RGB"}
_MAX_SIDE = 1 << 14
_LABEL_FILES = ("labels.csv", "labels.tsv", "labels.txt", "labels.npy")

Size = int | tuple[int, int] | None


@dataclass(frozen=True)
class Images(RawSamples):
    """Each image is resized, cropped at its centre to the model's size, and normalized."""

    _: KW_ONLY
    resize: Size = None  # the shorter side, or the height and width; by default, just enough to cover the crop
    crop: Size = None  # for a model that takes any size
    normalize: str | None = None  # one of NORMALIZATIONS, in place of `mean` and `std`
    mean: float | Sequence[float] | None = None  # for pixels from 0 to 1, in the model's order of channels
    std: float | Sequence[float] | None = None
    interpolation: str = "bilinear"
    bgr: bool = False
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        for name, size in ("resize", self.resize), ("crop", self.crop):
            sides = _pair(size) or (1, 1)
            if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= _MAX_SIDE for side in sides):
                raise Error(f"The {name} is {size!r}. Give one size, or a height and a width, from 1 to {_MAX_SIDE}.")
        for value, known in (self.normalize or "unit", NORMALIZATIONS), (self.interpolation, _FILTERS):
            if value not in known:
                raise Error(f"{value!r} is not one of {', '.join(known)}. {suggest(str(value), known)}")
        if self.normalize and (self.mean is not None or self.std is not None):
            raise Error("A named normalization has its own mean and std. Give the name, or the numbers.")
        mean, std = self._numbers()
        if not (np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all()):
            raise Error("The mean must be finite, and the std above 0. Take both from the model's training.")
        if max(np.abs(mean).max(initial=0), std.max(initial=0)) > 2:
            raise Error("The mean and the std are for pixels from 0 to 1. Divide those for 0 to 255 by 255.")

    def _numbers(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = NORMALIZATIONS[self.normalize or "unit"]
        try:
            pairs = (self.mean, mean), (self.std, std)
            first, second = (np.array(own if given is None else given, np.float64).ravel() for given, own in pairs)
        except (TypeError, ValueError):
            raise Error("The mean and the std must be numbers. Give one, or one for each channel.") from None
        return first, second

    def prepare(self, specs: Sequence[TensorSpec]) -> Prepared[Path]:
        spec, last, channels, size = _layout(specs)
        crop, notices = _pair(self.crop), []
        if crop and any(isinstance(own, int) and own != side for own, side in zip(size, crop, strict=True)):
            raise Error(f"The crop is {crop[0]}x{crop[1]}, but the model takes {spec}. Leave the crop out.")
        crop = crop or (size if all(isinstance(side, int) for side in size) else None)
        if crop and self.resize and any(a < b for a, b in zip(_pair(self.resize), crop, strict=True)):
            raise Error(f"Images resized to {self.resize} do not cover {crop[0]}x{crop[1]}. Resize to at least that.")
        if any(len(numbers) not in (1, channels) for numbers in self._numbers()):
            raise Error(f"The model takes {channels} channel(s). Give one mean and std, or one for each channel.")
        unsaid = self.normalize is None and self.mean is None and self.std is None
        if np.dtype(spec.dtype).kind != "f" and not (unsaid or self.normalize == "none"):
            raise Error(f"The model takes pixels as {spec.dtype}, which cannot be normalized. Leave that option out.")
        if np.dtype(spec.dtype).kind == "f" and unsaid:
            notices.append(
                "Pixels were scaled to lie from 0 to 1. If the model was trained otherwise, give --normalize, or "
                "--mean and --std."
            )
        files = _find_files(Path(self.path), notices)
        labels = _find_labels(Path(self.path), files, notices)
        sources = spread([(str(file), file, label) for file, label in zip(files, labels, strict=True)], self.limit)
        return Prepared(sources, partial(self._sample, spec, last, channels, crop, notices), notices)

    def _sample(
        self, spec: TensorSpec, last: bool, channels: int, crop: Any, notices: list[str], path: Path
    ) -> dict[str, np.ndarray]:
        image = open_image(path, _MODES[channels], notices)
        pixels = np.atleast_3d(self._fitted(image, crop))[..., :: -1 if self.bgr else 1]
        if np.dtype(spec.dtype).kind == "f":
            mean, std = self._numbers()
            pixels = (pixels / 255 - mean) / std
        pixels = pixels if last else np.moveaxis(pixels, -1, 0)
        return {spec.name: pixels[None] if len(spec.shape) == 4 else pixels}

    def _fitted(self, image: Any, crop: tuple[int, int] | None) -> np.ndarray:
        size = image.height, image.width
        if isinstance(self.resize, Sequence):
            size = _pair(self.resize)
        elif least := _pair(self.resize) or crop:
            # In whole numbers, so that the side that decides comes out exact.
            new, old = least[0], size[0]
            if least[1] * size[0] > least[0] * size[1]:
                new, old = least[1], size[1]
            size = size[0] * new // old, size[1] * new // old
        pillow = require("PIL.Image", "images", "Reading images")
        pixels = np.asarray(image.resize(size[::-1], pillow.Resampling[self.interpolation.upper()]))
        top, left = (round((side - kept) / 2) for side, kept in zip(size, crop or size, strict=True))
        return pixels[top : top + crop[0], left : left + crop[1]] if crop else pixels


def _pair(size: Any) -> Any:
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


def _unreadable(error: OSError) -> None:
    raise Error(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")


def _find_files(folder: Path, notices: list[str]) -> list[Path]:
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        raise Error(f"There is no folder {folder}. Check the path.")
    files, strays = [], []
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents, *Path(parent).resolve().parents)}
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and Path(parent, name).resolve() not in above
        ]
        for path in (Path(parent, name) for name in names):
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
                files.append(path)
            elif path.parent != folder or path.name.lower() not in _LABEL_FILES:
                strays.append(str(path.relative_to(folder)))
    if not files:
        raise Error(f"{folder} holds no images. Put files in it that end in {', '.join(IMAGE_SUFFIXES)}.")
    notices += skipped(folder, sorted(strays), "an image")
    return sorted(files, key=lambda path: [natural_order(Path(part)) for part in path.parts])


def _names_images(listed: Path) -> bool:
    suffixes = "|".join(map(re.escape, IMAGE_SUFFIXES))
    return listed.suffix.lower() == ".txt" and bool(re.search(rf"(?im)^[^#\n]*({suffixes})\b", read_text(listed)))


def _find_labels(folder: Path, files: list[Path], notices: list[str]) -> Sequence[int | None]:
    present = {each.name.lower(): each for each in sorted(folder.glob("[lL]*")) if each.is_file()}
    listed = next((present[name] for name in _LABEL_FILES if name in present), None)
    if listed and (listed.suffix.lower() in (".csv", ".tsv") or _names_images(listed)):
        return read_by_name(listed, files, notices) or [None] * len(files)
    if listed:
        if (numbers := read_labels(listed)).shape != (len(files),):
            raise Error(f"{listed} has {numbers.size} labels for {len(files)} images. Give one for each.")
        return list(numbers)
    if all(len(file.relative_to(folder).parts) > 1 for file in files):
        classes = [file.relative_to(folder).parts[0] for file in files]
        if None not in (labels := [class_number(name) for name in classes]):
            return labels
        if len(places := {name: place for place, name in enumerate(sorted(set(classes)))}) > 1:
            notices.append(f"The {len(places)} folders in {folder} are taken as classes 0 and on, sorted by name.")
            return [places[name] for name in classes]
    return [None] * len(files)
