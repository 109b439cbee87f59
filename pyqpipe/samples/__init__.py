"""Arrays, images and sentences become batches here. Later steps see only those."""

from pyqpipe.samples.batches import Batch, Samples, read_samples

__all__ = ["Batch", "Samples", "read_samples"]
