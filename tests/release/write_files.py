"""Writes a file of every stored format, and the interface, as the pyqpipe that is imported has them.

Run it once for each release, on that release's commit:  python tests/release/write_files.py tests/release/VERSION
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import json

import numpy as np
import onnx

import pyqpipe
from command_line import command
from models import Net, run_onnx
from release.interface import describe

SMALL = {"min_size": 0}
RECIPES = {
    "float": pyqpipe.Recipe("float"),
    **{name: pyqpipe.Recipe(name, weights=SMALL) for name in ("fp16", "w4", "lut4", "w8a8", "w8a8-dynamic")},
    "pruned": pyqpipe.Recipe("w8", weights={**SMALL, "symmetric": False}, prune={"sparsity": 0.75}),
    "mixed": pyqpipe.Recipe(
        "w8a8",
        weights=SMALL,
        activations={"observer": "percentile", "percentile": 99.9},
        overrides=[{"name": "dense*", "weights": {"method": "palettize", "bits": 3}, "activations": "none"}],
    ),
}
TARGETS = (
    "cpu:x86-64-v2",
    "cpu:x86-64-v2+x86-64-v3+avx512-vnni",
    "cpu:arm64-dotprod",
    "vulkan:generic64",
    "cuda:sm_80",
)


def float_model():
    net = Net()
    x, ids = net.input("image", ["batch", 3, 6, 6]), net.input("ids", ["batch"], np.int64)
    x = net.Relu(net.Conv(x, net.weight(8, 3, 3, 3), net.weight(8), name="conv"))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], name="pool")
    x = net.Add(net.Flatten(x), net.Gather(net.weight(12, 32), ids, name="embed"))
    x = net.LayerNormalization(x, net.weight(32), net.weight(32), name="norm")
    net.Gemm(x, net.weight(32, 32), net.weight(32), name="dense")
    net.nodes[-1].output[0] = "y"
    return net.model("y")


def main(folder):
    folder.mkdir()
    rng, answers = np.random.default_rng(0), {}
    samples = {"image": rng.standard_normal((8, 3, 6, 6), np.float32), "ids": rng.integers(0, 12, 8)}
    np.savez(data := folder / "samples.npz", **samples)
    onnx.save(float_model(), source := folder / "model.onnx")
    pyqpipe.calibrate(source, data).save(statistics := folder / "model.stats")
    RECIPES["mixed"].save(folder / "mixed.toml")

    models = {name: pyqpipe.compress(source, recipe, statistics) for name, recipe in RECIPES.items()}
    models["fused"] = pyqpipe.run_passes(models["w8a8"], "fuse,layout")
    for name, model in models.items():
        model.save(folder / f"{name}.mlir")
        answers[f"{name}.mlir"] = pyqpipe.Session(pyqpipe.compile(model)).run(samples)["y"]
    pyqpipe.compress(source, RECIPES["mixed"], statistics, plan_only=True).save(folder / "plan.mlir")
    models["w8a8"].save(exported := folder / "exported.onnx")
    answers["exported.onnx"] = run_onnx(exported, samples)["y"]
    np.savez(folder / "answers.npz", **answers)

    for target in TARGETS:
        pyqpipe.compile(models["w8a8"], target).save(folder / f"{target.replace(':', '-')}.vmfb")
    portable, scratch = folder / "cpu-x86-64-v2.vmfb", folder / "scratch.onnx"
    for line in (
        ("run", portable, "--input", data, "-o", folder / "outputs.npz"),
        ("recalibrate", folder / "w8a8.mlir", "--calibration", data, "--ranges", folder / "ranges.json", "-o", scratch),
        ("validate", portable, "--reference", source, "--data", data, "--bundle", folder / "bundle.pyz"),
    ):
        assert (result := command(*line)).code == 0, result
    scratch.unlink()
    (folder / "interface.json").write_text(json.dumps(describe(), indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
