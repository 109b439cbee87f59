"""Every depth and mode of image is scaled rightly, or refused by name."""

import struct

import numpy as np
import pytest

from pyqpipe import Error
from pyqpipe.session.answering.pixels import open_image

Image = pytest.importorskip("PIL.Image", reason="Pillow is not installed")

GREY = np.array([[0, 17, 68, 119], [136, 187, 238, 255]])


def scaled(most):
    return np.rint(GREY / 255 * most).astype(int)


def tiff(data, bits, sample_format=1, photometric=1, order="<", more=None):
    tags = {256: 4, 257: 2, 258: bits, 259: 1, 262: photometric, 273: 8, 279: len(data), 339: sample_format}
    entries = [
        struct.pack(order + "HHIHH", tag, 3, 1, value, 0) for tag, value in sorted((tags | (more or {})).items())
    ]
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return head + data + struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)


def raw(values, dtype):
    return values.astype(dtype).tobytes()


FILES = {
    **{f"pgm to {most}": b"P5 4 2 %d " % most + raw(scaled(most), ">u2") for most in (1023, 4095, 65535)},
    "pgm to 15": b"P5 4 2 15 " + raw(scaled(15), "u1"),
    "pgm as text": b"P2 4 2 1000 " + " ".join(map(str, scaled(1000).flat)).encode() + b"\n",
    "16-bit ppm": b"P6 4 2 65535 " + raw(scaled(65535).repeat(3), ">u2"),
    "pfm": b"Pf 4 2 -1.0\n" + raw(GREY[::-1] / 255, "<f4"),
    "float tiff": tiff(raw(GREY / 255, "<f4"), 32, 3),
    "big-endian float tiff": tiff(raw(GREY / 255, ">f4"), 32, 3, order=">"),
    "16-bit tiff": tiff(raw(scaled(65535), "<u2"), 16),
    "big-endian tiff": tiff(raw(scaled(65535), ">u2"), 16, order=">"),
    "tiff whose zero is white": tiff(raw(65535 - scaled(65535), "<u2"), 16, photometric=0),
    "12-bit tiff": tiff(bytes.fromhex("".join(f"{value:03x}" for value in scaled(4095).flat)), 12),
}


def assert_grey(path, tolerance=0):
    for mode in "L", "RGB":
        actual = np.atleast_3d(open_image(path, mode, notices := [])).astype(int)
        assert np.abs(actual - GREY[..., None]).max() <= tolerance and not notices


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_depths(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    assert_grey(tmp_path / "image")


@pytest.mark.parametrize("mode", ["L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_modes(tmp_path, mode):
    grey = Image.fromarray(GREY.astype(np.uint8))
    image = grey.convert("RGB").convert(mode) if mode == "LAB" else grey.convert(mode)
    image.save(tmp_path / "a.tif", compression="tiff_lzw")
    assert_grey(tmp_path / "a.tif", tolerance=int(mode == "LAB"))  # 8 bits of lightness lie on another grid


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(raw(GREY, "<f4"), 32, 3), "float pixels from 0 to 255"),
        (tiff(raw(GREY * np.nan, "<f4"), 32, 3), "float pixels from nan"),
        (tiff(raw(GREY, "i1"), 8, 2), "signed 8-bit"),
        (tiff(raw(GREY, "<i2"), 16, 2), "signed 16-bit"),
        (tiff(raw(GREY, "<i4"), 32, 2), "signed 32-bit"),
        (tiff(raw(GREY, "<u4"), 32), "unsigned 32-bit"),
        (tiff(raw(GREY.repeat(3), "<u2"), 16, photometric=2, more={277: 3, 284: 2}), "separate planes of 16-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_one_scale_is_refused(tmp_path, content, message):
    (tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(Error, match=message):
        open_image(tmp_path / "a.tif", "RGB", [])


def test_lost_frames_and_transparency_are_said_once(tmp_path):
    frames, notices = [Image.new("RGBA", (2, 2), (value, 0, 0, 9)) for value in (50, 200)], []
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    for _ in range(2):
        assert open_image(tmp_path / "a.png", "RGB", notices).getpixel((0, 0)) == (50, 0, 0)
    assert [notice.split()[0] for notice in notices] == ["Only", "Transparency"]
