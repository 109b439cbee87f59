"""`bench`: how fast a model is on this machine, and what it takes to load, beside its float original."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from pyqpipe.benchmarking.profiling import NodeTime, profile
from pyqpipe.compiler import compile
from pyqpipe.compiler.building import target_for
from pyqpipe.loading import Source, load_or_open
from pyqpipe.samples import read_samples
from pyqpipe.session import Session
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.signature import Signature
from pyqpipe.support.tables import aligned
from qpipe_dialect.errors import Error
from qpipe_passes import pipeline

_ROUNDS = 5
_SHOWN_NODES = 30

# In a process of its own, since memory that this one has freed would hide what a Session takes.
_FOOTPRINT = """
import json, sys, time, numpy, psutil
from pyqpipe.session import Session
path, threads, file = sys.argv[1:]
arrays, process = list(numpy.load(file).values()), psutil.Process()
before, start = process.memory_info().rss, time.perf_counter()
session = Session(path, int(threads))
seconds = time.perf_counter() - start
session.run({spec.name: array for spec, array in zip(session.signature.inputs, arrays)})
print(json.dumps([seconds, process.memory_info().rss - before]))
"""


@dataclass(frozen=True)
class Timing:
    name: str
    median_ms: float
    fastest_tenth_ms: float
    slowest_tenth_ms: float
    samples_per_second: float
    calls: int
    load_ms: float
    memory_bytes: int  # what loading the model and one call add to a process
    file_bytes: int


@dataclass(frozen=True)
class Benchmark:
    target: str
    threads: int
    shapes: dict[str, tuple[int, ...]]
    timings: tuple[Timing, ...]  # the model's, then the reference's
    nodes: tuple[NodeTime, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _timing_rows(self) -> list[list[str]]:
        cells: dict[str, Callable[[Timing], str]] = {
            "": lambda each: each.name,
            "median, ms": lambda each: f"{each.median_ms:.3f}",
            "10% to 90%, ms": lambda each: f"{each.fastest_tenth_ms:.3f} to {each.slowest_tenth_ms:.3f}",
            "samples a second": lambda each: f"{each.samples_per_second:,.1f}",
            "load, ms": lambda each: f"{each.load_ms:.1f}",
            "memory, MB": lambda each: f"{each.memory_bytes / 1e6:.1f}",
            "file, MB": lambda each: f"{each.file_bytes / 1e6:.2f}",
        }
        return [[title, *map(cell, self.timings)] for title, cell in cells.items()]

    def _node_lines(self) -> list[str]:
        total = sum(each.ms for each in self.nodes) or 1.0
        rows = [["node", "kernel", "accumulator", "ms", "share"]]
        for each in self.nodes[:_SHOWN_NODES]:
            rows.append([each.node, each.kernel, each.accumulator, f"{each.ms:.3f}", f"{each.ms / total:.1%}"])
        if rest := self.nodes[_SHOWN_NODES:]:
            ms = sum(each.ms for each in rest)
            rows.append([f"{len(rest)} more, which --json lists", "", "", f"{ms:.3f}", f"{ms / total:.1%}"])
        integer = sum(each.ms for each in self.nodes if each.accumulator == "integer")
        return ["", *aligned(rows), f"Ops with integer accumulators take {integer / total:.0%} of the time."]

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        lines = [f"{self.target}, {self.threads} thread{'s' * (self.threads > 1)}, {shapes}", ""]
        lines += aligned(self._timing_rows())
        if len(self.timings) > 1:
            lines.append(f"The model is {self.timings[1].median_ms / self.timings[0].median_ms:.2f} times as fast.")
        return "\n".join([*lines, *(self._node_lines() if self.nodes else [])])


def _made_up(signature: Signature) -> dict[str, np.ndarray]:
    """Integers are 1, which is a valid token and an open mask."""
    rng, arrays = np.random.default_rng(0), {}
    for spec in signature.inputs:
        shape = [1 if isinstance(size, str) else size for size in spec.shape]
        values = rng.standard_normal(shape) if np.dtype(spec.dtype).kind == "f" else np.ones(shape)
        arrays[spec.name] = np.asarray(values.clip(*spec.bounds) if spec.bounds else values, spec.dtype)
    return arrays


def _in_turns(calls: list[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Taking turns lets a change in the machine's speed reach all alike. Each turn's first call refills the caches."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            call()
            end = time.perf_counter() + seconds / _ROUNDS / len(calls)
            while True:
                start = time.perf_counter()
                call()
                own.append((now := time.perf_counter()) - start)
                if now >= end:
                    break
    return times


def _footprint(compiled: Compiled, inputs: Mapping[str, np.ndarray], threads: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        np.savez(file := f"{folder}/inputs.npz", *(inputs[spec.name] for spec in compiled.signature.inputs))
        command = [sys.executable, "-c", _FOOTPRINT, str(compiled.path), str(threads), file]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"Cannot run {compiled.path} in a process of its own: {done.stderr.strip()[-300:]}")
    seconds, size = json.loads(done.stdout.splitlines()[-1])
    return seconds, size


def bench(
    model: Source | Compiled,
    reference: Source | Compiled | None = None,
    data: Any = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    seconds: float = 3.0,
    by_node: bool = False,
) -> Benchmark:
    """Times `model` and `reference` in turns for about `seconds`, on the first batch of `data` or on made-up inputs.

    `by_node` adds a profile, which needs a model that is not yet compiled.
    """
    if not 0 < seconds < 86400:
        raise Error(f"The time to measure must be a positive number of seconds, not {seconds}.")
    sources = {"model": model, "float": reference}
    given: dict[str, Any] = {name: load_or_open(each) for name, each in sources.items() if each is not None}
    subject, notices = given["model"], []
    if by_node and isinstance(subject, Compiled):
        raise Error("A .vmfb does not know its nodes' names. Profile the .mlir or .onnx file that it came from.")
    if data is not None:
        inputs = next(iter(read_samples(data, subject.signature.inputs))).inputs
    else:
        inputs = _made_up(subject.signature)
        if any(isinstance(size, str) for spec in subject.signature.inputs for size in spec.shape):
            notices.append("each dynamic dimension was set to 1; give real sizes with --data or --shape")
    files = {name: each if isinstance(each, Compiled) else compile(each, target) for name, each in given.items()}
    sessions = [Session(file, threads) for file in files.values()]
    threads, first = sessions[0].threads, next(iter(inputs.values()), np.empty(()))
    timings, batch = [], len(first) if first.ndim else 1
    measured = _in_turns([partial(session.run, inputs) for session in sessions], seconds)
    for (name, file), times in zip(files.items(), measured, strict=True):
        median, low, high = (1e3 * np.percentile(times, [50, 10, 90])).tolist()
        loading, memory = _footprint(file, inputs, threads)
        rate = batch * len(times) / sum(times)
        timings.append(Timing(name, median, low, high, rate, len(times), 1e3 * loading, memory, file.size))
    nodes = (
        profile(pipeline.run(subject.program, "fuse"), target_for(subject, target), inputs, threads) if by_node else []
    )
    shapes = {name: array.shape for name, array in inputs.items()}
    notices += files["model"].notices
    return Benchmark(sessions[0].variant, threads, shapes, tuple(timings), tuple(nodes), tuple(notices))
