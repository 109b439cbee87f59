"""Checks the tables of a recipe against the options that exist."""

import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from qpipe_dialect.errors import Error, suggest
from qpipe_passes.plan.options import ActivationOptions
from qpipe_passes.weights.options import WeightOptions

_SECTIONS = {"weights": (WeightOptions, "method"), "activations": (ActivationOptions, "scales")}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


def checked_keys(table: object, known: Collection[str], where: str) -> dict[str, Any]:
    """The table with its keys in lower case."""
    if not isinstance(table, Mapping):
        raise Error(f"{where} must be a table, not {table!r}.")
    entries = {}
    for key, value in table.items():
        if (lower := str(key).lower()) not in known:
            raise Error(f"{where} has the unknown key {key!r}. {suggest(lower, known)}")
        if lower in entries:
            raise Error(f"{where} gives {lower!r} twice. Keep one.")
        entries[lower] = value
    return entries


def _checked_value(value: Any, hint: Any, where: str) -> Any:
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal:
        choices, value = typing.get_args(hint), value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            listed = f"Choose from: {', '.join(map(str, choices))}."
            is_word = isinstance(value, str) and isinstance(choices[0], str)
            raise Error(f"{where} cannot be {value!r}. {suggest(value, choices) if is_word else listed}")
        return value
    kind, *limits = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise Error(f"{where} must be {_KINDS[kind]}, not {value!r}.")
    if limits and not limits[0] <= value <= limits[1]:
        raise Error(f"{where} must be from {limits[0]} to {limits[1]}, not {value!r}.")
    return kind(value)


def read_section(section: str, table: object, where: str) -> dict[str, Any]:
    """The options that a section sets. A word stands for its method."""
    options, switch = _SECTIONS[section]
    hints = typing.get_type_hints(options, include_extras=True)
    entries = checked_keys({switch: table} if isinstance(table, str) else {} if table is None else table, hints, where)
    return {key: _checked_value(value, hints[key], f"{where} {key}") for key, value in entries.items()}
