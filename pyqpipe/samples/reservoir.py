"""A few samples out of any number, in fixed memory."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from pyqpipe.samples.batches import Batch, Samples, read_samples
from pyqpipe.samples.layout import has_batch_axis
from pyqpipe.session.signature import TensorSpec


def singles(batch: Batch, specs: Sequence[TensorSpec]) -> list[Batch]:
    if not has_batch_axis(specs):
        return [batch]
    rows = (slice(row, row + 1) for row in range(batch.count))
    return [
        Batch(
            {name: array[row] for name, array in batch.inputs.items()},
            1,
            None if batch.labels is None else batch.labels[row],
        )
        for row in rows
    ]


class Reservoir:
    """It keeps those with the least digests, so the order and the size of the batches do not change the choice."""

    def __init__(self, specs: Sequence[TensorSpec], size: int) -> None:
        self._specs, self._size, self._kept = specs, size, dict[bytes, Batch]()

    def __len__(self) -> int:
        return len(self._kept)

    def passing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            for each in singles(batch, self._specs):
                inputs = {name: array.copy() for name, array in each.inputs.items()}  # a view holds its whole batch
                self._kept[hashlib.sha256(b"".join(x.tobytes() for x in inputs.values())).digest()] = Batch(inputs, 1)
            self._kept = dict(sorted(self._kept.items())[: self._size])
            yield batch

    def samples(self) -> Samples:
        return read_samples([each.inputs for each in self._kept.values()], self._specs)
