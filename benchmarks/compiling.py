"""Measures `pyqpipe.compile` on saved models: its seconds, and the peak memory of it and of iree-compile together.

python benchmarks/compiling.py MODEL ... [--baseline CHECKOUT]

A model is an .onnx file or a compressed .mlir file. CHECKOUT is another version of this repository, which must be able
to read the models. Each compile has a process of its own, and its time leaves out the imports and the loading.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from timing import measure_command, processor

_COMPILE = """
import json, os, sys, time
sys.path[:0] = sys.argv[3:]
from pyqpipe import compile, load
model = load(sys.argv[1])
start, used = time.perf_counter(), sum(os.times()[:4])
size = compile(model).size
json.dump([time.perf_counter() - start, sum(os.times()[:4]) - used, size], open(sys.argv[2], "w"))
"""


def measure(model, checkout):
    """Seconds by the clock, seconds of all processors, the file's bytes, and the peak of resident bytes."""
    folders = (checkout, checkout / "dialect", checkout / "passes")
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "record")
        _, peak = measure_command([sys.executable, "-c", _COMPILE, model, record, *map(os.fspath, folders)])
        return *json.loads(record.read_text()), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()
    print(f"{processor()[0]}\n")
    print("| Model | Seconds | Processor seconds | The baseline's | Ratio | Peak MB | File MB |\n" + "|---" * 7 + "|")
    for model in options.models:
        clock, used, size, peak = measure(model, Path(__file__).resolve().parents[1])
        earlier = options.baseline and measure(model, options.baseline.resolve())[1]
        against = f"{earlier:.1f} | {used / earlier:.2f}" if earlier else " | "
        print(
            f"| {model.stem} | {clock:.1f} | {used:.1f} | {against} | {peak / 1e6:.0f} | {size / 1e6:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
