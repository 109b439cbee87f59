"""Rendered text for the PP-OCRv4 models: lines of WikiText-2 in the system's fonts, on tinted paper with some noise."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SHAPES = {"ocr-recognizer": (48, 320), "ocr-detector": (320, 640)}


def rendered(name: str, passages: list[str], seed: int) -> np.ndarray:
    """One image for each passage, from -1 to 1."""
    rng, (height, width), images = np.random.default_rng(seed), SHAPES[name], []
    fonts = sorted(Path("/usr/share/fonts").rglob("DejaVu*.ttf"))
    for passage in passages:
        image = Image.new("RGB", (width, height), tuple(rng.integers(200, 256, 3).tolist()))
        size = int(rng.integers(26, 38) if height < 64 else rng.integers(16, 32))
        font = ImageFont.truetype(fonts[rng.integers(len(fonts))], size) if fonts else ImageFont.load_default(size)
        for number, top in enumerate(range(3, height - size, 2 * size)):
            ink, line = tuple(rng.integers(0, 70, 3).tolist()), passage[30 * number :][: rng.integers(15, 50)]
            ImageDraw.Draw(image).text((int(rng.integers(2, width // 16)), top), line, ink, font)
        pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8))), np.float32)
        images.append(np.clip(pixels + rng.normal(0, rng.uniform(0, 4), pixels.shape), 0, 255).round())
    return (np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
