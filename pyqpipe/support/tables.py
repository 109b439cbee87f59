"""Tables in plain text."""

import io
import re
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_ANY_WIDTH = 1 << 30  # so that nothing is wrapped or cut


def _cell(text: str) -> Text:
    """Names come from users' files, so they are no markup, and their control characters are spelled out."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text))


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A line for each row. The columns whose places are in `right` are flush right."""
    if not rows:
        return []
    columns = (Column(justify="right" if at in right else "left") for at in range(len(rows[0])))
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(file=io.StringIO(), width=_ANY_WIDTH, height=len(rows), legacy_windows=False)
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False)]
