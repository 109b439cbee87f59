"""From texts to a model's inputs."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.tokenizing import check_unicode, open_tokenizer
from pyqpipe.session.usage import TextRules
from qpipe_dialect.errors import Error

Texts = tuple[str, ...]  # one text, or a pair

# What a tokenizer can give an input, by a pattern for the input's name. The first that matches counts.
_ROLES = {"types": r"type|segment", "mask": r"mask", "positions": r"position", "ids": r"ids|token|word|^input|^x$|text"}


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


def roles_of(specs: Sequence[TensorSpec]) -> dict[TensorSpec, str]:
    roles: dict[TensorSpec, str] = {}
    for spec in specs:
        matching = (role for role, pattern in _ROLES.items() if re.search(pattern, spec.name, re.IGNORECASE))
        role = "ids" if len(specs) == 1 else next(matching, None)
        is_whole = role == "mask" or np.dtype(spec.dtype).kind in "iu"
        if role is None or role in roles.values() or len(spec.shape) not in (1, 2) or not is_whole:
            raise Error(
                f"Sentences cannot fill the model's input {spec}. They give input_ids, attention_mask, "
                "token_type_ids and position_ids. Give arrays."
            )
        roles[spec] = role
    if "ids" not in roles.values():
        raise Error("The model has no input for tokens, such as input_ids. Give arrays.")
    return roles


class TextInputs:
    """`tokenizer` is the content of a tokenizer.json, and `name` stands for it in messages."""

    def __init__(
        self, specs: Sequence[TensorSpec], tokenizer: bytes, rules: TextRules, name: str = "The model's tokenizer"
    ) -> None:
        self._roles, self._rules, self._name = roles_of(specs), rules, name
        self.length = next((spec.shape[-1] for spec in specs if isinstance(spec.shape[-1], int)), None)
        self.longest = min(self.length or rules.max_tokens, rules.max_tokens)
        self.has_mask = "mask" in self._roles.values()
        try:
            self._settings = json.loads(tokenizer)
            added = self._settings.get("added_tokens") or ()
            special = {token["content"].lower(): token["id"] for token in added}
            padding = self._settings.get("padding") or {}
            self._pad_id = int(padding.get("pad_id", special.get("[pad]", special.get("<pad>", 0))))
            self._pad_type = int(padding.get("pad_type_id", 0))
            self._pads_left = padding.get("direction", "Right").lower() == "left"
            cut = self._settings.get("truncation") or {}
            self._side, self._for_pairs = cut.get("direction", "Right"), cut.get("strategy", "LongestFirst")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Error(f"{name} is not a tokenizer ({str(error)[:100]}). Give the model's tokenizer.json.") from None
        self._libraries: dict[str, Any] = {}
        self.library = self._library("LongestFirst")

    def _library(self, strategy: str) -> Any:
        """It cuts and does not pad."""
        if strategy not in self._libraries:
            cut = {"direction": self._side, "max_length": self.longest, "strategy": strategy, "stride": 0}
            content = json.dumps(self._settings | {"padding": None, "truncation": cut})
            self._libraries[strategy] = open_tokenizer(content, self._name)
        return self._libraries[strategy]

    def tokenize(self, batch: Sequence[Texts], prompt: str | None = None) -> list[Tokens]:
        prompt = self._rules.prompt if prompt is None else prompt
        given = [(prompt + texts[0], texts[1]) if texts[1:] else prompt + texts[0] for texts in batch]
        # A file's strategy may name the second text, and then suits only pairs.
        library = self._library(self._for_pairs) if all(texts[1:] for texts in batch) else self.library
        try:
            encodings = library.encode_batch(given)
        except Exception as error:  # It raises nothing more specific.
            for text in (prompt, *(text for texts in batch for text in texts)):
                check_unicode(text)
            where = repr(batch[0][0][:40]) if len(batch) == 1 else "these texts"
            raise Error(f"The tokenizer fails on {where}: {error}. Check that it is the model's own.") from None
        most = self.longest
        return [Tokens(each.ids[:most] or [self._pad_id], each.type_ids[:most] or [0]) for each in encodings]

    def places(self, tokens: Tokens, length: int) -> slice:
        """Where a text lies in its row."""
        return slice(length - len(tokens.ids), length) if self._pads_left else slice(0, len(tokens.ids))

    def arrays(self, batch: Sequence[Tokens], length: int | None = None) -> dict[str, np.ndarray]:
        """A row for each text, padded to the model's length, or else to `length` or to the longest."""
        shape = len(batch), self.length or length or max(len(each.ids) for each in batch)
        ids, types, mask = np.full(shape, self._pad_id), np.full(shape, self._pad_type), np.zeros(shape, bool)
        for row, each in enumerate(batch):
            at = row, self.places(each, shape[1])
            ids[at], types[at], mask[at] = each.ids, each.types if self._rules.types else 0, True
        # The first token is at 0, wherever it lies.
        positions = np.maximum(np.arange(shape[1]) - mask.argmax(1)[:, None], 0)
        rows = {"ids": ids, "mask": mask, "types": types, "positions": positions}
        return {spec.name: rows[role] if spec.shape[1:] else rows[role][0] for spec, role in self._roles.items()}
