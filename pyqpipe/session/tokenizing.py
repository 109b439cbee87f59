"""The tokenizers library, for all that read text."""

from typing import Any

from pyqpipe.support.extras import require
from qpipe_dialect.errors import Error


def open_tokenizer(content: str, name: str = "The model's tokenizer") -> Any:
    library = require("tokenizers", "text", "Reading text")
    try:
        parsed = library.Tokenizer.from_str(content)
        return parsed.compile() if hasattr(parsed, "compile") else parsed  # from version 1 on
    except Exception as error:  # It raises nothing more specific.
        raise Error(
            f"{name} is not a tokenizer that can be read ({str(error)[:100]}). "
            "Give the model's tokenizer.json, or upgrade tokenizers."
        ) from None


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(
            f"The text {text[:20]!a} is not valid Unicode, at character {error.start}. Give it as UTF-8."
        ) from None
