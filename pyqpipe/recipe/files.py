"""Recipes as TOML text."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
import webencodings

from qpipe_dialect.errors import Error

_LARGEST = 1 << 24  # bytes; a larger file is a model or data, given by mistake
# Strings and comments come first, so that what is inside one is passed over.
_SLIP = re.compile(
    r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|(?P<truth>=[^\S\n]*(?:true|false)\b)|(?P<space>[^\S\n]|^```.*)""", re.I | re.M
)


def _mended(found: re.Match[str]) -> str:
    return " " if found["space"] else "= " + found[0][1:].strip().lower() if found["truth"] else found[0]


def read_toml(path: Path) -> dict[str, Any]:
    """Also takes any line ends, True for true, and the spaces and code fences of text that was copied from a page."""
    with path.open("rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise Error("It is too large to be a recipe. Give a TOML file or a preset.")
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
        return tomllib.loads(_SLIP.sub(_mended, re.sub(r"\r\n?", "\n", text)))
    except UnicodeError:
        raise Error("It is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise Error(f"It is not valid TOML: {error}. Mend that line.") from None
    except RecursionError:
        raise Error("It is nested too deeply to be a recipe.") from None


def to_toml(table: Mapping[str, object]) -> str:
    try:
        return tomli_w.dumps(table)
    except TypeError:
        raise Error("A recipe with a function cannot be written as TOML. Keep it in Python.") from None
