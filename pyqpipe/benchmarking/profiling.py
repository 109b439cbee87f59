"""Where a call's time goes, by the model's own nodes. IREE's tools record each dispatch; this names them."""

import json
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pyqpipe.compiler.building import build, lowered
from pyqpipe.compiler.targets import Target, backend_of
from pyqpipe.model.summary import multiplies
from pyqpipe.session.compiled import ENTRY_POINT, Compiled
from pyqpipe.session.hardware import runtime_tool
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.graph import node_name
from qpipe_passes.program import Program

_CALLS = 15


@dataclass(frozen=True)
class NodeTime:
    """A fused op goes by the name of its first node."""

    node: str
    kernel: str
    sums: str  # the accumulator, by the name that the JSON has
    ms: float
    multiplies: int

    @property
    def accumulator(self) -> str:
        """It is "integer", "float", or empty if the node multiplies little."""
        return self.sums


def _tool(name: str, *arguments: str) -> str:
    done = subprocess.run([runtime_tool(name), *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise Error(f"{name} failed: {done.stderr.strip()[:300]}. Try again without --profile.")
    return done.stdout


def dispatch_times(compiled: Compiled, inputs: Mapping[str, np.ndarray], threads: int) -> dict[str, list[float]]:
    """For each kernel, the median milliseconds of each of its launches in a call."""
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        record, flags = f"{folder}/profile", []
        for number, spec in enumerate(compiled.signature.inputs):
            array = np.asarray(inputs[spec.name], spec.dtype)
            np.save(f"{folder}/{number}.npy", array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array)
            flags.append(f"--input=@{folder}/{number}.npy")
        _tool(
            "iree-benchmark-module",
            f"--module={compiled.path}",
            f"--function={ENTRY_POINT}",
            f"--device=local-{'sync' if threads == 1 else 'task'}",
            f"--task_topology_group_count={threads}",
            "--device_allocator=caching",
            f"--benchmark_min_time={_CALLS}x",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={record}",
            *flags,
        )
        lines = _tool("iree-profile", "dispatch", "--format=jsonl", "--dispatch_events", record).splitlines()
    events = [event for event in map(json.loads, lines) if event["type"] == "host_dispatch_event"]
    times = defaultdict(list)
    for event in sorted(events, key=lambda event: event["start_host_time_ns"]):
        times[event["key"]].append(event["duration_ns"] / 1e6)
    launches = {kernel: max(1, len(each) // _CALLS) for kernel, each in times.items()}
    return {key: [statistics.median(times[key][at::count]) for at in range(count)] for key, count in launches.items()}


def _our_launches(fused: Program, target: Target) -> Iterator[tuple[str, str]]:
    program = lowered(fused, target)  # its ops live only as long as it does
    for op in program.all_ops():
        if op.operation.name == "flow.dispatch":
            yield op.attributes["entry_points"][0].value[-1], node_name(op)


def _iree_launches(sources: Path) -> Iterator[tuple[str, str]]:
    """IREE's own kernels keep the locations of the ops that it fused."""
    for path in sources.glob("*.mlir"):
        text = path.read_text("utf-8", "replace")
        kernel, node = re.search(r'export public @"?([^" ]+)', text), re.search(r'loc\("([^"]*)"\)', text)
        if kernel and node:
            name = re.sub(rb"\\([0-9A-F]{2})", lambda found: bytes.fromhex(found[1].decode()), node[1].encode())
            yield kernel[1], name.decode(errors="replace")


def profile(fused: Program, target: Target, inputs: Mapping[str, np.ndarray], threads: int) -> list[NodeTime]:
    """The slowest first."""
    if not backend_of(target).can_profile(target):
        raise Error(f"A profile needs a single CPU target, not {target.name}. Use the target cpu.")
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        flags = (*target.flags, "--mlir-print-debuginfo", f"--iree-hal-dump-executable-sources-to={folder}")
        compiled, nodes = build(fused, replace(target, flags=flags)), defaultdict(list)
        with ir_context():
            for kernel, node in _our_launches(fused, target):
                nodes[kernel].append(node)
            products = {node_name(op): op for op in fused.all_ops() if multiplies(op)}
            kinds = {
                name: "float" if dtype_of(op.operands[0]).kind == "f" else "integer" for name, op in products.items()
            }
            counts = {name: multiplies(op) for name, op in products.items()}
        others = dict(_iree_launches(Path(folder)))
    times: dict[tuple[str, str], float] = defaultdict(float)
    for kernel, launches in dispatch_times(compiled, inputs, threads).items():
        if kernel not in nodes:
            what = re.sub(r".*dispatch_\d+_|_[\dD].*", "", kernel)
            times[others.get(kernel, kernel), f"IREE's {what}"] += sum(launches)
            continue
        for at, ms in enumerate(launches):
            times[nodes[kernel][at % len(nodes[kernel])], kernel.rpartition("_")[0]] += ms
    rows, seen = [], set()
    for (node, kernel), ms in sorted(times.items(), key=lambda item: -item[1]):
        rows.append(NodeTime(node, kernel, kinds.get(node, ""), ms, 0 if node in seen else counts.get(node, 0)))
        seen.add(node)
    return rows
