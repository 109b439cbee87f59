"""Progress bars. They go to standard error, and only when that is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pyqpipe.samples import Batch, Samples


def track(samples: Samples, description: str) -> Iterator[Batch]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=samples.total)
        for batch in samples:
            yield batch
            progress.advance(task, batch.count)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A spinner, for work whose length is not known."""
    with Console(stderr=True).status(description):
        yield
