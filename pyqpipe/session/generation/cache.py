"""A language model's cache on its device, and the calls that fill it."""

import json
import math

import numpy as np

from pyqpipe.session.compiled import IREE_ERRORS, Compiled, iree_reason
from pyqpipe.session.device_arrays import DeviceArray
from pyqpipe.session.language import LANGUAGE, Language
from pyqpipe.session.session import Session
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

_CHUNK = 256  # tokens in a call, which bounds the memory for activations


class CachingSession(Session):
    """Calls the functions of the pass add-generation, which also describes the cache."""

    def __init__(self, model: StrPath | Compiled, threads: int | None) -> None:
        super().__init__(model, threads)
        cache, language = map(self.attached, ("cache.json", LANGUAGE))
        if cache is None or language is None:
            raise Error(f"{self._path} was not made from a language model's checkpoint. Run it in a Session.")
        self._cache, self.language = json.loads(cache), Language.from_json(language)
        self._layers: list[DeviceArray] = []
        self._held: list[int] = []  # the tokens whose keys and values those hold

    @property
    def cache_bytes(self) -> int:
        return sum(math.prod(layer.shape) * layer.dtype.itemsize for layer in self._layers)

    def clear(self) -> None:
        self._held = []

    def _call(self, tokens: list[int], wanted: int) -> np.ndarray:
        start, count = len(self._held), len(tokens)
        inputs = [np.array([tokens], np.int32), np.arange(start, start + count, dtype=np.int32)[None]]
        rows = [np.arange(count - wanted, count, dtype=np.int32)] if count > 1 else []
        [logits] = self._opened.call(
            [*inputs, *rows, *self._layers],
            lambda device, view, dtype: device.download(view, dtype),
            "feed" if rows else "step",
        ).values()
        self._held += tokens
        return logits[0]

    def _logits(self, tokens: list[int], wanted: int, capacity: int) -> np.ndarray:
        device, first = self._context().device, len(tokens) - wanted
        if not self._layers or self._layers[0].device is not device:  # a forked child has a new one
            self.clear()
            rows, dtype = capacity + -capacity % self._cache["block"], self._cache["dtype"]
            self._layers = [DeviceArray.empty(device, (rows, *shape), dtype) for shape in self._cache["shapes"]]
        kept = min(len(self._held), first)
        if tokens[:kept] != self._held[:kept]:
            kept = next(at for at in range(kept) if tokens[at] != self._held[at])
        del self._held[kept:]
        parts = []
        for start in range(kept, len(tokens), _CHUNK):
            chunk = tokens[start : start + _CHUNK]
            count = min(start + len(chunk) - first, len(chunk))
            logits = self._call(chunk, max(count, 1))  # GPUs refuse an empty tensor
            parts += [logits] * (count > 0)
        return np.concatenate(parts) if parts[1:] else parts[0]

    def logits(self, tokens: list[int], wanted: int, capacity: int) -> np.ndarray:
        """A row for each of the last `wanted` of a whole text's tokens. As much as it can comes from the cache."""
        try:
            return self._logits(tokens, wanted, capacity)
        except IREE_ERRORS as error:
            failure = iree_reason(error)
        raise Error(f"{self._path} failed to run: {failure}. If memory is short, ask for a smaller context.")
