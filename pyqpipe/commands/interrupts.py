"""Ctrl-C and `kill` end a command with a message, after its temporary files are removed and its compiler is stopped."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Typer would end in silence."""


@contextmanager
def interruptible() -> Iterator[None]:
    caught: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        caught.append(number)
        raise _Interrupted

    in_main = threading.current_thread() is threading.main_thread()
    heeded = [each for each in (signal.SIGINT, signal.SIGTERM) if in_main and signal.getsignal(each) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    except BaseException:  # A library may have turned the interruption into an error of its own.
        if not caught:
            raise
        print("Interrupted. No output was written in part, and earlier ones are as they were.", file=sys.stderr)
        sys.exit(128 + caught[0])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
