"""`Encoder`: from texts or images to vectors."""

from typing import Any

import numpy as np

from pyqpipe.session.answering.batching import Batcher
from pyqpipe.session.compiled import Compiled
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error, suggest


class Encoder:
    """A compiled encoder, with the tokenizer or the preprocessing of its checkpoint. Threads may share one.

    `prompts` holds the checkpoint's prompts by name, and `max_tokens` is where it cuts a text.
    """

    def __init__(self, model: StrPath | Compiled, threads: int | None = None) -> None:
        self._batcher = batcher = Batcher(model, threads)
        if batcher.usage.task != "vectors" or batcher.usage.output is None:
            other = "Run it in a Classifier" if batcher.usage.task else "Build it from its checkpoint, or use a Session"
            raise Error(f"{batcher.name} does not say how to make one vector of an input. {other}.")
        self._output, self.threads = batcher.usage.output, batcher.session.threads
        self.prompts = dict(batcher.usage.text.prompts) if batcher.usage.text else {}
        self.max_tokens = batcher.texts.longest if batcher.texts else None

    def encode(self, inputs: Any, *, prompt_name: str | None = None, prompt: str | None = None) -> np.ndarray:
        """A row for each text or image, in their order, pooled and normalized as the checkpoint says.

        One input outside a list gives one vector. An image is a path, one of Pillow's, or an array of uint8. Before
        each text goes `prompt`, or the checkpoint's prompt of that name, or else its default one.
        """
        if prompt_name is not None:
            if prompt is not None:
                raise Error("Give a prompt or a prompt's name, and not both.")
            if prompt_name not in self.prompts:
                remedy = suggest(str(prompt_name), self.prompts) if self.prompts else "Give the text itself as prompt=."
                raise Error(f"The checkpoint has no prompt {prompt_name!r}. {remedy}")
            prompt = self.prompts[prompt_name]
        if prompt is not None and not (isinstance(prompt, str) and self._batcher.texts):
            raise Error("A prompt is a string, for a model that takes text.")
        listed, is_one = self._batcher.listed(inputs)
        vectors = [row.values.ravel() for row in self._batcher.rows(listed, self._output, prompt)]
        if not vectors:
            [spec] = (each for each in self._batcher.session.signature.outputs if each.name == self._output)
            return np.empty((0, np.prod([size for size in spec.shape[1:] if isinstance(size, int)])), spec.dtype)
        return vectors[0] if is_one else np.stack(vectors)
