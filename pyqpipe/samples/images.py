"""A folder of images as samples."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.label_files import read_by_name
from pyqpipe.samples.raw import Prepared, RawSamples, check_count, classes_of, spread
from pyqpipe.samples.sources import IMAGE_SUFFIXES, natural_order, read_labels, skipped
from pyqpipe.session.answering.images import ImageInputs, pair
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import NOTHING, Carried, ImageRules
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
_MAX_SIDE = 1 << 14
_LABEL_FILES = ("labels.csv", "labels.tsv", "labels.txt", "labels.npy")

Size = int | tuple[int, int] | None


class _Unsaid(str):
    """A default, which gives way to the model's own choice."""


@dataclass(frozen=True)
class Images(RawSamples):
    """Each image is resized, cropped at its centre to the model's size, and normalized.

    A model from a checkpoint has its own rules for that, and an option here replaces one of them.
    """

    _: KW_ONLY
    resize: Size = None  # the shorter side, or the height and width; by default, just enough to cover the crop
    crop: Size = None  # for a model that takes any size
    normalize: str | None = None  # imagenet, clip, symmetric, unit or none, in place of `mean` and `std`
    mean: float | Sequence[float] | None = None  # for pixels from 0 to 1, in the model's order of channels
    std: float | Sequence[float] | None = None
    interpolation: str = _Unsaid("bilinear")
    bgr: bool = False
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        for name, size in ("resize", self.resize), ("crop", self.crop):
            sides = pair(size) or (1, 1)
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

    def _rules(self, own: ImageRules | None) -> ImageRules:
        """The model's `own`, with the options that were given."""
        resize = list(self.resize) if isinstance(self.resize, Sequence) else self.resize
        mean, std = (numbers.tolist() for numbers in self._numbers())
        given: dict[str, Any] = {
            "resize": resize,
            "crop": self.crop and list(pair(self.crop)),
            "mean": mean if self.normalize or self.mean is not None else None,
            "std": std if self.normalize or self.std is not None else None,
            "interpolation": None if isinstance(self.interpolation, _Unsaid) else self.interpolation,
            "bgr": self.bgr or None,
        }
        return replace(own or ImageRules(), **{name: value for name, value in given.items() if value is not None})

    def prepare(self, specs: Sequence[TensorSpec], carried: Carried = NOTHING) -> Prepared[Path]:
        own, notices = carried.usage.images, []
        if carried.tokenizer:
            raise Error(f"The model takes text, and {self} is read as images. Give a file of texts.")
        inputs = ImageInputs(specs, rules := self._rules(own))
        is_float = np.dtype(inputs.spec.dtype).kind == "f"
        unsaid = self.normalize is None and self.mean is None and self.std is None
        if not is_float and not (unsaid or self.normalize == "none"):
            raise Error(
                f"The model takes pixels as {inputs.spec.dtype}, which cannot be normalized. Leave that option out."
            )
        if is_float and unsaid and not own:
            notices.append(
                "Pixels were scaled to lie from 0 to 1. If the model was trained otherwise, give --normalize, or "
                "--mean and --std."
            )
        else:
            carried = replace(carried, usage=replace(carried.usage, images=rules))
        if own and rules != own:
            notices.append(f"The options for {self} replace the preprocessing that came with the model.")
        files = _find_files(Path(self.path), notices)
        labels = _find_labels(Path(self.path), files, carried.usage.labels, notices)
        sources = spread([(str(file), file, label) for file, label in zip(files, labels, strict=True)], self.limit)
        return Prepared(sources, partial(inputs.arrays, notices=notices), notices, carried)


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


def _find_labels(folder: Path, files: list[Path], names: list[str], notices: list[str]) -> Sequence[int | None]:
    present = {each.name.lower(): each for each in sorted(folder.glob("[lL]*")) if each.is_file()}
    listed = next((present[name] for name in _LABEL_FILES if name in present), None)
    if listed and (listed.suffix.lower() in (".csv", ".tsv") or _names_images(listed)):
        return read_by_name(listed, files, notices, names) or [None] * len(files)
    if listed:
        if (numbers := read_labels(listed)).shape != (len(files),):
            raise Error(f"{listed} has {numbers.size} labels for {len(files)} images. Give one for each.")
        return list(numbers)
    if all(len(file.relative_to(folder).parts) > 1 for file in files):
        classes = [file.relative_to(folder).parts[0] for file in files]
        named = classes_of(sorted(set(classes)), names, notices)
        if not (unknown := [name for name, number in named.items() if number is None]):
            return [named[name] for name in classes]
        places = {name: place for place, name in enumerate(named)}
        if names and (len(named) != len(names) or any(named[name] not in (None, places[name]) for name in named)):
            notices.append(f"The folders in {folder} give no labels: the model has no class {unknown[0]!r}.")
        elif len(places) > 1:
            notices.append(f"The {len(places)} folders in {folder} are taken as classes 0 and on, sorted by name.")
            return [places[name] for name in classes]
    return [None] * len(files)
