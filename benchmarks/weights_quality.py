"""What compressed weights cost: size, quality, and the time and memory to make them.

    python benchmarks/weights_quality.py quality --models DIR --data DIR [MODEL:RECIPE[+data] ...]
    python benchmarks/weights_quality.py sizes
    python benchmarks/weights_quality.py large [--gigabytes 3]

`quality` judges compiled models on the evaluation split; `+data` gives a recipe the calibration split. `sizes` compares
the .vmfb with the packed weights for each encoding. `large` takes a model with external data from ONNX to a result.
"""

import argparse
import json
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

import datasets
import peers
import pyqpipe
from timing import measure_command, processor

ROWS = [
    *(f"distilgpt2:{recipe}" for recipe in ("w8", "fp8", "lut6", "mxfp4", "w4", "w4+data")),
    *(f"resnet50:{recipe}" for recipe in ("w4", "w4+data", "lut4+data")),
]
_TABLE, _HALF = {"method": "palettize", "bits": 4}, {"sparsity": 0.5}
ENCODINGS: dict[str, dict[str, Any]] = {
    **{preset: {"base": preset} for preset in ("fp16", "w8", "w4", "lut4", "lut6", "w8a8-dynamic")},
    "uint8 per tensor": {"weights": {"signed": False, "symmetric": False, "granularity": "tensor"}},
    "int4 per channel": {"weights": {"bits": 4}},
    "int2 in blocks": {"weights": {"bits": 2, "block_size": 16}},
    **{f"{bits}-bit tables": {"weights": {**_TABLE, "bits": bits}} for bits in (1, 2, 3, 8)},
    "vector tables": {"weights": {**_TABLE, "vector_size": 2}},
    "int8 tables": {"weights": {**_TABLE, "int8_table": True}},
    "pruned": {"prune": _HALF},
    "pruned to 5%": {"prune": {"sparsity": 0.95}},
    "2:4 and w8": {"base": "w8", "prune": {"n": 2, "m": 4}},
    "pruned w4": {"base": "w4", "prune": _HALF},
    "pruned lut4": {"base": "lut4", "prune": _HALF},
    "int4, int8 activations": {"base": "w8a8-dynamic", "weights": {"bits": 4}},
    "int8 tables and activations": {"base": "w8a8-dynamic", "weights": {**_TABLE, "int8_table": True}},
    "pruned w8a8-dynamic": {"base": "w8a8-dynamic", "prune": _HALF},
}


def measured(*arguments: object) -> str:
    """Runs a command of pyqpipe, and says what it and its children took."""

    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    quiet = "import os, sys, pyqpipe.cli; sys.stdout = open(os.devnull, 'w'); pyqpipe.cli.main()"
    before, (seconds, peak) = used(), measure_command([sys.executable, "-c", quiet, *map(str, arguments)])
    return f"{arguments[0]} {seconds:.0f} s ({used() - before:.0f} s of CPU), {peak / 1e9:.2f} GB"


def reference(path: Path) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    settings = peers.ort.SessionOptions()
    settings.intra_op_num_threads = 1
    session = peers.ort.InferenceSession(path, settings)
    return lambda inputs: session.run(None, inputs)[0]


def score(run: Callable[[dict[str, np.ndarray]], np.ndarray], path: Path) -> float:
    """Top-1 accuracy in percent where there are labels, and else perplexity."""
    arrays, scores = dict(np.load(path)), []
    labels = arrays.pop("labels", None)
    for row in range(len(next(iter(arrays.values())))):
        logits = run({name: array[row : row + 1] for name, array in arrays.items()})[0]
        if labels is not None:
            scores.append(logits.argmax() == labels[row])
            continue
        logits, wanted = logits[:-1] - logits[:-1].max(1, keepdims=True), arrays["input_ids"][row, 1:]
        scores.append(np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(wanted)), wanted]))
    return float(np.exp(np.mean(scores)) if labels is None else 100 * np.mean(scores))


