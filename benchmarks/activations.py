"""Measures activation quantization: merged adds, calibration's memory, the passes' time and the ONNX export.

    python benchmarks/activations.py --models DIR --data DIR [STEP ...]

export_models.py makes the models, and datasets.py describes the data. `export-time` reads what `export` wrote.
"""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import peers
import pyqpipe
import quality
from datasets import prepare
from pyqpipe.model import header
from pyqpipe.samples import read_samples
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import kind
from qpipe_passes.plan.collect import Collector
from timing import interleaved_medians, measure_command, processor

EXPORTED = ("resnet50", "distilbert")


def compressed(name: str, options: argparse.Namespace) -> tuple[pyqpipe.Model, pyqpipe.Model]:
    """The float model and its w8a8. The statistics are kept."""
    path, statistics = options.models / f"{name}.onnx", options.work / f"{name}.stats"
    model = pyqpipe.load(path)
    if peers.is_stale(statistics, path):
        samples = prepare(name.replace("resnet18", "resnet50"), "calib", options.data, options.work)
        pyqpipe.calibrate(model, samples).save(statistics)
    return model, pyqpipe.compress(model, "w8a8", statistics)


def merges(options: argparse.Namespace) -> None:
    for name in "resnet50", "resnet18":
        model, small = compressed(name, options)
        fused = pyqpipe.run_passes(small, "fuse")  # ops live only as long as their model
        with ir_context():
            adds = sum(kind(op) == "Add" for op in model.program.ops())
            convs = [op for op in fused.program.ops() if kind(op) == "qpipe.conv"]
            steps = [[step.kind for step in read(op, "epilogue")] for op in convs if op.is_integer]
        merged = sum("add_residual" in each and "round" not in each for each in steps)
        print(f"{name}: {merged} of {adds} adds are inside an integer convolution, with no rounding before them")


def memory(options: argparse.Namespace) -> None:
    images = np.load(prepare("resnet50", "calib", options.data, options.work))["pixel_values"]
    for count in 100, 1000:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            samples, program = Path(folder, "samples.npy"), Path(sysconfig.get_path("scripts"), "pyqpipe")
            np.save(samples, images[np.arange(count) % len(images)])
            line = [program, "calibrate", options.models / "resnet18.onnx", "--calibration", samples]
            peak = measure_command([*line, "-o", Path(folder, "stats")])[-1]
        print(f"resnet18, {count} samples: {peak / 1e6:.0f} MB at the peak, over all processes")


def residual_chain(ops: int) -> tuple[pyqpipe.Model, pyqpipe.Calibration]:
    """Blocks of five ops. The statistics are of random values, since the passes' time does not depend on them."""
    rng, shape, nodes, weights = np.random.default_rng(0), (1, 16, 4, 4), [], []
    for block in range(ops // 5):
        source, a, b, c, d = f"x{block}", *(f"{letter}{block}" for letter in "abcd")
        weights += [numpy_helper.from_array(rng.random((16, 16, 1, 1), np.float32), f"w{each}") for each in (a, c)]
        steps = [("Conv", [source, f"w{a}"], a), ("Relu", [a], b), ("Conv", [b, f"w{c}"], c), ("Add", [c, source], d)]
        for op_type, inputs, output in *steps, ("Relu", [d], f"x{block + 1}"):
            nodes.append(helper.make_node(op_type, inputs, [output], f"node_{output}"))
    ends = ([helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, shape)] for at in (0, ops // 5))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    model = pyqpipe.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10))
    with ir_context():
        collector = Collector(model.program, histograms=False)
        collector.add({name: rng.random(shape, np.float32) for name in collector.names})
        return model, pyqpipe.Calibration(collector.tensors, 1, read(model.program.module, header.SOURCE))


def scaling(_: argparse.Namespace) -> None:
    for ops in 500, 1500, 5000:
        (model, statistics), times = residual_chain(ops), {}
        for stage in "plan", "rewrite", "fuse", "layout":
            start = time.process_time()
            is_plan = stage == "plan"
            model = (
                pyqpipe.compress(model, "w8a8", statistics, plan_only=True)
                if is_plan
                else pyqpipe.run_passes(model, stage)
            )
            times[stage] = time.process_time() - start
        each = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in times.items())
        print(f"{ops} ops: {1e3 * sum(times.values()) / ops:.2f} ms an op; CPU seconds: {each}")


def export(options: argparse.Namespace) -> None:
    """Also checks the file's answers, on 50 samples."""
    for name in EXPORTED:
        model, small = compressed(name, options)
        small.save(path := options.work / f"{name}.w8a8.onnx")
        small.save(options.work / f"{name}.signed.onnx", signed_weights=True)
        samples = read_samples(prepare(name, "eval", options.data, options.work), model.signature.inputs)
        runners = (
            peers.Peer("", path).start(1),
            peers.Peer("", options.models / f"{name}.onnx").start(1),
        )
        batches = [batch.inputs for _, batch in zip(range(50), samples, strict=False)]
        figures = quality.compare(name, *(np.concatenate(list(map(run, batches))) for run in runners), None)
        print(f"{name}: " + "; ".join(f"{key} {value:.1f}" for key, value in figures.items()))


def export_time(options: argparse.Namespace) -> None:
    """Our file has int8 weights, as its rivals do."""
    for name in EXPORTED:
        model = options.models / f"{name}.onnx"
        samples = read_samples(prepare(name, "calib", options.data, options.work), pyqpipe.load(model).signature.inputs)
        rivals = peers.onnx_runtime(
            model, (each.inputs for each in samples), options.work, transformer=name != "resnet50"
        )
        ours = peers.Peer("pyqpipe's export", options.work / f"{name}.signed.onnx", peers.saturates())
        inputs, files = next(iter(samples)).inputs, [ours, *(peer for peer in rivals[1:] if not peer.saturating)]
        times = interleaved_medians({peer.name: partial(peer.start(1), inputs) for peer in files}, 10)
        best = min(times[peer.name] for peer in files[1:])
        for key, seconds in times.items():
            print(f"{name}, {key}: {seconds * 1e3:.1f} ms at one thread, {seconds / best:.2f} times its best")


def main() -> None:
    steps = {step.__name__.replace("_", "-"): step for step in (merges, memory, scaling, export, export_time)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(steps)} (default: all)")
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in steps]:
        parser.error(f"no step {unknown[0]!r}; choose from {', '.join(steps)}")
    print(f"On {processor()[0]}")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        for name in options.steps or steps:
            steps[name](options)
    except (pyqpipe.Error, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
