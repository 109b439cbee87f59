"""What a language model says about text: its tokenizer, its chat template and the tokens that end an answer."""

import json
from pathlib import Path
from typing import Any

from pyqpipe.loading.checkpoints.files import Checkpoint, read_json
from pyqpipe.loading.checkpoints.tokenizers import special_tokens, tokenizer_settings
from pyqpipe.session.language import TOKENIZER, Language
from pyqpipe.session.usage import Carried
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return read_text(file)
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict))
        template = next((each.get("template") for each in named if each.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def language_of(checkpoint: Checkpoint, longest: int) -> Carried:
    folder, settings = checkpoint.folder, tokenizer_settings(checkpoint)
    special, content = special_tokens(settings), None
    ends = read_json(folder / "generation_config.json").get("eos_token_id", checkpoint.config.get("eos_token_id"))
    stops = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not all(isinstance(each, int) for each in stops):
        raise Error(f"its eos_token_id is {ends!r}. It must be a token's number, or a list of them.")
    if tokenizer := read_json(folder / TOKENIZER):
        content = json.dumps(tokenizer | {"padding": None, "truncation": None}, separators=(",", ":")).encode()
        added = (each for each in tokenizer.get("added_tokens") or () if isinstance(each, dict))
        stops += [each["id"] for each in added if each.get("content", "") == special.get("eos_token") and "id" in each]
    language = Language(longest, sorted(set(stops)), special, _template(folder, settings))
    return Carried(tokenizer=content, language=language)
