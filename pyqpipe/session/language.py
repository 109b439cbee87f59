"""What travels with a language model, in its `.mlir` pair and its `.vmfb`."""

import json
from dataclasses import asdict, dataclass

LANGUAGE, TOKENIZER = "language.json", "tokenizer.json"


@dataclass(frozen=True)
class Language:
    longest: int  # the most tokens that the model takes
    stop_tokens: list[int]
    special_tokens: dict[str, str]  # by the names that a chat template has for them
    chat_template: str | None

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_json(content: bytes) -> "Language":
        return Language(**json.loads(content))