def quality(options: argparse.Namespace) -> None:
    for row in options.rows or ROWS:
        name, _, recipe = row.partition(":")
        recipe, with_data = recipe.removesuffix("+data"), recipe.endswith("+data")
        model, evaluation = options.models / f"{name}.onnx", datasets.prepare(name, "eval", options.data, options.work)
        if not (saved := options.work / f"{name}.float-score.json").exists():
            saved.write_text(json.dumps(score(reference(model), evaluation)))
        samples = ["--calibration", datasets.prepare(name, "calib", options.data, options.work)] * with_data
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            small, vmfb = Path(folder, "small.mlir"), Path(folder, "small.vmfb")
            costs = measured("compress", model, "--recipe", recipe, *samples, "-o", small)
            costs += "; " + measured("compile", small, "-o", vmfb)
            session, size = pyqpipe.Session(vmfb, threads=1), vmfb.stat().st_size
            ours = score(lambda inputs: next(iter(session.run(inputs).values())), evaluation)  # noqa: B023
            packed = pyqpipe.load(small).summary().bytes_after
        exact = json.loads(saved.read_text())
        change = f"{ours - exact:+.2f} points" if "labels" in np.load(evaluation) else f"{ours / exact - 1:+.2%}"
        sizes = f"{size / model.stat().st_size:.1%} of the float file, {size / packed:.3f} times its packed weights"
        print(f"{row}: {exact:.2f} -> {ours:.2f} ({change}) in {sizes}\n  {costs}", flush=True)


def save_chain(path: Path, width: int, layers: int) -> Path:
    """A chain of square layers with random weights, which lie in a file beside it."""
    rng, data, tensors = np.random.default_rng(0), path.with_suffix(".data"), []
    with data.open("wb") as file:
        for layer in range(layers):
            tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=(width, width))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": file.tell(), "length": 4 * width**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            (rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)).tofile(file)
            tensors.append(tensor)
    nodes = [helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in range(layers)]
    ends = ([helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, (1, width))] for at in (0, layers))
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
    return path


def sizes(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        shapes = {"24 of 256 x 256": (256, 24), "2 of 2048 x 2048": (2048, 2)}
        models = {name: pyqpipe.load(save_chain(Path(folder, f"{s[0]}.onnx"), *s)) for name, s in shapes.items()}
        print(f"{'Packed bytes, and what the .vmfb adds':30}", *(f"{name:>22}" for name in models))
        for encoding, sections in ENCODINGS.items():
            cells = []
            for model in models.values():
                small = pyqpipe.compress(model, pyqpipe.Recipe(**sections))
                compiled, packed = pyqpipe.compile(small), small.summary().bytes_after
                added = compiled.path.stat().st_size - packed
                cells.append(f"{packed:11,} {added:+9,}{' !'[added > 0.03 * packed + 200_000]}")
            print(f"{encoding:37}", *cells, flush=True)
        print("! marks more than 3% and 200 KB")


def large(options: argparse.Namespace) -> None:
    width = 4096
    layers = max(1, round(options.gigabytes * 1e9 / (4 * width**2)))
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        model, vmfb, x, y = (Path(folder, name) for name in ("model.onnx", "small.vmfb", "x.npy", "y.npz"))
        weights = np.memmap(save_chain(model, width, layers).with_suffix(".data"), np.float32, "r")
        np.save(x, exact := np.random.default_rng(1).standard_normal((1, width), np.float32))
        print(f"{layers} layers, {weights.nbytes / 1e9:.2f} GB, {options.recipe}")
        cost = measured("compile", model, "--recipe", options.recipe, "-o", vmfb)
        print(f"{cost} -> {vmfb.stat().st_size / 1e9:.2f} GB", flush=True)
        print(measured("run", vmfb, "--input", x, "-o", y))
        for weight in weights.reshape(layers, width, width):
            exact = exact @ weight
        error = np.load(y)[f"x{layers}"] - exact
        print(f"SNR against float32: {10 * np.log10(np.square(exact).sum() / np.square(error).sum()):.1f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parts = {run: commands.add_parser(run.__name__) for run in (quality, sizes, large)}
    for run, part in parts.items():
        part.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR")
        part.set_defaults(run=run)
    parts[quality].add_argument("rows", nargs="*", metavar="MODEL:RECIPE[+data]")
    parts[quality].add_argument("--models", type=Path, required=True, metavar="DIR", help="from export_models.py")
    parts[quality].add_argument("--data", type=Path, required=True, metavar="DIR", help="as datasets.py describes it")
    parts[large].add_argument("--gigabytes", type=float, default=3)
    parts[large].add_argument("--recipe", default="w8")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print(processor()[0])
    options.run(options)


if __name__ == "__main__":
    main()
