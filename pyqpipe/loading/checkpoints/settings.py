"""The settings in a checkpoint's file. Each is honoured, known to have no effect, refused, or named in a notice."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from qpipe_dialect.errors import Error

# These serve training, other heads, other libraries or bookkeeping.
_HARMLESS = re.compile(
    r"_.*|.*_(token_id|pdrop|dropout|version)|summary_.*|.*dtype|id2label|label2id|initializer_range|use_cache|n_ctx"
    r"|task_specific_params|pretraining_tp|reorder_and_upcast_attn|is_llama_config|transformers\.js_config"
    r"|gradient_checkpointing|n_special|predict_special_tokens|max_window_layers"
    r"|(.*_)?dropout(_prob)?|output_(past|attentions|hidden_states)|finetuning_task|tie_weights_|tie_word_embeddings"
    r"|sinusoidal_pos_embds|directionality|pooler_.*|chunk_size_feed_forward|problem_type|num_labels|return_dict"
)


class Settings:
    def __init__(self, fields: Mapping[str, Any], prefix: str = "", *, file: str = "config.json") -> None:
        self._fields, self._prefix, self._file, self._read = fields, prefix, file, set[str]()

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def ignore(self, *names: str) -> None:
        """For settings that have no effect here, or that are read later."""
        self._read.update(names)

    def get(self, name: str, default: Any = None) -> Any:
        """`default` is for a setting that is left out. One that is null stays None."""
        self._read.add(name)
        return self._fields.get(name, default)

    def refusal(self, name: str, remedy: str) -> Error:
        if name not in self._fields:
            return Error(f"{self._file} lacks {self._prefix}{name}. {remedy}")
        value = json.dumps(self._fields[name])[:80]
        return Error(f"{self._file} sets {self._prefix}{name} to {value}, which pyqpipe cannot honour. {remedy}")

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refusal(name, "It must be a positive number.")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        if not isinstance(value := self.number(name, default), int) or value >= 2**31:
            raise self.refusal(name, "It must be a whole number.")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (True, False, None):
            raise self.refusal(name, "It must be true or false.")
        return bool(value)

    def choice(self, name: str, known: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self.get(name, default), str) or value not in known:
            raise self.refusal(name, f"It knows {', '.join(known)}.")
        return value

    def only(self, **neutral: object) -> None:
        """Refuses each of these unless it is left out, null, or has the value at which it does nothing."""
        for name, value in neutral.items():
            if self.get(name) not in (None, value):
                raise self.refusal(name, "Give a checkpoint without it.")

    def unread(self) -> list[str]:
        names = (name for name, value in self._fields.items() if name not in self._read and value is not None)
        return [name for name in names if not _HARMLESS.fullmatch(name)]

    def refuse_unread(self) -> None:
        """For a file of which every setting may change the answers."""
        for name, value in self._fields.items():
            if name not in self._read and not name.startswith("_") and value not in (None, {}, []):
                raise self.refusal(name, "Give a checkpoint without it.")
