"""A case is a folder: `case.json`, its arrays, and a compressed file for each target."""

import json
import lzma
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

PYTORCH = "pytorch"  # stands among a network's targets
DISTINCT = 3  # a batch repeats so many samples. It is odd, so that no tile's size is a multiple

Arrays = dict[str, np.ndarray]


@dataclass
class Case:
    """Either single ops side by side, or a network."""

    targets: list[str]
    ops: dict[str, tuple[str, float, float]] = field(default_factory=dict)  # by output: its op, rtol and atol
    network: str = ""
    batch: int = 1
    least_snr: float = 0.0
    cuts: dict[str, tuple[str, float]] = field(default_factory=dict)  # by tensor, in order: its node and its median

    def save(self, folder: Path, **arrays: Mapping[str, np.ndarray]) -> None:
        (folder / "case.json").write_text(json.dumps(asdict(self), indent=1))
        for role, named in arrays.items():
            np.savez_compressed(folder / f"{role}.npz", allow_pickle=False, **named)

    @staticmethod
    def load(folder: Path) -> "Case":
        return Case(**json.loads((folder / "case.json").read_text()))


def arrays(folder: Path, role: str) -> Arrays:
    with np.load(folder / f"{role}.npz") as stored:
        return dict(stored)


def repeated(array: np.ndarray, size: int) -> np.ndarray:
    return array[np.arange(size) % len(array)]


def packed(folder: Path, target: str, *, probe: bool = False) -> Path:
    """A probe returns the result of each op."""
    return folder / f"{target.replace(':', '-')}{'.probe' * probe}.vmfb.xz"


def unpack(path: Path, folder: Path) -> Path:
    with lzma.open(path) as small, (folder / path.stem).open("wb") as plain:
        shutil.copyfileobj(small, plain)
    return folder / path.stem
