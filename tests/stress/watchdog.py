"""Runs `server.py`, and fails if it crashes, answers wrongly, stalls in any thread, or grows. It needs Linux."""

import argparse
import collections
import contextlib
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

import pyqpipe
from stress import server

GROWTH_MB = 20  # from the second quarter of a run to its last
_LOOP = """y = Loop(steps, , sum) <body = b (int64 i, bool c, float[N,64] h) => (bool d, float[N,64] k) {
             d = Identity(c)  one = Constant<value = float {1}>()  k = Add(h, one) }>"""
_MODEL = """<ir_version: 10, opset_import: ["" : 20]>
g (float[N,64] x, int32[M] ids, int32 count) => (float[N,64] y, float[100] version) {
  product = MatMul(x, matrix)  rows = Gather(table, ids)  sum = Add(product, rows)
  version = Identity(number)  steps = Cast<to = 7>(count)  END
}"""


def compile_models(folder, targets):
    for target in targets:
        for version, (matrix, table) in server.WEIGHTS.items():
            model = onnx.parser.parse_model(_MODEL.replace("END", _LOOP if target == "cpu" else "y = Identity(sum)"))
            for name, array in {"matrix": matrix, "table": table, "number": np.full(100, version)}.items():
                model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
            pyqpipe.compile(model, target).save(Path(folder, f"{target}-{version}.vmfb"))


def watch(folder, targets, seed, seconds, patience, log=lambda line: None):
    """How often each step ran, and the server's memory in MB, once a second."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", server.__file__, folder, seed, seconds, *targets]
    counts, memory, start = collections.Counter(), [], time.monotonic()
    heard = dict.fromkeys(map(str, range(server.THREADS)), start)
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, bufsize=0, process_group=0) as running:
        try:
            process, rest = psutil.Process(running.pid), ""
            while running.poll() is None:
                if select.select([running.stdout], [], [], 0.2)[0]:
                    *lines, rest = (rest + running.stdout.read(1 << 16).decode()).split("\n")
                    for thread, step in map(str.split, lines):
                        heard[thread] = time.monotonic()
                        counts[step] += 1
                    time.sleep(0.05)
                if time.monotonic() - min(heard.values()) > patience:
                    for each in process, *process.children():
                        with contextlib.suppress(psutil.Error):
                            each.send_signal(signal.SIGUSR1)  # prints each thread's stack
                        time.sleep(1)
                    raise AssertionError(f"Seed {seed}: thread {min(heard, key=heard.get)} hung.")
                if time.monotonic() - start > len(memory) + 1:
                    with contextlib.suppress(psutil.Error):
                        memory.append(process.memory_info().rss / 1e6)
                        if len(memory) % 60 == 0:
                            log(
                                f"{len(memory):5} s {counts.total():9} steps {statistics.median(memory[-60:]):7.1f} MB "
                                f"{process.num_threads():4} threads {process.num_fds():4} files"
                            )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)  # with the children that it has forked
    assert running.returncode == 0, f"Seed {seed}: the server ended with {running.returncode}."
    return counts, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=300, help="the seconds that one step may take")
    parser.add_argument("--targets", nargs="+", default=["cpu", "vulkan"], help="cpu, and at most one GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compile_models(folder, options.targets)
        limits = options.seed, options.seconds, options.patience
        counts, memory = watch(folder, options.targets, *limits, log=lambda line: print(line, flush=True))
    _, early, _, late = map(np.median, np.array_split(memory, 4))
    print(f"{counts.total()} steps: {dict(counts.most_common())}")
    print(f"{early:.1f} MB in the second quarter, and {late:.1f} MB in the last")
    assert late - early < GROWTH_MB, "Memory grew."


if __name__ == "__main__":
    main()
