"""From a prompt to tokens, and from tokens to pieces of text."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from pyqpipe.session.language import Language
from pyqpipe.session.tokenizing import check_unicode, open_tokenizer
from pyqpipe.support.extras import require
from qpipe_dialect.errors import Error

Prompt = str | Sequence[Mapping[str, Any]]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


@functools.lru_cache(8)
def _compiled_template(source: str) -> Any:
    """With what transformers gives its templates. Their `generation` blocks only mark text for training."""
    sandbox = require("jinja2.sandbox", "text", "A chat template")
    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return jinja.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source))


def render_chat(language: Language, messages: Sequence[Mapping[str, Any]]) -> str:
    is_chat = isinstance(messages, Sequence) and all(
        isinstance(each, Mapping) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
        for each in messages
    )
    if not is_chat or not messages:
        raise Error('A prompt is a string, or a list of messages such as {"role": "user", "content": "Hello"}.')
    if language.chat_template is None:
        raise Error("This model has no chat template. Give it a plain string to continue.")
    try:
        template = _compiled_template(language.chat_template)
        return str(template.render(language.special_tokens, messages=messages, add_generation_prompt=True, tools=None))
    except Error:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise Error(f"The model's chat template fails on these messages: {str(error)[:200].rstrip('. ')}.") from None


class Tokenizer:
    def __init__(self, content: bytes) -> None:
        self._library = open_tokenizer(content.decode())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        return list(self._library.encode(text, add_special_tokens=add_special_tokens).ids)

    def stream(self, earlier: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """A token's text may depend on the one before it, and a character may take several tokens."""
        window, shown, text = list(earlier), self._library.decode(list(earlier)), ""
        known = len(window)
        for token in tokens:
            window.append(token)
            text = self._library.decode(window)[len(shown) :]
            if text and not text.endswith(_UNFINISHED):
                yield text
                window = window[known:]
                known, shown, text = len(window), self._library.decode(window), ""
        if text:
            yield text
