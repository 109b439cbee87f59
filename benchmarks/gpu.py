"""Writes the GPU bundle: a folder that checks every kernel and times whole networks on a machine with a GPU.

    make gpu-bundle            (anywhere; it needs PyTorch, and no GPU)
    python build/gpu-bundle    (there)

It takes its cases from the tests, so `tests` must be on PYTHONPATH. docs/gpu-bundle.md describes them.
"""

import argparse
import fnmatch
import functools
import lzma
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import gpu_bundle
import gpu_cases
import pyqpipe
import qpipe_dialect
from checkpoints import write_checkpoint
from conformance import node_cases
from conformance.judging import is_stand_in, merged_feeds
from conformance.merging import merge, prefix
from cross_target import test_encodings
from gpu_bundle.files import PYTORCH, Arrays, Case, packed, repeated
from gpu_bundle.measures import sketch, snr
from gpu_bundle.networks import NETWORKS, Network
from pyqpipe.calibration.probe import returning
from pyqpipe.compiler import build
from pyqpipe.compiler.targets import find_target
from pyqpipe.simulation.metrics import MIN_SNR
from pyqpipe.simulation.onnx_runtime import simulate
from pyqpipe.validation.end_to_end import EXACT_ENOUGH, TIE_NOISE, limits
from pyqpipe.validation.op_by_op import Cuts
from qpipe_dialect.context import ir_context
from qpipe_passes.lower.onnx.forms import IREE_FORMS
from qpipe_passes.lower.onnx.node import LOWERINGS
from qpipe_passes.program import Program

TARGETS = ["cuda:sm_80", "vulkan:generic64"]

_MAIN = "import sys\n\nfrom gpu_bundle.run import main\n\nsys.exit(main())\n"
_LOADER = Path("/usr/lib/x86_64-linux-gnu/libvulkan.so.1")
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_OPS_IN_A_FILE = 16

Writer = Callable[[Path, list[str]], None]  # fills a case's folder for some targets


def pack(compiled: pyqpipe.Compiled, path: Path) -> None:
    with compiled.path.open("rb") as plain, lzma.open(path, "wb", preset=2) as small:
        shutil.copyfileobj(plain, small)


@functools.cache
def _kernels_answers() -> Arrays:
    return gpu_cases.program_of(gpu_cases.BUILDERS).run("portable", 1)


def write_kernel(name: str, folder: Path, targets: list[str]) -> None:
    cases = gpu_cases.program_of(gpu_cases.BUILDERS, [name])
    with gpu_cases.forced_tilings():
        for target in targets:
            pack(build(cases.program, find_target(target)), packed(folder, target))
    ops = {name: (name, 0.0, gpu_cases.tolerance(name))}
    Case(targets, ops).save(folder, inputs=cases.inputs, expected={name: _kernels_answers()[name]})


def _pack_each(model: pyqpipe.Model, folder: Path, targets: list[str]) -> None:
    for target in targets:
        pack(pyqpipe.compile(model, target), packed(folder, target))


def write_encodings(folder: Path, targets: list[str]) -> None:
    model, inputs = test_encodings.compressed(), {"ids": np.arange(test_encodings.ROWS)}
    _pack_each(model, folder, targets)
    expected = simulate(model.program).run(inputs)
    ops = {output: (name, 0.0, 0.0) for output, name in zip(expected, test_encodings.ENCODINGS, strict=True)}
    Case(targets, ops).save(folder, inputs=inputs, expected=expected)


def _is_plain(test: node_cases.NodeTest) -> bool:
    arrays = [*test.inputs.values(), *test.outputs]
    if test.model is not test.single or any(not each.size or is_stand_in(each.dtype) for each in arrays):
        return False
    try:
        pyqpipe.load(test.model)
    except pyqpipe.Error:
        return False
    return True


def _node_tests() -> list[list[node_cases.NodeTest]]:
    """One of ONNX's own tests for each op that has a lowering, in groups that can share a model."""
    by_opset = defaultdict(list)
    for op in sorted({*LOWERINGS, *IREE_FORMS}):
        own = [test for test in node_cases.all_tests() if test.op == op and not op.startswith(_RANDOM)]
        own.sort(key=lambda test: abs(sum(each.size for each in test.outputs) - 100))
        if test := next(filter(_is_plain, own), None):
            by_opset[str(test.model.opset_import)].append(test)
        else:
            print(f"{op} is left out, since ONNX has no test of it with one plain answer")
    return [each[at : at + _OPS_IN_A_FILE] for each in by_opset.values() for at in range(0, len(each), _OPS_IN_A_FILE)]


def write_nodes(tests: Sequence[node_cases.NodeTest], folder: Path, targets: list[str]) -> None:
    _pack_each(pyqpipe.load(merge([test.model for test in tests])), folder, targets)
    ops, expected = {}, {}
    for index, test in enumerate(tests):
        for value, array in zip(test.model.graph.output, test.outputs, strict=True):
            name = prefix(index) + value.name
            ops[name], expected[name] = (f"{test.op} ({test.name})", test.rtol, test.atol), array
    Case(targets, ops).save(folder, inputs=merged_feeds([test.fixed() for test in tests])[0], expected=expected)


