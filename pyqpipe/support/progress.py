"""Progress, on standard error: a bar in a terminal, and in a log or a pipe a plain line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS = 15.0  # between two lines

_under_way: list[Callable[[], str]] = []  # each describes some work, and the innermost comes last


@contextmanager
def _in_lines(describe: Callable[[], str]) -> Iterator[None]:
    """The outermost work keeps the time, so that many short steps within it show too."""
    start, is_done = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_done.wait(SECONDS):
            with suppress(IndexError, OSError, ValueError):  # the work has just ended, or nobody reads any more
                print(f"{_under_way[-1]()} ({time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)

    if not _under_way:
        threading.Thread(target=report, daemon=True).start()
    _under_way.append(describe)
    try:
        yield
    finally:
        is_done.set()
        _under_way.remove(describe)


@contextmanager
def count_up(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """A bar, and the function that advances it."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        with in_a_log(lambda: f"{description}: {progress.tasks[0].completed:.0f}{f' of {total}' if total else ''}"):
            yield lambda count=1: progress.advance(task, count)


@contextmanager
def in_a_log(describe: Callable[[], str]) -> Iterator[None]:
    """Only the lines, for work that shows its own progress in a terminal."""
    if Console(stderr=True).is_terminal:
        yield
    else:
        with _in_lines(describe):
            yield


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A spinner, for work whose length is not known."""
    with Console(stderr=True).status(description), in_a_log(lambda: description):
        yield
