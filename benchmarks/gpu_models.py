"""The GPU benchmark's models in plain PyTorch, with seeded random weights: time does not depend on their values.

Both machines make the same models and inputs from this file, so that only compiled files have to travel.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

TOKENS = 128
DISTINCT = 7  # a batch repeats so many samples. It is prime, so that no tile's size is a multiple

Samples = dict[str, np.ndarray]


class Chain(nn.Module):
    """Matmuls between two widths, like the feed-forward blocks of a transformer."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in itertools.pairwise(widths)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(channels, width, 1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, stride, 1), nn.ReLU(inplace=True)),
            nn.Conv2d(width, 4 * width, 1),
        )
        self.shortcut = nn.Conv2d(channels, 4 * width, 1, stride) if channels != 4 * width else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x), inplace=True)


class ResNet50(nn.Module):
    """With its batch norms folded into the convolutions, as for inference."""

    def __init__(self) -> None:
        super().__init__()
        layers, channels = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
        for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
            for number in range(count):
                layers.append(Bottleneck(channels, width, 2 if width > 64 and not number else 1))
                channels = 4 * width
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second = (nn.LayerNorm(width, 1e-12) for _ in range(2))

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        parts = (each(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value))
        if torch.compiler.is_exporting():  # as a model with eager attention exports
            query, key, value = parts
            mixed = (query @ key.transpose(2, 3) * query.shape[3] ** -0.5 + mask).softmax(3) @ value
        else:
            mixed = functional.scaled_dot_product_attention(*parts, mask)
        x = self.first(x + self.mix(mixed.transpose(1, 2).flatten(2)))
        return self.second(x + self.feed(x))


class MiniLM(nn.Module):
    """The shape of all-MiniLM-L6-v2."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(30522, width), nn.LayerNorm(width, 1e-12)
        self.positions = nn.Parameter(torch.empty(TOKENS, width))
        self.layers = nn.ModuleList(Encoder(width, 12) for _ in range(6))

    def forward(self, ids: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words(ids) + self.positions)
        mask = (kept[:, None, None, :].to(x.dtype) - 1) * 10000
        for layer in self.layers:
            x = layer(x, mask)
        return x


def _rows(width: int) -> Callable[[np.random.RandomState, int], Samples]:
    return lambda rng, count: {"x": np.float32(rng.standard_normal((count, width)))}


def _images(rng: np.random.RandomState, count: int) -> Samples:
    """Each has a color of its own, or the mean over its pixels would leave them all alike."""
    return {"x": np.float32(rng.standard_normal((count, 3, 224, 224)) + rng.uniform(-2, 2, (count, 3, 1, 1)))}


def _texts(rng: np.random.RandomState, count: int) -> Samples:
    kept = np.arange(TOKENS) < rng.randint(TOKENS // 4, TOKENS, (count, 1))
    return {"ids": np.int64(rng.randint(0, 30522, (count, TOKENS))), "kept": np.int64(kept)}


@dataclass(frozen=True)
class Family:
    """It draws from NumPy's old generator, whose numbers are the same in every version."""

    make: Callable[[], nn.Module]
    draw: Callable[[np.random.RandomState, int], Samples]
    batches: tuple[int, ...]
    has_float_sums: bool = False  # even in w8a8

    def model(self) -> nn.Module:
        model, rng = self.make().eval().requires_grad_(False), np.random.RandomState(0)
        for name, parameter in model.named_parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.05
            middle = 1 if parameter.ndim == 1 and name.endswith("weight") else 0
            parameter.copy_(torch.from_numpy(rng.normal(middle, spread, tuple(parameter.shape))))
        return model

    def samples(self, count: int, seed: int = 1) -> Samples:
        return self.draw(np.random.RandomState(seed), count)

    def batch(self, size: int) -> Samples:
        return {name: repeated(array, size) for name, array in self.samples(DISTINCT).items()}


def repeated(array: np.ndarray, size: int) -> np.ndarray:
    return array[np.arange(size) % DISTINCT]


FAMILIES = {
    "chain": Family(lambda: Chain([768, 3072] * 12 + [768]), _rows(768), (128, 4096)),
    "resnet50": Family(ResNet50, _images, (1, 32)),
    "minilm": Family(MiniLM, _texts, (1, 32), has_float_sums=True),
    "tiny": Family(lambda: Chain([64, 48]), _rows(64), (9,)),  # to try the benchmark itself
}