class Reference:
    """A network's answers in PyTorch, and those of each op in the CPU's kernels."""

    def __init__(self, network: Network) -> None:
        self.network, self.samples, module = network, network.samples(), network.model()
        self.recipe, self._folder = pyqpipe.Recipe(**network.recipe), tempfile.TemporaryDirectory()
        tensors = {name: torch.from_numpy(array) for name, array in self.samples.items()}
        exact, count = module(**tensors).numpy(), len(next(iter(tensors.values())))
        singles = [{name: array[at : at + 1] for name, array in self.samples.items()} for at in range(count)]
        if config := getattr(module, "config", None):
            self.source, self.statistics = Path(self._folder.name), None
            write_checkpoint(self.source, config, {name: each.numpy() for name, each in module.state_dict().items()})
        else:
            free = {name: {0: "batch"} for name in tensors}
            self.source = pyqpipe.load(module, example_inputs=tensors, dynamic_shapes=free).proto
            self.statistics = pyqpipe.calibrate(self._loaded(1), singles)
        self.at = functools.cache(self._compressed)
        small, probe, nodes = self.at(1)
        session = pyqpipe.Session(build(probe, find_target("cpu")), 1)
        runs = [session.run(each) for each in singles]
        self.cuts = {name: (node, float(np.median(runs[0][name]))) for name, node in nodes.items()}
        self.sketches = {
            name: np.concatenate([sketch(run[name], 1, middle) for run in runs])
            for name, (_, middle) in self.cuts.items()
        }
        [output] = small.signature.outputs
        self.expected = {"cpu": np.concatenate([run[output.name] for run in runs]), "float": exact}
        quality = snr(self.expected["cpu"], exact)
        if quality < MIN_SNR / 2:
            raise pyqpipe.Error(f"The CPU's answer has only {quality:.1f} dB, so it can judge no other.")
        least = limits(quality, model_rounds=True, reference_rounds=False).to_simulated
        self.least_snr = EXACT_ENOUGH if network.is_exact else max(least, TIE_NOISE)  # the weights are rounded alike

    def _loaded(self, batch: int) -> pyqpipe.Model:
        shapes = {name: repeated(array, batch).shape for name, array in self.samples.items()}
        return pyqpipe.load(self.source, None if isinstance(self.source, Path) else shapes, check_float=False)

    def _compressed(self, batch: int) -> tuple[pyqpipe.Model, Program, dict[str, str]]:
        """The model, its probe, and the node that makes each of the probe's outputs."""
        small = pyqpipe.compress(self._loaded(batch), self.recipe, self.statistics, check=False)
        cuts, [output] = Cuts(small.program), small.signature.outputs
        nodes = {name: each.node for name, each in cuts.tallies.items()}
        nodes.setdefault(output.name, output.name)
        with ir_context():
            return small, returning(cuts.fused, list(nodes)), nodes


_reference = functools.lru_cache(1)(lambda name: Reference(NETWORKS[name]))


def write_network(name: str, batch: int, folder: Path, targets: list[str]) -> None:
    reference = _reference(name)
    small, probe, nodes = reference.at(batch)
    known = {tensor: each for tensor, each in reference.cuts.items() if tensor in nodes}
    for target in targets:
        pack(build(probe, find_target(target)), packed(folder, target, probe=True))
    if batch == NETWORKS[name].portable_batch:
        targets = [*targets, *(f"{each}-portable" for each in targets if each.startswith("vulkan"))]
    _pack_each(small, folder, targets)
    case = Case([*targets, PYTORCH], network=name, batch=batch, least_snr=reference.least_snr, cuts=known)
    case.save(folder, inputs=reference.samples, expected=reference.expected, sketches=reference.sketches)


def writers(patterns: Sequence[str]) -> dict[str, Writer]:
    found: dict[str, Writer] = {f"kernel-{name}": functools.partial(write_kernel, name) for name in gpu_cases.BUILDERS}
    found["encodings"] = write_encodings
    if any(pattern.startswith(("onnx", "*")) for pattern in patterns):  # listing them takes half a minute
        found |= {f"onnx-{at}": functools.partial(write_nodes, tests) for at, tests in enumerate(_node_tests(), 1)}
    for name, network in NETWORKS.items():
        found |= {f"{name}-{batch}": functools.partial(write_network, name, batch) for batch in network.batches}
    for pattern in patterns:
        if not fnmatch.filter(found, pattern):
            raise pyqpipe.Error(f"No case matches {pattern!r}. There are onnx-*, {', '.join(found)}.")
    return {name: found[name] for pattern in patterns for name in fnmatch.filter(found, pattern)}


def write_bundle(out: Path, cases: dict[str, Writer], targets: list[str]) -> None:
    """Other cases in the folder stay."""
    for package in gpu_bundle, pyqpipe, qpipe_dialect:  # a Session imports nothing else of ours
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package.__path__[0], out / package.__name__, ignore=ignored, dirs_exist_ok=True)
    (out / "__main__.py").write_text(_MAIN)
    if _LOADER.exists():
        (out / "loader").mkdir(exist_ok=True)
        shutil.copyfile(_LOADER, out / "loader" / _LOADER.name)
    failed = []
    for name, write in cases.items():
        with tempfile.TemporaryDirectory() as partial:
            try:
                write(Path(partial), targets)
            except pyqpipe.Error as error:  # the others are still worth a GPU's time
                failed.append(f"{name}: {error}")
                continue
            shutil.rmtree(folder := out / "cases" / name, ignore_errors=True)
            shutil.copytree(partial, folder)
            folder.chmod(0o755)
        print(f"{name}: {_megabytes(folder):.2f} MB", flush=True)
    print(f"{out}: {_megabytes(out):.1f} MB")
    if failed:
        raise pyqpipe.Error("\n".join(["The bundle lacks these cases.", *failed]))


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["*"], metavar="CASE", help="names, or patterns such as 'kernel-*'")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--target", action="append", help=f"may be repeated (default: {' and '.join(TARGETS)})")
    options = parser.parse_args()
    try:
        targets = [find_target(name).name for name in options.target or TARGETS]
        write_bundle(options.out, writers(options.cases), targets)
    except pyqpipe.Error as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
