"""Spreads many calls of one model over a session's threads."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pyqpipe.session.drivers import CPU
from pyqpipe.session.session import Session

Job = TypeVar("Job")
Result = TypeVar("Result")


class Workers:
    """Threads that each make whole calls never wait for each other, as those that share one call do after every op."""

    def __init__(self, session: Session) -> None:
        self._session, self._singles = session, list[Session]()
        self.on_cpu = session.target.partition(":")[0] == CPU.api

    def can_share(self, count: int) -> bool:
        return self.on_cpu and 1 < self._session.threads <= count

    def map(self, call: Callable[[Session, Job], Result], jobs: Sequence[Job]) -> list[Result]:
        if not self.can_share(len(jobs)):
            return [call(self._session, job) for job in jobs]
        self._singles = self._singles or [self._session.with_threads(1) for _ in range(self._session.threads)]
        idle: queue.SimpleQueue[Session] = queue.SimpleQueue()
        for session in self._singles:
            idle.put(session)

        def work(job: Job) -> Result:
            session = idle.get()
            try:
                return call(session, job)
            finally:
                idle.put(session)

        with ThreadPoolExecutor(len(self._singles)) as pool:  # It lasts one call, so a fork finds none.
            return list(pool.map(work, jobs))
