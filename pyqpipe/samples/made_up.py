"""Inputs that stand in for data. They only rank a model's layers, and set no number in it."""

from collections.abc import Sequence

import numpy as np

from pyqpipe.samples.batches import Batch
from pyqpipe.session.signature import TensorSpec

_SIDES = {2: 16000, 4: 224}  # of a free axis, by the input's rank: a second of sound, and an image
_LENGTH, _TOKENS = 256, 64


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    free = _SIDES.get(len(spec.shape), _LENGTH) if np.dtype(spec.dtype).kind == "f" else _TOKENS
    return tuple(size if isinstance(size, int) else free if axis else 1 for axis, size in enumerate(spec.shape))


def _pink(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Like photographs and spectra, it has the most power in slow changes. Rows of features are plain noise."""
    values = rng.standard_normal(shape)
    if len(shape) > 2:
        axes = tuple(range(1, len(shape)))
        frequencies = np.meshgrid(*(np.fft.fftfreq(size) for size in shape[1:]), indexing="ij", sparse=True)
        distances = np.sqrt(sum(np.square(each) for each in frequencies)) + 1 / max(shape[1:])
        values = np.fft.ifftn(np.fft.fftn(values, axes=axes) / distances, axes=axes).real
    return values / (values.std() or 1)


def made_up(specs: Sequence[TensorSpec], count: int) -> list[Batch] | str:
    """Or why there are none. Integers are indices, or a mask that has their shape and hides nothing."""
    rng, indexed = np.random.default_rng(0), {spec.shape for spec in specs if spec.bounds}
    for spec in specs:
        is_known = len(spec.shape) > 1 if np.dtype(spec.dtype).kind == "f" else spec.shape in indexed
        if not is_known or 0 in spec.shape:
            return f"the input {spec.name!r} cannot be made up"

    def values(spec: TensorSpec) -> np.ndarray:
        if spec.bounds:
            return rng.integers(max(spec.bounds[0], 0), spec.bounds[1], _shape(spec), endpoint=True)
        return _pink(rng, _shape(spec)) if np.dtype(spec.dtype).kind == "f" else np.ones(_shape(spec))

    return [Batch({spec.name: values(spec).astype(spec.dtype) for spec in specs}, 1) for _ in range(count)]
