"""Takes each model of the zoo through w8a8 and w4, with no settings of its own, beside ONNX Runtime.

    python benchmarks/zoo.py --models DIR --data DIR [--step build|time] [MODEL ...]

zoo_models.py makes the models, and datasets.py describes the data. The figures of each model and recipe are kept in
the work folder, and a build that is there is not made again unless --again is given. Compare times only within one run.
"""

import argparse
import json
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

import peers
import pyqpipe
from peers import quantization
from pyqpipe.samples import read_samples
from pyqpipe.simulation.metrics import Comparison
from pyqpipe.simulation.onnx_runtime import Reference
from pyqpipe.simulation.opened import Arrays
from pyqpipe.support.files import writing
from pyqpipe.support.tables import aligned
from timing import cpu_seconds, interleaved_medians, processor
from zoo_samples import ZOO, prepare

RECIPES = ("w8a8", "w4")


def rival_int8(source: Path, out: Path, samples: list[peers.Inputs]) -> None:
    """As its documentation advises: fixed scales for convolutional networks, run-time ones for products and LSTMs."""
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        graph = onnx.load(source).graph
        kinds, path = [node.op_type for node in graph.node], Path(scratch, "prepared.onnx")
        # Its optimizer would turn a transformer's MatMuls into Gemms, which it runs slower in int8.
        quantization.quant_pre_process(source, path, skip_optimization="Softmax" in kinds, skip_symbolic_shape=True)
        if "MaxPool" in kinds:
            graph = onnx.load(path).graph
            maps = {value.name for value in graph.value_info if len(value.type.tensor_type.shape.dim) == 4}
            layers = ("Conv", "ConvTranspose", "Add", "Relu", "MaxPool", "Concat")
            chosen = [node.name for node in graph.node if node.op_type in layers and node.output[0] in maps]
            options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            nodes = chosen if "Softmax" in kinds else None
            quantization.quantize_static(path, path, peers.Reader(samples), nodes_to_quantize=nodes, **options)
        if "MatMul" in kinds:
            quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "LSTM"], per_channel=True)
        shutil.move(path, out)


