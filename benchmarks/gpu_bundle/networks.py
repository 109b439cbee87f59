"""The bundle's networks in plain PyTorch, with seeded random weights. Both machines make them from this file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from gpu_bundle.files import DISTINCT, Arrays

TOKENS = 128
_PERIOD = 1021  # of all weights, so that compiled files compress. It is prime, so that no stride is a multiple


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


def _linear(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()})


class DecoderLayer(nn.Module):
    def __init__(self, width: int = 576, keys: int = 192, inner: int = 1536) -> None:
        super().__init__()
        self.self_attn = _linear(q=(width, width), k=(width, keys), v=(width, keys), o=(width, width))
        self.mlp = _linear(gate=(width, inner), up=(width, inner), down=(inner, width))
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(width, 1e-5) for _ in range(2))

    def forward(self, x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        normal = self.input_layernorm(x)
        *turned, value = (
            self.self_attn[f"{each}_proj"](normal).unflatten(2, (-1, 64)).transpose(1, 2) for each in "qkv"
        )
        turned = [each * cosines + each.roll(32, 3) * sines for each in turned]
        mixed = functional.scaled_dot_product_attention(*turned, value, is_causal=True, enable_gqa=True)
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        normal = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](functional.silu(self.mlp["gate_proj"](normal)) * self.mlp["up_proj"](normal))


class Decoder(nn.Module):
    """Four layers of SmolLM2-135M, with a smaller vocabulary. Its weights have the names of a checkpoint's."""

    def __init__(self, width: int = 576, layers: int = 4, vocabulary: int = 1000) -> None:
        super().__init__()
        self.config = {"model_type": "llama", "hidden_size": width, "intermediate_size": 1536, "rope_theta": 1e4}
        self.config |= {"num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3}
        self.config |= {"vocab_size": vocabulary, "max_position_embeddings": TOKENS, "rms_norm_eps": 1e-5}
        self.model, self.lm_head = nn.Module(), nn.Linear(width, vocabulary, bias=False)
        self.model.embed_tokens, self.model.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.model.layers = nn.ModuleList(DecoderLayer() for _ in range(layers))
        angles = torch.arange(TOKENS)[:, None] * 1e4 ** (-torch.arange(32) / 32)
        self.register_buffer("cosines", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sines", torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.model.embed_tokens(input_ids)
        for layer in self.model.layers:
            x = layer(x, self.cosines, self.sines)
        return self.lm_head(self.model.norm(x))


def _images(rng: np.random.RandomState) -> Arrays:
    """Each has a color of its own, or the mean over its pixels would leave them all alike."""
    return {"x": np.float32(rng.randint(-4, 5, (DISTINCT, 3, 224, 224)) + rng.randint(-5, 6, (DISTINCT, 3, 1, 1))) / 3}


def _texts(rng: np.random.RandomState) -> Arrays:
    kept = np.arange(TOKENS) < rng.randint(TOKENS // 4, TOKENS, (DISTINCT, 1))
    return {"ids": np.int64(rng.randint(0, 30522, (DISTINCT, TOKENS))), "kept": np.int64(kept)}


def _prompt(rng: np.random.RandomState) -> Arrays:
    return {"input_ids": np.int64(rng.randint(0, 1000, (1, TOKENS)))}


@dataclass(frozen=True)
class Network:
    """It draws from NumPy's old generator, whose numbers are the same in every version."""

    make: Callable[[], nn.Module]
    draw: Callable[[np.random.RandomState], Arrays]
    batches: tuple[int, ...]
    recipe: dict[str, Any]
    is_exact: bool = False  # whether all targets round alike
    portable_batch: int = 1  # at which Vulkan's portable lowering is timed too. Its buffers must fit any device

    def model(self) -> nn.Module:
        model, rng = self.make().eval().requires_grad_(False), np.random.RandomState(0)
        # Each row reaches the bounds, so equal numbers get equal codes.
        cycle = rng.standard_normal(_PERIOD).clip(-1.5, 1.5)
        cycle = np.float32(cycle - cycle.mean())
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                values = rng.normal(name.endswith("weight"), 0.05, len(parameter))
            else:
                gains = np.float32(rng.uniform(0.8, 1.4, (len(parameter), 1)) * parameter[0].numel() ** -0.5)
                values = gains * np.resize(np.roll(cycle, rng.randint(_PERIOD)), (len(gains), parameter[0].numel()))
            parameter.copy_(torch.from_numpy(values).reshape(parameter.shape))
        return model

    def samples(self) -> Arrays:
        return self.draw(np.random.RandomState(1))


# Equalizing would give each weight a code of its own.
_W8A8 = {"base": "w8a8", "activations": {"equalize": False, "correct_bias": False}}

NETWORKS = {
    "resnet50": Network(ResNet50, _images, (1, 32), _W8A8, is_exact=True),
    "minilm": Network(MiniLM, _texts, (1, 32), _W8A8, portable_batch=32),
    "decoder": Network(Decoder, _prompt, (1,), {"base": "w4a8"}),
}
