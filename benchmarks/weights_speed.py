"""Times compressed weights beside ONNX Runtime, on a chain of layers that is too large for any cache.

    python benchmarks/weights_speed.py [RECIPE ...]

Compare times only within one run.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import peers
import pyqpipe
from timing import interleaved_medians, processor

WIDTH, LAYERS, BLOCK = 2048, 16, 32

# In a process of its own, since memory that this one has freed would hide what a Session takes.
_MEMORY_PROBE = f"""
import sys, numpy, psutil, pyqpipe.session
before = psutil.Process().memory_info().rss
session = pyqpipe.session.Session(sys.argv[1], threads=1)
for _ in range(3):
    session.run({{"x0": numpy.ones((1, {WIDTH}), "float32")}})
print(psutil.Process().memory_info().rss - before)
"""


def _save_chain(path: Path, op_type: str, weights: list[list[np.ndarray]], **attributes: object) -> Path:
    nodes, tensors = [], []
    for layer, arrays in enumerate(weights):
        own = [numpy_helper.from_array(array, f"w{layer}.{part}") for part, array in enumerate(arrays)]
        nodes.append(helper.make_node(op_type, [f"x{layer}", *(t.name for t in own)], [f"x{layer + 1}"], **attributes))
        tensors += own
    ends = ([helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ("rows", WIDTH))] for at in (0, LAYERS))
    opsets = [helper.make_opsetid("", 20), *[helper.make_opsetid("com.microsoft", 1)] * bool(attributes)]
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def make_peers(work: Path) -> list[peers.Peer]:
    rng = np.random.default_rng(0)
    found = [peers.Peer(peers.FLOAT, work / "chain.onnx")]
    if not found[0].path.exists():
        floats = [[rng.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)] for _ in range(LAYERS)]
        _save_chain(found[0].path, "MatMul", floats)
    scales = np.full(WIDTH * WIDTH // BLOCK, 0.2 / WIDTH**0.5, np.float32)
    codes = [[rng.integers(0, 256, (WIDTH, WIDTH // BLOCK, BLOCK // 2), np.uint8), scales] for _ in range(LAYERS)]
    for math, level in (("float", 0), ("int8", 4)):
        options = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
        path = _save_chain(work / f"chain.{math}.onnx", "MatMulNBits", codes, domain="com.microsoft", **options)
        found.append(peers.Peer(f"ONNX Runtime MatMulNBits, {math} math", path))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["w4", "lut4"], metavar="RECIPE")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contestant gets (default: 15)")
    parser.add_argument("--skip-build", action="store_true", help="measure the files in the work folder")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rivals = make_peers(options.work)
    runners = {peer.name: peer.start(1) for peer in rivals}
    print(f"{LAYERS} layers of {WIDTH} x {WIDTH}, at one thread, on {processor()[0]}. One file serves any rows.")
    for recipe in options.recipes:
        path = options.work / f"chain.{Path(recipe).stem}.vmfb"
        if not options.skip_build:
            small = pyqpipe.compress(rivals[0].path, recipe)
            small.save(path.with_suffix(".mlir"))
            pyqpipe.compile(small).save(path)
        packed = path.with_suffix(".safetensors").stat().st_size
        runners[f"pyqpipe {recipe}"] = pyqpipe.Session(path, 1).run
        added = int(subprocess.check_output([sys.executable, "-c", _MEMORY_PROBE, path]))
        print(f"{recipe}: {packed / 1e6:.1f} MB packed; running it adds {added / packed:.2f} times that to a process")
    for rows in (1, 128):
        inputs = {"x0": np.random.default_rng(1).standard_normal((rows, WIDTH), np.float32)}
        rounds = options.rounds if rows == 1 else -(-options.rounds // 3)
        times = interleaved_medians({name: partial(run, inputs) for name, run in runners.items()}, rounds)
        print(f"\n{rows} row{'s' * (rows > 1)}")
        for name, seconds in times.items():
            print(f"  {name:40} {seconds * 1e3:8.2f} ms  {times[peers.FLOAT] / seconds:5.2f} times as fast as float32")


if __name__ == "__main__":
    main()
