"""Keeps IREE's objects safe through garbage collection, forks, interrupts and the end of the process.

The collector and signal handlers run the user's code in the middle of ours, and that code may call a session. So no
finalizer takes a lock, every lock is reentrant, and no thread waits for one lock while it has another.
"""

import atexit
import ctypes
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import iree.runtime as rt

Result = TypeVar("Result")

_EXIT_SECONDS = 10
_thread = threading.local()


class Held:
    """IREE's objects, each freed before those ahead of it in `objects`, and only by the process that made them.

    A buffer crashes if it outlives its device, and does not keep it alive. CPython frees a tuple from its last item
    to its first, even in a cycle, so the order needs no finalizer that an interrupt could cut short. Hence nothing
    else may refer to the objects for longer than a call.
    """

    def __init__(self, *objects: Any, prepare: Callable[[], object] | None = None) -> None:
        """`prepare` readies the thread that is about to free them, which may be any."""
        self.objects, self._prepare, self._process = objects, prepare, os.getpid()

    def keep_for_ever(self) -> None:
        self._process = 0

    @property
    def is_inherited(self) -> bool:
        return self._process not in (0, os.getpid())

    def __del__(
        self,
        getpid: Callable[[], int] = os.getpid,  # the module's names may be gone when Python exits
        leak: Callable[[Any], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi)),  # noqa: B008
        hush: Callable[[], None] = rt._binding.disable_leak_checker,
    ) -> None:
        """In a forked child, freeing a device would wait for threads that only the parent has."""
        if getattr(self, "_process", None) not in (None, getpid()):
            leak(self.objects)
            hush()
        elif prepare := getattr(self, "_prepare", None):
            prepare()


class _Process:
    """Locks that a forked child must have anew, since a thread of the parent may have held them."""

    def __init__(self) -> None:
        self.turns: set[weakref.ref[threading.RLock]] = set()
        self.last_thread: int | None = None  # the only one that may enter IREE, once Python is exiting
        self.opening, self.reading = Turns(self), Turns(self)  # of devices, and of files


# By process id, and not by `os.register_at_fork`, since servers that are written in C fork without its hooks.
_processes: dict[int, _Process] = {}


def this_process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def without_leftovers(work: Callable[[], Result]) -> Result:
    """Calls `work`. If it raises, its frames let go of IREE's objects, since a traceback may outlive the device."""
    try:
        return work()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


class Turns:
    """Lets one thread in at a time."""

    def __init__(self, process: _Process) -> None:
        self._lock, self._process = threading.RLock(), process
        process.turns.add(weakref.ref(self._lock, process.turns.discard))

    def take(self, work: Callable[[], Result]) -> Result:
        """A turn that this thread already has is on hold, outside IREE, and so others may have it meanwhile."""
        outer: Any = getattr(_thread, "lock", None)
        paused = outer._release_save() if outer is not None and outer._is_owned() else None  # as a Condition does
        try:
            _thread.lock = self._lock
            with self._lock:
                if self._process.last_thread in (None, threading.get_ident()):
                    return without_leftovers(work)
        finally:
            _thread.lock = outer
            if paused:
                outer._acquire_restore(paused)
        while True:  # a daemon thread, which ends with the process
            time.sleep(1)


class _Exit:
    """A daemon thread that returns from IREE while Python shuts down aborts the process, so this waits for them.

    `atexit` frees its callbacks after it has run them all. Until then, the user's own may need those threads.
    """

    has_begun = False

    def begin(self) -> None:
        self.has_begun = True

    def __del__(self) -> None:
        if self.has_begun:
            process, deadline = this_process(), time.monotonic() + _EXIT_SECONDS
            process.last_thread = threading.get_ident()
            if threading.active_count() > 1:
                rt._binding.disable_leak_checker()  # what those threads hold is never freed
            for reference in process.turns.copy():
                if (lock := reference()) and lock.acquire(timeout=max(0, deadline - time.monotonic())):
                    lock.release()


atexit.register(_Exit().begin)
