"""Finds or downloads a checkpoint's folder, and reads its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from pyqpipe.support.extras import require
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

HUB = "hf:"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = (
    *(CONFIG, INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja"),
)
_FLOATS = ("F32", "F16", "BF16")


def is_checkpoint(path: Path) -> bool:
    """A folder of ONNX files has a config.json too, and gets the ONNX reader's advice."""
    if path.as_posix().startswith(HUB):
        return True
    return any((path / name).is_file() for name in (WEIGHTS, INDEX, *[CONFIG] * (not any(path.glob("*.onnx")))))


def fetch(path: Path, names: list[str]) -> Path:
    """The checkpoint's folder. If it is on the hub, those of the files that it has are downloaded."""
    if not path.as_posix().startswith(HUB):
        return path
    hub = require("huggingface_hub", "text", "Downloading a model")
    repository, _, revision = path.as_posix().removeprefix(HUB).partition("@")
    try:
        return Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=names))
    except Exception as error:  # The errors of the client, its transport and the disk share no other base.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
        raise Error(
            f"it cannot be downloaded ({cause}). Write its name as hf:OWNER/NAME[@REVISION], check the network, and "
            "set HF_TOKEN if the model is gated."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        fields = json.loads(read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise Error(f"{path.name} is not JSON ({error}). Download or save it again.") from None
    if not isinstance(fields, dict):
        raise Error(f"{path.name} holds no settings. Download or save it again.")
    return fields


def shard_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not places or not isinstance(places, dict):
        raise Error(f"{INDEX} has no weight_map. Download or save it again.")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise Error(f"{INDEX} names {name!r}, which is not a file in the model's folder. Put the weights there.")
    return sorted(set(places.values()))


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    stamp: tuple[int, int]

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _FLOATS:
            raise Error(f"{self.key} has type {self.dtype}. Give a checkpoint in float32, float16 or bfloat16.")
        if self.shape != shape:
            raise Error(
                f"{self.key} has shape {list(self.shape)}, and {CONFIG} makes it {list(shape)}. "
                "Take both files from one model."
            )

    def read(self) -> np.ndarray:
        """In float32. The file is opened each time, since the pages of one that stays mapped stay resident."""
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise Error(f"{self.path} has changed since the model was loaded. Load it again.")
        with safe_open(self.path, "numpy") as file:
            return file.get_tensor(self.key).astype(np.float32, copy=False)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def list_tensors(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise Error(
            f"{path.name} is missing. pyqpipe reads weights only from safetensors, since a pickle can run code. "
            "Download that file, or write it with transformers' save_pretrained."
        )
    try:
        with safe_open(path, "numpy") as file:
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                key: Stored(path.absolute(), key, part.get_dtype(), tuple(part.get_shape()), _stamp(path))
                for key, part in parts.items()
            }
    except (SafetensorError, OSError) as error:
        raise Error(f"{path.name} is damaged, truncated or a Git LFS pointer ({error}). Download it again.") from None
