"""`Generator`: a compiled language model with its cache and its tokenizer."""

import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral

import numpy as np

from pyqpipe.session.compiled import Compiled
from pyqpipe.session.generation.cache import CachingSession
from pyqpipe.session.generation.sampling import Sampler
from pyqpipe.session.generation.text import Prompt, Tokenizer, render_chat
from pyqpipe.session.language import TOKENIZER
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

CONTEXT = 4096


class Generator:
    """Has room for `context` tokens: by default 4,096, or as many as the model takes. It serves one text at a time."""

    def __init__(self, model: StrPath | Compiled, threads: int | None = None, context: int | None = None) -> None:
        self._session = CachingSession(model, threads)
        self._language = self._session.language
        longest = self._language.longest
        if context is not None and not (isinstance(context, Integral) and 1 <= context <= longest):
            raise Error(f"The context must be from 1 to the {longest:,} tokens that the model takes, not {context!r}.")
        self.context, self.threads = int(context or min(CONTEXT, longest)), self._session.threads
        self.has_chat_template = self._language.chat_template is not None
        self.was_cut = False  # whether the last answer ended before a stop token
        self._vocabulary = int(self._session.signature.outputs[0].shape[-1])
        self._tokens: list[int] = []
        self._lock = threading.RLock()

    @property
    def tokens(self) -> tuple[int, ...]:
        """The text so far, which `feed` goes on from."""
        return tuple(self._tokens)

    @property
    def cache_bytes(self) -> int:
        """The cache is set aside at the first token. On a CPU, only the part in use takes memory."""
        return self._session.cache_bytes

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if (content := self._session.attached(TOKENIZER)) is None:
            raise Error(
                f"The model's checkpoint had no {TOKENIZER}. Add one and build it again, or give tokens to feed."
            )
        return Tokenizer(content)

    def _check_room(self, count: int) -> None:
        if count > self.context:
            larger = f", or ask for a context of up to {self._language.longest:,}" * (
                self.context < self._language.longest
            )
            raise Error(f"The text needs {count:,} tokens, and the context holds {self.context:,}. Shorten it{larger}.")

    def _checked(self, tokens: Sequence[int] | np.ndarray) -> list[int]:
        try:
            array = np.asarray(tokens)
        except ValueError:  # a ragged list
            array = np.empty(0)
        if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
            raise Error("Tokens are a flat list of whole numbers, with at least one.")
        if (outside := array[(array < 0) | (array >= self._vocabulary)]).size:
            raise Error(f"There is no token {outside[0]}: the model's run from 0 to {self._vocabulary - 1}.")
        return list(array.tolist())

    def _logits(self, tokens: list[int], wanted: int) -> np.ndarray:
        self._check_room(len(tokens))
        with self._lock:
            logits, self._tokens = self._session.logits(tokens, wanted, self.context), tokens
        return logits

    def reset(self) -> None:
        """Empties the cache."""
        with self._lock:
            self._tokens = []
            self._session.clear()

    def feed(self, tokens: Sequence[int] | np.ndarray, all_logits: bool = False) -> np.ndarray:
        """Appends tokens, and gives the logits of the next one. With `all_logits`, there is a row after each."""
        new = self._checked(tokens)
        with self._lock:
            logits = self._logits(self._tokens + new, len(new) if all_logits else 1)
        return logits if all_logits else logits[0]

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Iterator[str]:
        """Yields pieces of the answer to a list of messages, or of the text that follows a string.

        The prompt is the whole conversation, and what the cache already holds of it is not computed again. The answer
        ends at one of `stop_tokens`, by default the model's own, or after `max_tokens`, by default all that fit.
        """
        sample = Sampler(temperature, top_k, top_p, seed)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise Error(f"max_tokens must be a whole number of 0 or more, not {max_tokens!r}.")
        stops = (
            self._language.stop_tokens if stop_tokens is None else (given := [*stop_tokens]) and self._checked(given)
        )
        is_plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else render_chat(self._language, prompt)
        if not (tokens := self._tokenizer.encode(text, add_special_tokens=is_plain)):
            raise Error("The prompt is empty. Give some text.")
        self._check_room(len(self._checked(tokens)) + (max_tokens != 0))
        count = self.context - len(tokens) if max_tokens is None else max_tokens

        def answer(text: list[int]) -> Iterator[int]:
            self.was_cut = False
            for _ in range(count):
                self._check_room(len(text) + 1)
                if (token := sample(self._logits(text, 1)[0])) in stops:
                    return
                self._tokens = text = [*text, token]
                yield token
            self.was_cut = True

        return self._tokenizer.stream(tokens if is_plain else (), answer(tokens))
