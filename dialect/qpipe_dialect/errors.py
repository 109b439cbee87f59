"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices` to a misspelt `word`, or lists the first few."""
    known = list(choices)
    by_lower = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    more = ", ..." if len(known) > 12 else ""
    return f"Choose from: {', '.join(known[:12])}{more}." if known else "There is none to choose from."
