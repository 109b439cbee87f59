"""Runs the examples of README.md and docs/, each page from top to bottom in a folder of its own.

The folder holds model.onnx, calibration.npz and test.npz, and model.stats, small.mlir and small.vmfb made from them.

- Python blocks share a namespace, which starts with `pyqpipe`, `np`, `model`, `small`, `samples` and `inputs`.
- In shell blocks, the lines that start with `pyqpipe` must exit with 0. Others are left alone.
- TOML blocks must be recipes. One whose first line is `# NAME.toml` is written to that file.
- A block after the line `<!-- not run: the reason -->` is left out.
- A block after the line `<!-- output -->` must be what the block before it printed. `make tutorial` writes those.
"""

import hashlib
import os
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import pyqpipe
import reference_pages
from command_line import command
from models import Net, run_onnx
from pyqpipe.compiler import building as compiler
from pyqpipe.loading.checkpoints.architectures import ARCHITECTURES
from qpipe_passes.encodings.base import ENCODINGS
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.lower import KERNEL_SETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(<!-- (?:not run: .+|output) -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def classifier():
    net = Net()
    x = net.input("image", ["batch", 3, 16, 16])
    x = net.Relu(net.Conv(x, net.weight(16, 3, 3, 3), net.weight(16), strides=[2, 2], name="conv1"))
    x = net.Relu(net.Conv(x, net.weight(32, 16, 3, 3), net.weight(32), strides=[2, 2], name="conv2"))
    net.Gemm(net.Flatten(x), net.weight(288, 10), net.weight(10), name="classifier")
    net.nodes[-1].output[0] = "logits"
    return net.model("logits")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The folder that each page starts from. Pages compile the same things, so the compiler's results are kept."""
    folder, kept, real = tmp_path_factory.mktemp("manual"), {}, compiler.iree_compile

    def remembering(source, output, flags, *more):
        given = [source.read_bytes(), source.with_suffix(".safetensors").read_bytes()]
        key = hashlib.sha256(b"".join(given) + " ".join(flags).replace(str(source.parent), "").encode()).digest()
        if key not in kept:
            real(source, output, flags, *more)
            kept[key] = output.read_bytes()
        output.write_bytes(kept[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "iree_compile", remembering)
        onnx.save(source := classifier(), folder / "model.onnx")
        first, second = np.random.default_rng(0).standard_normal((2, 32, 3, 16, 16), np.float32)
        np.savez(folder / "calibration.npz", image=first)
        np.savez(folder / "test.npz", image=second, labels=run_onnx(source, {"image": second})["logits"].argmax(1))
        pyqpipe.calibrate(folder / "model.onnx", folder / "calibration.npz").save(folder / "model.stats")
        small = pyqpipe.compress(folder / "model.onnx", "w8a8", folder / "model.stats")
        small.save(folder / "small.mlir")
        pyqpipe.compile(small).save(folder / "small.vmfb")
        yield folder


def run_shell(text):
    for line in text.replace("\\\n", " ").splitlines():
        if line.startswith("pyqpipe "):
            result = command(*shlex.split(line, comments=True)[1:])
            assert result.code == 0, f"{line}\n{result.out}{result.err}"


def read_recipe(text):
    named = re.match(r"# (\S+\.toml)\n", text)
    path = Path(named[1] if named else "unnamed.toml")
    path.write_text(text, "utf-8")
    pyqpipe.Recipe.load(path)


@pytest.fixture
def registries():
    """The guides add to them."""
    with (
        mock.patch.dict(ARCHITECTURES),
        mock.patch.dict(ENCODINGS),
        mock.patch.dict(ISAS),
        mock.patch.dict(KERNEL_SETS),
    ):
        yield


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def test_the_reference_is_that_of_the_code():
    for path, text in reference_pages.pages().items():
        assert path.read_text("utf-8") == text, "Run `make reference`."


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * (page.name in ("accuracy.md", "speed.md", "targets.md")))
        for page in PAGES
        if page.parent.name != "reference"
    ],
    ids=name_of,
)
def test_examples(page, start, registries, tmp_path, monkeypatch, capsys):
    shutil.copytree(start, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    samples = [{"image": image[None]} for image in np.load("calibration.npz")["image"]]
    names = {"pyqpipe": pyqpipe, "np": np, "samples": samples, "inputs": samples[0], "__name__": __name__}
    names |= {"model": pyqpipe.load("model.onnx"), "small": pyqpipe.load("small.mlir")}
    text, printed = page.read_text("utf-8"), {}
    for block in BLOCK.finditer(text):
        skipped, language, code = block.groups()
        if language == "python":  # Blank lines before it make a traceback point into the page.
            program = compile("\n" * text.count("\n", 0, block.start(3)) + code, page, "exec")
        if skipped and "<!-- output" in skipped:
            printed[block.start()] = capsys.readouterr().out
        if skipped:
            continue
        if language == "python":
            exec(program, names)
        elif language in ("sh", "bash"):
            run_shell(code)
        elif language == "toml":
            read_recipe(code)
    true = BLOCK.sub(lambda b: f"{b[1]}```text\n{printed[b.start()]}```" if b.start() in printed else b[0], text)
    if os.environ.get("PYQPIPE_REFRESH"):
        page.write_text(text := true, "utf-8", newline="\n")
    assert text == true, "Run `make tutorial`, and check that the prose still fits."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
