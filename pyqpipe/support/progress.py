"""Progress bars. They go to standard error, and only when that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def count_up(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """A bar, and the function that advances it."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        yield lambda count=1: progress.advance(task, count)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A spinner, for work whose length is not known."""
    with Console(stderr=True).status(description):
        yield
