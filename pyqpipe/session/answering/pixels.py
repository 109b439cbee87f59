"""An image file as 8-bit pixels. Pillow would clip deeper ones, and not scale them."""

from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.support.extras import require
from qpipe_dialect.errors import Error

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_OPAQUE = ("1", "L", "P", "RGB", "RGBX", "CMYK", "YCbCr", "LAB")
_WITH_ALPHA = {"LA": "LA", "La": "LA", "PA": "RGBA", "RGBA": "RGBA", "RGBa": "RGBA"}

# TIFF's tags.
_BITS, _COMPRESSION, _PHOTOMETRIC, _PLANES, _SAMPLE_FORMAT = 258, 259, 262, 284, 339


def _refusal(path: Path | str, kind: str) -> Error:
    return Error(f"{path} has {kind}. Save it with unsigned pixels of 8 or 16 bits, as a PNG say, or give arrays.")


def _check_tiff(path: Path, tags: Any) -> None:
    bits, sample_format = tags.get(_BITS, (1,)), tags.get(_SAMPLE_FORMAT, (1,))[0]
    if sample_format == 2 or (sample_format == 1 and bits[0] > 16):
        sign = "signed" if sample_format == 2 else "unsigned"
        raise _refusal(
            path, f"{sign} {bits[0]}-bit integer pixels, so it is not known which values are black and white"
        )
    if tags.get(_PLANES) == 2 and bits[0] > 8 and tags.get(_COMPRESSION, 1) == 1:
        raise _refusal(path, f"separate planes of {bits[0]}-bit pixels, which Pillow misreads")


def _deep_grey(path: Path | str, values: np.ndarray, tags: Any) -> np.ndarray:
    """Pillow has scaled all integers but TIFF's to 16 bits. Their high byte is what it keeps of colours."""
    if values.dtype.kind == "f":
        if not 0 <= values.min() <= values.max() <= 1 + 1e-6:
            raise _refusal(path, f"float pixels from {values.min():g} to {values.max():g}, and those must be 0 to 1")
        grey = np.rint(values * 255).astype(np.uint8)
    else:
        grey = (values >> (tags.get(_BITS, (16,))[0] - 8)).astype(np.uint8)
    return ~grey if tags.get(_PHOTOMETRIC) == 0 else grey  # 0 is white there


def _note(notices: list[str], notice: str, path: Path | str) -> None:
    if not any(each.startswith(notice) for each in notices):
        notices.append(f"{notice}, such as {path}.")


def _converted(image: Any, mode: str, name: Path | str, tags: Any, notices: list[str]) -> Any:
    if image.mode == "F" or image.mode.startswith("I"):
        image = require("PIL.Image", "images", "Reading images").fromarray(_deep_grey(name, np.asarray(image), tags))
    elif image.mode in _WITH_ALPHA or "transparency" in image.info:
        image = image.convert(_WITH_ALPHA.get(image.mode, "RGBA"))
        if image.getchannel("A").getextrema()[0] < 255:
            _note(notices, "Transparency is dropped, and the colours under it show, in images that have it", name)
    elif image.mode not in _OPAQUE:
        raise _refusal(name, f"pixels of Pillow's mode {image.mode}")
    return image.convert("RGB" if image.mode == "LAB" else mode).convert(mode)


def open_image(path: Path, mode: str, notices: list[str]) -> Any:
    """Upright, in Pillow's `mode` L or RGB."""
    pillow, operations = (require(f"PIL.{name}", "images", "Reading images") for name in ("Image", "ImageOps"))
    try:
        with pillow.open(path, formats=_FORMATS) as file:
            if tags := dict(file.tag_v2) if file.format == "TIFF" else {}:
                _check_tiff(path, tags)
            image = operations.exif_transpose(file)
            if file.format != "MPO" and getattr(file, "is_animated", False):  # A camera's MPO adds only previews.
                _note(notices, "Only the first frame is read of images that have several", path)
        return _converted(image, mode, path, tags, notices)
    except Error:
        raise
    except FileNotFoundError:
        raise Error(f"There is no image {str(path)[:200]}. Check the path.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, pillow.DecompressionBombError) as error:
        raise Error(f"{path} cannot be read as an image ({str(error)[:100]}). Remove it, or save it again.") from None


def from_pillow(image: Any, mode: str, notices: list[str]) -> Any:
    """The same for an image in memory, or for its pixels as Pillow's `fromarray` takes them."""
    pillow, operations = (require(f"PIL.{name}", "images", "Reading images") for name in ("Image", "ImageOps"))
    is_array = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim > 1
    if is_array and image.shape[2:] in ((), (3,), (4,)):
        image = pillow.fromarray(image)
    if not isinstance(image, pillow.Image) or not image.width * image.height:
        raise Error(
            f"{type(image).__name__} is no image here. Give a path, one of Pillow's images, or an array of uint8 "
            "as [height, width, 3]."
        )
    return _converted(operations.exif_transpose(image), mode, "an image in memory", {}, notices)
