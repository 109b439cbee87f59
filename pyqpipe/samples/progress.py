"""A progress bar over samples."""

from collections.abc import Iterator

from pyqpipe.samples.batches import Batch, Samples
from pyqpipe.support.progress import count_up


def track(samples: Samples, description: str) -> Iterator[Batch]:
    with count_up(description, samples.total) as advance:
        for batch in samples:
            yield batch
            advance(batch.count)
