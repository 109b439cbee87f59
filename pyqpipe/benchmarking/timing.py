"""`bench`: how fast a model is on this machine, and what it takes to load, beside its float original."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.benchmarking.profiling import NodeTime, profile
from pyqpipe.compiler import compile
from pyqpipe.compiler.building import target_for
from pyqpipe.loading import Source, load_or_open
from pyqpipe.model import Model
from pyqpipe.samples import read_samples
from pyqpipe.session import Session
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.usage import Carried
from pyqpipe.simulation.onnx_runtime import Reference
from pyqpipe.support.files import TemporaryFolder
from pyqpipe.support.progress import waiting
from pyqpipe.support.tables import aligned
from pyqpipe.support.turns import in_turns
from qpipe_dialect.errors import Error
from qpipe_passes import pipeline

_SHOWN_NODES = 30
_TOKENS = 128  # in a made-up text
_PEER = "ONNX Runtime"

# In a process of its own, since memory that this one has freed would hide what a Session takes.
_FOOTPRINT = """
import json, sys, time, numpy, psutil
path, threads, file, *names = sys.argv[1:]
{}
inputs, process = dict(zip(names, numpy.load(file).values())), psutil.Process()
before, start = process.memory_info().rss, time.perf_counter()
session = {}
seconds = time.perf_counter() - start
session.run({}inputs)
print(json.dumps([seconds, process.memory_info().rss - before]))
"""
_OURS = _FOOTPRINT.format("from pyqpipe.session import Session", "Session(path, int(threads))", "")
_PEERS = _FOOTPRINT.format(
    "import onnxruntime as ort; (options := ort.SessionOptions()).intra_op_num_threads = int(threads)",
    "ort.InferenceSession(path, options, ['CPUExecutionProvider'])",
    "None, ",
)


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
    onnx_runtime: Timing | None = None  # of the reference, or without one of the model, on the CPU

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
        return [[title, *map(cell, filter(None, (*self.timings, self.onnx_runtime)))] for title, cell in cells.items()]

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
        others = filter(None, (*self.timings[1:], self.onnx_runtime))
        if ratios := [
            f"{each.median_ms / self.timings[0].median_ms:.2f} times as fast as {each.name}" for each in others
        ]:
            lines.append(f"The model is {', and '.join(ratios)}.")
        return "\n".join([*lines, *(self._node_lines() if self.nodes else [])])


def made_up(model: Model | Compiled) -> tuple[dict[str, np.ndarray], list[str]]:
    """Inputs, and notices. Integers are 1, which is a valid token and an open mask."""
    rng, arrays, text = np.random.default_rng(0), {}, Carried.of(model.attached).usage.text
    tokens = min(_TOKENS, text.max_tokens) if text else 1
    for spec in (specs := model.signature.inputs):
        shape = [size if isinstance(size, int) else tokens if axis else 1 for axis, size in enumerate(spec.shape)]
        values = rng.standard_normal(shape) if np.dtype(spec.dtype).kind == "f" else np.ones(shape)
        arrays[spec.name] = np.asarray(values.clip(*spec.bounds) if spec.bounds else values, spec.dtype)
    chosen = f"one text of {tokens} tokens was made up" if text else "each dynamic dimension was set to 1"
    is_dynamic = any(isinstance(size, str) for spec in specs for size in spec.shape)
    return arrays, [f"{chosen}; give real sizes with --data or --shape"] * is_dynamic


def open_peer(
    model: Model, threads: int, folder: TemporaryFolder, inputs: Mapping[str, np.ndarray]
) -> tuple[Reference, Path]:
    """ONNX Runtime on the file that the model was read from, or else on its export. It is tried on the inputs."""
    if (path := model.original) is None:
        path = Path(folder.name) / "model.onnx"
        model.save(path)
    (peer := Reference(path, optimized=True, threads=threads)).run(inputs)
    return peer, path


def _timing(name: str, times: list[float], path: Path, inputs: Mapping[str, np.ndarray], threads: int) -> Timing:
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        np.savez(file := f"{folder}/inputs.npz", *inputs.values())
        program = _PEERS if name == _PEER else _OURS
        done = subprocess.run(
            [sys.executable, "-c", program, str(path), str(threads), file, *inputs], capture_output=True, text=True
        )
    if done.returncode:
        raise Error(f"Cannot run {path} in a process of its own: {done.stderr.strip()[-300:]}")
    loading, memory = json.loads(done.stdout.splitlines()[-1])
    median, low, high = (1e3 * np.percentile(times, [50, 10, 90])).tolist()
    first = next(iter(inputs.values()), np.empty(()))
    rate = (len(first) if first.ndim else 1) * len(times) / sum(times)
    parts = [path, *(path.with_name(path.name + end) for end in (".data", "_data") if name == _PEER)]
    size = sum(part.stat().st_size for part in parts if part.exists())
    return Timing(name, median, low, high, rate, len(times), 1e3 * loading, memory, size)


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

    ONNX Runtime takes turns too, with the reference or else the model, unless only compiled files are given.
    `by_node` adds a profile, which needs a model that is not yet compiled.
    """
    if not 0 < seconds < 86400:
        raise Error(f"The time to measure must be a positive number of seconds, not {seconds}.")
    sources = {"model": model, "float": reference}
    given: dict[str, Any] = {name: load_or_open(each) for name, each in sources.items() if each is not None}
    subject, notices = given["model"], list[str]()
    if by_node and isinstance(subject, Compiled):
        raise Error("A .vmfb does not know its nodes' names. Profile the .mlir or .onnx file that it came from.")
    if data is not None:
        inputs = next(iter(read_samples(data, subject, like=given.get("float")))).inputs
    else:
        inputs, notices = made_up(subject)
    with waiting("Compiling"):
        files = {name: each if isinstance(each, Compiled) else compile(each, target) for name, each in given.items()}
    sessions = {name: Session(file, threads) for name, file in files.items()}
    calls = {name: partial(session.run, inputs) for name, session in sessions.items()}
    paths, threads = {name: file.path for name, file in files.items()}, sessions["model"].threads
    folder = TemporaryFolder()
    if models := [each for each in given.values() if isinstance(each, Model)]:
        try:
            peer, paths[_PEER] = open_peer(models[-1], threads, folder, inputs)
            calls[_PEER] = partial(peer.run, inputs)
        except Error as error:
            notices.append(str(error))
    else:
        notices.append("ONNX Runtime is timed too if --reference gives the model that the file was made from")
    with waiting("Timing"):
        measured = zip(calls, in_turns(list(calls.values()), seconds), strict=True)
        timings = {name: _timing(name, times, paths[name], inputs, threads) for name, times in measured}
    nodes = (
        profile(pipeline.run(subject.program, "fuse"), target_for(subject, target), inputs, threads) if by_node else []
    )
    shapes = {name: array.shape for name, array in inputs.items()}
    notices += files["model"].notices
    theirs, variant = timings.pop(_PEER, None), sessions["model"].variant
    return Benchmark(variant, threads, shapes, tuple(timings.values()), tuple(nodes), tuple(notices), theirs)