def rival_w4(source: Path, out: Path, _: list[peers.Inputs]) -> None:
    """Blocks of 32, rounded to nearest, with float math. It has no such format for convolutions."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = quantization.onnx_model.ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()
    quantizer = MatMulNBitsQuantizer(model.model, block_size=32, accuracy_level=1)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def _all_outputs(path: Path) -> Callable[[peers.Inputs], Arrays]:
    return Reference(path, optimized=True, threads=1).run


class Case:
    def __init__(self, name: str, recipe: str, options: argparse.Namespace) -> None:
        self.name, self.recipe, self.options, self.model = name, recipe, options, options.models / f"{name}.onnx"
        self.vmfb, self.theirs, self.record = (
            options.work / f"{name}.{recipe}.{end}" for end in ("vmfb", "onnx", "json")
        )
        self.rival = peers.Peer("", self.theirs, peers.saturates(), disabled_optimizers=("MatMulAddFusion",))
        self.figures: dict[str, Any] = json.loads(self.record.read_text()) if self.record.exists() else {}

    def samples(self, split: str, model: pyqpipe.Model | pyqpipe.Compiled) -> list[peers.Inputs]:
        path = prepare(self.name, split, self.options.data, self.options.work)
        return [batch.inputs for batch in read_samples(path, model.signature.inputs)]

    def build(self) -> None:
        model, start = pyqpipe.load(self.model), cpu_seconds()
        calibration, judged = self.samples("calib", model), self.samples("eval", model)
        small = pyqpipe.compress(model, self.recipe, calibration if self.recipe == "w8a8" else None, check=False)
        (compiled := pyqpipe.compile(small)).save(self.vmfb)
        print(f"{self.name} {self.recipe}, in {cpu_seconds() - start:.0f} CPU seconds\n{small.summary()}", flush=True)
        if self.options.validate:
            print(pyqpipe.validate(small, model, judged), flush=True)
        if peers.is_stale(self.theirs, self.model):
            logging.disable(logging.WARNING)  # The quantizers tell of each tensor that they leave alone.
            with writing(self.theirs) as (temporary,):
                (rival_int8 if self.recipe == "w8a8" else rival_w4)(self.model, temporary, calibration)
        expected = list(map(_all_outputs(self.model), judged))

        def figures(path: Path, run: Callable[[peers.Inputs], Arrays]) -> dict[str, float]:
            whole = Comparison()
            for inputs, wanted in zip(judged, expected, strict=True):
                whole.add(run(inputs), wanted)
            return {"size": path.stat().st_size / self.model.stat().st_size, "snr": whole.snr}

        self.figures = {
            **figures(self.vmfb, pyqpipe.Session(compiled, threads=1).run),
            "rival": figures(self.theirs, _all_outputs(self.theirs)),
            "cures": Counter(cure.name for cure in (small.cures.chosen if small.cures else ())),
        }

    def time(self) -> None:
        compiled, threads = pyqpipe.Compiled(self.vmfb), self.options.threads
        inputs = self.samples("eval", compiled)[0]
        runners = {"ours": pyqpipe.Session(compiled, threads).run, "theirs": self.rival.start(threads)}
        if self.recipe == "w8a8" and peers.saturates():
            runners["saturating"] = replace(self.rival, exact_setting=False).start(threads)
        calls = {name: partial(run, inputs) for name, run in runners.items()}
        self.figures["seconds"] = interleaved_medians(calls, self.options.rounds, burst=2)

    def run(self) -> None:
        try:
            if "build" in self.options.step and (self.options.again or "size" not in self.figures):
                self.build()
            if "time" in self.options.step and "size" in self.figures:
                self.time()
        except pyqpipe.Error as error:
            print(f"{self.name} {self.recipe}: {error}", flush=True)
            self.figures = {"error": str(error)}
        with writing(self.record) as (temporary,):
            temporary.write_text(json.dumps(self.figures))

    def row(self) -> list[str]:
        if "size" not in (ours := self.figures):
            return [self.name, "refused" if ours else "not built", *[""] * 4]
        theirs, seconds = ours["rival"], list(ours.get("seconds", {}).values())
        return [
            self.name,
            f"{ours['size']:.1%} ({theirs['size']:.1%})",
            f"{ours['snr']:.1f} ({theirs['snr']:.1f})",
            f"{seconds[0] * 1e3:.1f} ({seconds[1] * 1e3:.1f})" if seconds else "",
            ", ".join(f"{seconds[0] / each:.2f}" for each in seconds[1:]),
            ", ".join(f"{count} {name}" for name, count in ours["cures"].items()),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(ZOO), metavar="MODEL", help=f"default: {', '.join(ZOO)}")
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/zoo"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--recipe", choices=RECIPES, action="append", help="default: both")
    parser.add_argument("--step", choices=("build", "time", "show"), action="append", help="default: all")
    parser.add_argument("--again", action="store_true", help="builds what is built already")
    parser.add_argument("--validate", action="store_true", help="also prints each build's validation")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contestant gets (default: 7)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ZOO]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(ZOO)}")
    options.step = options.step or ["build", "time"]
    options.work.mkdir(parents=True, exist_ok=True)
    for recipe in options.recipe or RECIPES:
        cases = [Case(name, recipe, options) for name in options.names]
        for case in cases:
            case.run()
        print(
            *aligned([[recipe, "size", "dB", "ms", "ratio", "cures"], *(case.row() for case in cases)]),
            sep="\n",
        )
        print(*(f"{case.name}: {case.figures['error']}\n" for case in cases if "error" in case.figures), sep="")
    print(f"ONNX Runtime's figures are in brackets. A second ratio is to its kernels that saturate. {processor()[0]}")


if __name__ == "__main__":
    main()
