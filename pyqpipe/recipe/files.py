"""Recipes as TOML text."""

import codecs
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qpipe_dialect.errors import Error

_LARGEST = 1 << 24  # bytes; a larger file is a model or data, given by mistake
# Strings and comments come first, so that a word inside one is passed over.
_TRUTH = re.compile(r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|(=[ \t]*(?:true|false)\b)""", re.IGNORECASE)


def read_toml(path: Path) -> dict[str, Any]:
    """Also takes what editors on Windows write, and True for true."""
    with path.open("rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise Error("It is too large to be a recipe. Give a TOML file or a preset.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        return tomllib.loads(_TRUTH.sub(lambda found: found[0].lower() if found[1] else found[0], text))
    except UnicodeError:
        raise Error("It is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise Error(f"It is not valid TOML: {error}. Mend that line.") from None
    except RecursionError:
        raise Error("It is nested too deeply to be a recipe.") from None


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_lines(value))} }}"
    if callable(value):
        raise Error("A recipe with a function cannot be written as TOML. Keep it in Python.")
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # JSON's scalars are TOML's, but for that


def _lines(table: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in table.items()]


def to_toml(table: Mapping[str, Any]) -> str:
    parts = [_lines({key: value for key, value in table.items() if not isinstance(value, Mapping | list)})]
    for key, value in table.items():
        if isinstance(value, Mapping):
            parts.append([f"[{key}]", *_lines(value)])
        elif isinstance(value, list):
            parts += [[f"[[{key}]]", *_lines(each)] for each in value]
    return "\n\n".join("\n".join(part) for part in parts) + "\n"
