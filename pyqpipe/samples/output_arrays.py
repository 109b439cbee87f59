"""Gathers the outputs of many calls into one .npz file."""

import zipfile
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from pyqpipe.samples.batches import Batch
from pyqpipe.support.files import StrPath, writing


class OutputArrays:
    def __init__(self) -> None:
        self.count = 0
        self.notices: list[str] = []
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._without_batch_axis: set[str] = set()

    def add(self, batch: Batch, outputs: Mapping[str, np.ndarray]) -> None:
        self.count += batch.count
        for name, array in outputs.items():
            self._parts[name].append(batch.unpadded(array))
            if self._parts[name][-1].shape[:1] != (batch.count,):
                self._without_batch_axis.add(name)

    def _joined(self, name: str) -> dict[str, np.ndarray]:
        parts = self._parts[name]
        if name in self._without_batch_axis and len(parts) > 1:
            parts = [part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) == 1:
            return {name: np.concatenate(parts) if len(parts) > 1 else parts[0]}
        self.notices.append(f"{name!r} differs in shape from sample to sample, so each is saved as '{name}.NUMBER'")
        return {f"{name}.{number}": row for number, row in enumerate(row for part in parts for row in part)}

    def save(self, path: StrPath) -> dict[str, tuple[int, ...]]:
        """Returns the arrays' shapes. `np.savez` is not used, since it takes names such as "file" for its own."""
        arrays = {key: array for name in self._parts for key, array in self._joined(name).items()}
        with writing(path) as (temporary,), zipfile.ZipFile(temporary, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return {name: array.shape for name, array in arrays.items()}
