"""Finds or downloads a checkpoint's folder, and reads its files."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from pyqpipe.loading.checkpoints.settings import Settings
from pyqpipe.support.extras import require
from pyqpipe.support.progress import in_a_log
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

HUB = "hf:"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODULES, PREPROCESSOR = "modules.json", "preprocessor_config.json"
# sentence-transformers takes the first of these that has settings. All but the first are of its early versions.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SMALL_FILES = (
    *(CONFIG, INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", PREPROCESSOR, MODULES, *TRANSFORMER_CONFIGS, "config_sentence_transformers.json"),
)
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_FLOATS = ("F32", "F16", "BF16")


def is_checkpoint(path: Path) -> bool:
    """A folder whose ONNX file has another name than the usual gets the ONNX reader's advice."""
    if path.as_posix().startswith(HUB):
        return True
    has_config = (path / CONFIG).is_file() and ((path / _ONNX_FILES[1]).is_file() or not any(path.glob("*.onnx")))
    return has_config or any((path / name).is_file() for name in (WEIGHTS, INDEX))


def is_plain_name(name: object) -> bool:
    """Whether it names something right inside a folder."""
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name and "\\" not in name


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty if there is no such file."""
    try:
        fields = json.loads(read_text(path)) if path.exists() else kind()
    except (ValueError, RecursionError) as error:
        raise Error(f"{path.name} is not JSON ({error}). Download or save it again.") from None
    if not isinstance(fields, kind):
        raise Error(f"{path.name} holds no settings. Download or save it again.")
    return fields


@contextmanager
def _bars(shown: bool) -> Iterator[None]:
    """The hub's client draws its own, also for files of a few bytes, and also into a log."""
    switches = require("huggingface_hub.utils", "text", "Downloading a model")
    if hides := not shown and not switches.are_progress_bars_disabled():
        switches.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            switches.enable_progress_bars()


class Checkpoint:
    """A folder, or a repository on the hub, of which only the files that are asked for are downloaded."""

    def __init__(self, path: Path) -> None:
        self._path, self._asked, self.folder = path, list[str](), path
        self.fetch(list(_SMALL_FILES))
        self.config = self.settings(CONFIG, needed=not (self.folder / CONFIG).is_file() and not self.own_onnx())

    def fetch(self, patterns: list[str], *, large: bool = False) -> None:
        """Those of the files that it has."""
        self._asked += patterns
        if not patterns or not self._path.as_posix().startswith(HUB):
            return
        hub = require("huggingface_hub", "text", "Downloading a model")
        repository, _, revision = self._path.as_posix().removeprefix(HUB).partition("@")
        wanted = [CONFIG, *patterns]  # The client warns if nothing matches.
        try:
            with in_a_log(lambda: f"Downloading {', '.join(patterns[:2])}"), _bars(large and sys.stderr.isatty()):
                self.folder = Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=wanted))
        except Exception as error:  # The errors of the client, its transport and the disk share no other base.
            cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
            raise Error(
                f"it cannot be downloaded ({cause}). Write its name as hf:OWNER/NAME[@REVISION], check the network, "
                "and set HF_TOKEN if the model is gated."
            ) from None

    def sources(self) -> tuple[Path, ...]:
        """The files that may have been read."""
        return tuple(path for pattern in self._asked for path in self.folder.glob(pattern))

    def settings(self, name: str, *, needed: bool = False) -> Settings:
        if needed and not (self.folder / name).is_file():
            raise Error(f"it has no {name}. Give a whole checkpoint, as its library saves it.")
        return Settings(read_json(self.folder / name), file=name)

    def own_onnx(self) -> Path | None:
        for name in _ONNX_FILES:
            self.fetch([f"{name}*"], large=True)  # with any external data
            if (self.folder / name).is_file():
                return self.folder / name
        return None

    def shards(self) -> list[str]:
        if (self.folder / WEIGHTS).exists() or not (self.folder / INDEX).exists():
            return [WEIGHTS]
        places = read_json(self.folder / INDEX).get("weight_map")
        if not places or not isinstance(places, dict):
            raise Error(f"{INDEX} has no weight_map. Download or save it again.")
        for name in (name for name in places.values() if not is_plain_name(name)):
            raise Error(f"{INDEX} names {name!r}, which is not a file in the model's folder. Put the weights there.")
        return sorted(set(places.values()))

    def tensors(self, names: list[str]) -> dict[str, "Stored"]:
        self.fetch(names, large=True)
        return {key: each for name in names for key, each in _list_tensors(self.folder / name, name).items()}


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


def _list_tensors(path: Path, name: str) -> dict[str, Stored]:
    if not path.is_file():
        raise Error(
            f"{name} is missing. pyqpipe reads weights only from safetensors, since a pickle can run code. "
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
        raise Error(f"{name} is damaged, truncated or a Git LFS pointer ({error}). Download it again.") from None
