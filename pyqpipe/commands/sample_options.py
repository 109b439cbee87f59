"""The options that turn images and sentences into samples. Every command that reads samples gets them."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import pyqpipe
from pyqpipe.support.files import check_output
from qpipe_dialect.errors import Error

_SOURCES = ("calibration", "data")  # the commands' parameters that hold samples
OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "resize": (str, "256|HxW", "Images: the shorter side, or both, before the crop at the centre."),
    "crop": (str, "224|HxW", "Images: the size of the crop, if the model takes any."),
    "normalize": (str, "NAME", "Images: imagenet, clip, symmetric (-1 to 1), unit (0 to 1) or none (0 to 255)."),
    "mean": (str, "R,G,B", "Images: what to subtract from pixels of 0 to 1."),
    "std": (str, "R,G,B", "Images: what to divide them by."),
    "interpolation": (str, "NAME", "Images: bilinear (the default), bicubic, lanczos or nearest."),
    "bgr": (bool, None, "Images: puts blue first."),
    "tokenizer": (Path, "FILE", "Sentences: a tokenizer.json or its folder, if the model has none."),
    "max_tokens": (
        int,
        "N",
        "Sentences: where to cut them; by default where the model says, or at 128. Text: a window, by default 512.",
    ),
    "limit": (int, "N", "Images, sentences and windows of text: takes at most so many, evenly spaced."),
}
_FOR_SENTENCES = {"tokenizer", "max_tokens"}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parsed(name: str, value: Any) -> Any:
    try:
        if name in ("resize", "crop"):
            sides = tuple(map(int, re.split(r"[xX,]", value)))
            return sides[0] if len(sides) == 1 else sides
        if name in ("mean", "std"):
            return tuple(map(float, value.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        raise Error(f"{_flag(name)} {value!r} cannot be read. Write it as {OPTIONS[name][1]}.") from None
    return value.lower() if isinstance(value, str) else value


def _converted(given: dict[str, Any], path: Path) -> Any:
    from pyqpipe.samples.sources import holds_images
    from pyqpipe.samples.text import TextFile

    if given.keys() <= {"limit", "max_tokens"} and path.is_file() and not holds_images(path):
        return TextFile(path, **given)
    if not given.keys() & _FOR_SENTENCES:
        return pyqpipe.Images(path, **given)
    if others := given.keys() - _FOR_SENTENCES - {"limit"}:
        raise Error(f"{_flag(min(others))} is for images, and --tokenizer for sentences. Give the options of one.")
    return pyqpipe.Sentences(path, **given)


def _apply(given: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Replaces the paths of images or sentences among the `arguments`. Arrays and statistics stay as they are."""
    from pyqpipe.samples.sources import is_raw

    used = False
    for name in _SOURCES:
        value = arguments.get(name)
        paths = value if isinstance(value, list) else [value] if value else []
        sources = [_converted(given, path) if is_raw(path) else path for path in paths]
        if sources != paths:
            arguments[name], used = sources if isinstance(value, list) else sources[0], True
    if not used:
        raise Error(f"{_flag(min(given))} is for images or sentences, and none are given. Leave it out.")
    if arguments.get("output") and "tokenizer" in given:
        check_output(arguments["output"], [given["tokenizer"], given["tokenizer"] / "tokenizer.json"])


def with_sample_options(command: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(command)
    if not any(name in signature.parameters for name in _SOURCES):
        return command

    @functools.wraps(command)
    def extended(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in OPTIONS}
        if given := {name: _parsed(name, value) for name, value in values.items() if value is not None}:
            _apply(given, arguments)
        command(**arguments)

    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(_flag(name), metavar=metavar, help=text)],
        )
        for name, (kind, metavar, text) in OPTIONS.items()
    ]
    extended.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
    extended.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in added}
    return extended
