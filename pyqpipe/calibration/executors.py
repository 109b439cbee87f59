"""Hands work to any `concurrent.futures.Executor`, and takes the results in order, so that they are the same bytes."""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from functools import partial
from typing import TypeVar

from pyqpipe.calibration.probe import Probe
from pyqpipe.samples import Batch
from qpipe_dialect.errors import Error
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.plan.collect import Collector

SHARD_SAMPLES = 16
MAX_PENDING, MAX_PENDING_BYTES = 256, 1 << 30  # `Executor.map` would read all the weights or samples at once

T = TypeVar("T")
Task = TypeVar("Task")


def check_executor(executor: object) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise Error(
            f"executor= takes a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, give client.get_executor()."
        )


def _size(task: object) -> int:
    """Pickling hands over large arrays as buffers, without a copy."""
    buffers: list[pickle.PickleBuffer] = []
    return len(pickle.dumps(task, 5, buffer_callback=buffers.append)) + sum(memoryview(each).nbytes for each in buffers)


def in_order(
    executor: Executor, function: Callable[[Task], T], tasks: Iterable[Task], *, extra: int = 0
) -> Iterator[T]:
    """Like `map`. `extra` is the bytes that `function` itself adds to each task."""
    pending: deque[tuple[Future[T], int]] = deque()
    try:
        for task in tasks:
            pending.append((executor.submit(function, task), extra + _size(task)))
            while len(pending) > MAX_PENDING or (len(pending) > 2 and sum(n for _, n in pending) > MAX_PENDING_BYTES):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    except (BrokenExecutor, CancelledError) as error:
        reason = str(error).rstrip(". ") or "a task was cancelled"
        raise Error(f"The executor has stopped: {reason}. Check its workers' memory, and try again.") from error
    finally:
        for future, _ in pending:
            future.cancel()


def _shards(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    shard: list[Batch] = []
    for batch in batches:
        shard.append(batch)
        if sum(each.count for each in shard) >= SHARD_SAMPLES:
            yield shard
            shard = []
    if shard:
        yield shard


def _collect_shard(
    probe: Probe, empty: Collector, shard: list[Batch]
) -> tuple[int, dict[str, Statistics], list[tuple[str, Channels]]]:
    """Each batch's float sums come back by themselves, to be added in the order that one process would."""
    collector, sums = copy.deepcopy(empty), []
    for batch in shard:
        collector.add({name: batch.unpadded(tensor) for name, tensor in probe.run(batch.inputs).items()}, batch.count)
        for name, statistics in collector.tensors.items():
            sums += [(name, statistics.channels)] if statistics.channels else []
            statistics.channels = None
    return sum(batch.count for batch in shard), collector.tensors, sums


def collect_in_shards(executor: Executor, probe: Probe, collector: Collector, batches: Iterable[Batch]) -> int:
    """Fills an empty `collector`. Returns the number of samples."""
    work, total = partial(_collect_shard, probe, copy.deepcopy(collector)), 0
    for count, tensors, sums in in_order(executor, work, _shards(batches), extra=probe.size):
        total += count
        for name, statistics in tensors.items():
            collector.tensors[name].merge(statistics)
        for name, channels in sums:
            collector.tensors[name].add_channels(channels)
    return total
