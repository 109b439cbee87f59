"""Checks the tables of a recipe against the options that exist."""

import functools
import json
import re
import reprlib
import typing
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

import numpy as np

from qpipe_dialect.errors import Error, suggest
from qpipe_passes.encodings.base import ENCODINGS, PruneOptions, WeightOptions
from qpipe_passes.plan.options import ActivationOptions

Compute = Literal["float32", "float16"]

# The options of each section, and the one that switches it on and off.
SECTIONS: dict[str, tuple[type, str]] = {
    "weights": (WeightOptions, "method"),
    "prune": (PruneOptions, "method"),
    "activations": (ActivationOptions, "scales"),
}
CHANGES = ("compute", *SECTIONS)

_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?(e[-+]?[0-9]+)?")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_PRUNES_BY = {"sparsity": "magnitude", "block_size": "magnitude", "threshold": "threshold", "n": "n:m", "m": "n:m"}


@functools.cache
def _declared(section: str) -> dict[str, Any]:
    hints = typing.get_type_hints(SECTIONS[section][0], include_extras=True)
    return {key: hint for key, hint in hints.items() if key not in SECTIONS}


def hints_of(section: str) -> dict[str, Any]:
    """The type of each key. A program may define further encodings at any time."""
    return _declared(section) | ({"method": Literal[tuple(ENCODINGS)]} if section == "weights" else {})


def keyword(text: object) -> str:
    """A key or a word of the recipe's own, however it was typed."""
    return unicodedata.normalize("NFKC", str(text)).strip().removesuffix(".").lower()


def unquoted(value: object) -> object:
    """Text as a keyword, or as the number or the truth that it spells."""
    if not isinstance(value, str):
        return value
    word = keyword(value)
    return json.loads(word) if _SCALAR.fullmatch(word) else word


def checked_keys(table: object, known: Collection[str], where: str) -> dict[str, Any]:
    """The table with its keys in lower case."""
    if not isinstance(table, Mapping):
        raise Error(f"{where} must be a table, not {reprlib.repr(table)}.")
    entries = {}
    for key, value in table.items():
        if (lower := keyword(key)) not in known:
            homes = " or ".join(section for section in SECTIONS if lower in hints_of(section))
            hint = f"It belongs under {homes}." if homes else suggest(lower, known)
            raise Error(f"{where} has the unknown key {reprlib.repr(key)}. {hint}")
        if lower in entries:
            raise Error(f"{where} gives {lower!r} twice. Keep one.")
        entries[lower] = value
    return entries


def _checked_value(value: Any, hint: Any, where: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    shown, value = reprlib.repr(value), unquoted(value)
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Callable:
        if not callable(value):
            raise Error(f"{where} must be a Python function, not {shown}. Give it through the API.")
        return value
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            listed = f"Choose from: {', '.join(map(str, choices))}."
            is_word = isinstance(value, str) and all(isinstance(choice, str) for choice in choices)
            raise Error(f"{where} cannot be {shown}. {suggest(value, choices) if is_word else listed}")
        return value
    kind, *limits = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise Error(f"{where} must be {_KINDS[kind]}, not {shown}.")
    if limits and not limits[0] <= value <= limits[1]:
        raise Error(f"{where} must be from {limits[0]} to {limits[1]}, not {shown}.")
    return kind(value)


def _read_section(section: str, table: object, where: str) -> dict[str, Any]:
    """The options that a section sets. A word stands for its method, and so do keys that only one method has."""
    hints = hints_of(section)
    entries = checked_keys({SECTIONS[section][1]: table} if isinstance(table, str) else table, hints, where)
    entries = {key: _checked_value(value, hints[key], f"{where} {key}") for key, value in entries.items()}
    if "function" in entries:
        return {"method": "palettize", "table": "custom", **entries}
    for key in (key for key in _PRUNES_BY if section == "prune" and key in entries):
        if (method := entries.setdefault("method", _PRUNES_BY[key])) not in (_PRUNES_BY[key], "none"):
            raise Error(f"{where} {key} is for pruning by {_PRUNES_BY[key]}, not by {method}. Choose one way.")
    return entries


def read_changes(entries: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """The checked `CHANGES` of a recipe, or of the override at `where`. What is None or empty is left out."""
    changes = {}
    for key, value in entries.items():
        if key == "compute" and value is not None:
            changes[key] = _checked_value(value, Compute, f"{where} compute".strip())
        elif value is not None and (section := _read_section(key, value, f"{where} {key}" if where else f"[{key}]")):
            changes[key] = section
    return changes
