"""Models, from a checkpoint's folder or its name on Hugging Face. No code from a repository is run."""

from pyqpipe.loading.checkpoints.files import is_checkpoint
from pyqpipe.loading.checkpoints.reading import read_checkpoint

__all__ = ["is_checkpoint", "read_checkpoint"]
