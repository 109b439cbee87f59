"""Measures `w8a8` beside ONNX Runtime, OpenVINO and stock IREE: the build, the file's size, its answers and its speed.

    python benchmarks/int8.py --models DIR --data DIR [MODEL ...]

export_models.py makes the models, and datasets.py describes the data. Each step leaves its figures in the work folder,
so that `--step time` can run by itself on an idle machine. Compare times only within one model's run. With
`--target`, OpenVINO is held to the same instruction set, and ONNX Runtime, which cannot be, is not timed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import limit
import other_peers
import peers
import pyqpipe
import quality
from datasets import prepare
from pyqpipe.samples import Samples, read_samples
from pyqpipe.support.tables import aligned
from timing import interleaved_medians, measure_command, processor

OURS, BEST_ONNX_RUNTIME = "pyqpipe w8a8", "ONNX Runtime int8"
TITLES = {"resnet50": "ResNet-50", "distilbert": "DistilBERT", "minilm": "MiniLM", "vit": "ViT-B"}
STEPS = ("build", "judge", "time")

_ONEDNN_NAMES = {"cpu:avx512-vnni": "AVX512_CORE_VNNI", "cpu:x86-64-v4": "AVX512_CORE", "cpu:x86-64-v3": "AVX2"}
_OTHER_PEERS = {"openvino": other_peers.openvino_int8, "iree": other_peers.stock_iree}


@dataclass(frozen=True)
class Ours(peers.Peer):
    def start(self, threads: int) -> peers.Runner:
        session = pyqpipe.Session(self.path, threads)
        return lambda inputs: session.run(inputs)[session.signature.outputs[0].name]


class Contest:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.model = name, options, options.models / f"{name}.onnx"
        if not self.model.is_file():
            raise pyqpipe.Error(f"{self.model} does not exist. Make it with benchmarks/export_models.py.")
        stem = f"{name}.{options.target.rpartition(':')[2]}"
        self.vmfb, self.record = (options.work / f"{stem}.{suffix}" for suffix in ("vmfb", "json"))
        self.figures: dict[str, Any] = json.loads(self.record.read_text()) if self.record.exists() else {}

    def data(self, split: str) -> Path:
        return prepare(self.name, split, self.options.data, self.options.work)

    def samples(self, split: str) -> Samples:
        return read_samples(self.data(split), pyqpipe.Compiled(self.vmfb).signature.inputs)

    @cached_property
    def contestants(self) -> list[peers.Peer]:
        arguments = self.model, [batch.inputs for batch in self.samples("calib")], self.options.work
        transformer = "net" not in self.name
        others = (_OTHER_PEERS[name](*arguments, transformer=transformer) for name in self.options.peers)
        return [Ours(OURS, self.vmfb), *peers.onnx_runtime(*arguments, transformer=transformer), *others]

    def build(self) -> dict[str, Any]:
        program = Path(sysconfig.get_path("scripts"), "pyqpipe")
        if peers.is_stale(small := self.options.work / f"{self.name}.mlir", self.model):
            command = [program, "compress", self.model, "--recipe", "w8a8", "--calibration", self.data("calib")]
            subprocess.run([*command, "-o", small], check=True)
        seconds, peak = measure_command([program, "compile", small, "--target", self.options.target, "-o", self.vmfb])
        sizes = {each.name: each.path.stat().st_size for each in self.contestants}
        multiplies = pyqpipe.load(self.model).summary().multiplies
        return {"seconds": seconds, "peak": peak, "sizes": sizes, "multiplies": multiplies}

    def judge(self) -> dict[str, Any]:
        samples = self.samples("eval")
        batches = list(itertools.islice(samples, self.options.samples))
        answers, family = {}, self.name.partition("-")[0]
        for each in self.contestants:
            run = each.start(1)
            answers[each.name] = np.concatenate([quality.answer(family, b.inputs, run(b.inputs)) for b in batches])
        figures = {key: quality.compare(family, rows, answers[peers.FLOAT], None) for key, rows in answers.items()}
        return {"samples": sum(batch.count for batch in batches), "figures": figures}

    def time(self) -> dict[str, Any]:
        inputs, times = next(iter(self.samples("calib"))).inputs, {}
        if "attention_mask" in inputs:  # padding slows ONNX Runtime's softmax down, and no one else's
            inputs["attention_mask"] = np.ones_like(inputs["attention_mask"])
        timed = [each for each in self.contestants if self.options.target == "cpu" or type(each) is not peers.Peer]
        for threads in self.options.threads:
            calls = {each.name: partial(each.start(threads), inputs) for each in timed}
            times[str(threads)] = interleaved_medians(calls, self.options.rounds)
        return {"processor": processor()[0], "limit": core_limit(self.options), "seconds": times}

    def best_onnx_runtime(self, threads: str) -> str:
        seconds = self.figures["time"]["seconds"][threads]
        exact = (name for name in seconds if name.startswith(BEST_ONNX_RUNTIME) and "saturating" not in name)
        return min(exact, key=seconds.__getitem__, default="")

    def __str__(self) -> str:
        build, judged, timed = (self.figures.get(step) for step in STEPS)
        sizes, notes = build["sizes"], [f"Compiling: {build['seconds']:.0f} s, {build['peak'] / 1e9:.2f} GB."]
        columns = {"size": {name: f"{size / sizes[peers.FLOAT]:.1%}" for name, size in sizes.items()}}
        for name, figures in judged["figures"].items() if judged else ():
            for key, figure in figures.items():
                columns.setdefault(key, {})[name] = f"{figure:.4f}" if "cosine" in key else f"{figure:.1f}"
        notes += [f"Judged against float on {judged['samples']} samples."] if judged else []
        for threads, seconds in timed["seconds"].items() if timed else ():
            floor = build["multiplies"] / timed["limit"] / int(threads)
            columns[f"ms at {threads} (of the limit)"] = {
                name: f"{each * 1e3:.2f} ({floor / each:.0%})" for name, each in seconds.items()
            }
            rivals = [name for name in (self.best_onnx_runtime(threads), other_peers.OPENVINO) if name in seconds]
            ratios = "; ".join(f"{seconds[name] / seconds[OURS]:.2f} times as fast as {name}" for name in rivals)
            notes.append(f"At {threads}: {ratios}.")
        notes += [f"{timed['processor']}: {timed['limit'] / 1e9:.0f} billion multiplies a second."] if timed else []
        names = dict.fromkeys(name for column in columns.values() for name in column)
        rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
        return "\n".join([*aligned([[self.name, *columns], *rows]), *notes, ""])

    def bars(self, threads: str) -> dict[str, float]:
        seconds = self.figures["time"]["seconds"][threads]
        names = (OURS, other_peers.OPENVINO, self.best_onnx_runtime(threads), other_peers.STOCK_IREE)
        return {name.partition(",")[0]: seconds[name] * 1e3 for name in names if name in seconds}


def core_limit(options: argparse.Namespace) -> float:
    """The best that this processor has shown, since a busy neighbour can only lower it."""
    path, key = options.work / "limit.json", f"{processor()[0]} as {options.target}"
    known = json.loads(path.read_text()) if path.exists() else {}
    known[key] = best = max(limit.multiplies_per_second(options.target), known.get(key, 0))
    path.write_text(json.dumps(known))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(TITLES), metavar="MODEL", help="default: " + ", ".join(TITLES))
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--step", nargs="*", choices=STEPS, default=STEPS, help="none: only show the figures")
    parser.add_argument("--peers", nargs="*", choices=_OTHER_PEERS, default=_OTHER_PEERS, help="besides ONNX Runtime")
    parser.add_argument("--target", choices=["cpu", *_ONEDNN_NAMES], default="cpu")
    parser.add_argument("--samples", type=int, help="batches to judge on (default: all)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contestant gets (default: 15)")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    if min(options.rounds, options.samples or 1, *options.threads) < 1:
        parser.error("--rounds, --samples and --threads must be at least 1")
    if options.target in _ONEDNN_NAMES:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _ONEDNN_NAMES[options.target]
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        contests = {}
        for name in options.names:
            contests[TITLES.get(name, name)] = contest = Contest(name, options)
            needed = {"build", "time"} if options.chart else {"build"}
            for step in STEPS:
                if step in options.step or (step in needed and step not in contest.figures):
                    contest.figures[step] = getattr(contest, step)()
                    contest.record.write_text(json.dumps(contest.figures))
            print(contest, flush=True)
    except (pyqpipe.Error, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    if options.chart:
        import chart

        results = {n: {title: each.bars(str(n)) for title, each in contests.items()} for n in options.threads}
        chart.draw(options.chart, results, BEST_ONNX_RUNTIME, contest.figures["time"]["processor"])


if __name__ == "__main__":
    main()
