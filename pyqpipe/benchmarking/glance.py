"""A quick timing of a file that has just been built."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import psutil

from pyqpipe.benchmarking.timing import made_up, open_peer
from pyqpipe.model import Model
from pyqpipe.samples import read_samples
from pyqpipe.session import Session, WrongDevice
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.generation.generator import Generator
from pyqpipe.session.usage import Carried
from pyqpipe.support.files import TemporaryFolder
from pyqpipe.support.turns import in_turns
from qpipe_dialect.errors import Error

_SECONDS, _TOKENS = 1.0, 32


@dataclass(frozen=True)
class Glance:
    median_ms: float | None = None
    onnx_runtime_ms: float | None = None  # of the original
    threads: int = 0
    shape: tuple[int, ...] = ()  # of the first input; none for a language model's next token
    remark: str | None = None  # why a time is missing

    def __str__(self) -> str:
        if self.median_ms is None:
            return f"not timed: {self.remark}"
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        if not self.shape and not self.onnx_runtime_ms:
            return f"{1e3 / self.median_ms:,.0f} tokens a second, one at a time, on {threads}"
        ours = f"{self.median_ms:.3g} ms" if self.median_ms < 100 else f"{self.median_ms:,.0f} ms"
        ours += f" for {list(self.shape)} on {threads}"
        if self.onnx_runtime_ms is None:
            return f"{ours}. {self.remark}"
        return f"{ours}, {self.onnx_runtime_ms / self.median_ms:.1f} times as fast as the original in ONNX Runtime"


def idle_cores() -> float:
    """Threads that share a call wait for each other, so one that has no core slows it many times."""
    return sum(1 - percent / 100 for percent in psutil.cpu_percent(_SECONDS / 5, percpu=True))


def _generation(compiled: Compiled, longest: int, threads: int | None) -> Glance:
    generator, times = Generator(compiled, threads, min(_TOKENS, longest)), []
    for _ in range(generator.context):
        start = time.perf_counter()
        generator.feed([0])
        times.append(time.perf_counter() - start)
    return Glance(1e3 * statistics.median(times), threads=generator.threads)


def _calls(compiled: Compiled, original: Model, inputs: Mapping[str, np.ndarray], threads: int | None) -> Glance:
    session, folder = Session(compiled, threads), TemporaryFolder()
    calls, remark = [partial(session.run, inputs)], None
    try:
        calls.append(partial(open_peer(original, session.threads, folder, inputs)[0].run, inputs))
    except Error as error:
        remark = str(error)
    medians = [1e3 * statistics.median(times) for times in in_turns(calls, _SECONDS)]
    found = Glance(medians[0], None, session.threads, next(iter(inputs.values()), np.empty(1)).shape or (1,), remark)
    return replace(found, onnx_runtime_ms=medians[1]) if medians[1:] else found


def glance(
    compiled: Compiled, original: Model, samples: Sequence[Mapping[str, np.ndarray]], threads: int | None
) -> Glance:
    """On the sample of the median size, or on made-up inputs."""
    carried = Carried.of(compiled.attached)
    by_size = sorted(samples, key=lambda inputs: sum(array.size for array in inputs.values()))
    try:
        if carried.language:
            return _generation(compiled, carried.language.longest, threads)
        middle = by_size[len(by_size) // 2 :][:1]
        inputs = next(iter(read_samples(middle, compiled))).inputs if middle else made_up(compiled)[0]
        return _calls(compiled, original, inputs, threads)
    except WrongDevice as error:
        return Glance(remark=error.reason)
    except Error as error:  # The made-up sizes may not suit it.
        return Glance(remark=str(error))
