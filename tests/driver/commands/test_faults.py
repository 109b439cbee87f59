"""Interruptions, full disks, damaged files and oversized graphs: one clear message, and nothing lost."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

import pyqpipe
from command_line import command
from models import Net, random_inputs
from pyqpipe.loading.onnx_input import limits
from quantized import quantize, statistics_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and limits on a file's size")


def linear(seed=0):
    net = Net(seed)
    return net.model(net.Relu(net.Gemm(net.input("x", ["batch", 48]), net.weight(48, 48), net.weight(48))))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a model and earlier outputs, and also the temporary files. After the test it must be as it was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    onnx.save(linear(), "model.onnx")
    pyqpipe.load(linear(1)).save("out.mlir")
    for name in "out.vmfb", "out.onnx":
        (tmp_path / name).write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yield tmp_path
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("victim", "number", "code", "message"),
    [
        ("command", signal.SIGINT, 130, "Interrupted."),
        ("command", signal.SIGTERM, 143, "Interrupted."),
        ("compiler", signal.SIGKILL, 2, "Error: iree-compile was killed"),
    ],
)
def test_a_signal_while_compiling(folder, monkeypatch, victim, number, code, message):
    compilers = []

    class Struck(subprocess.Popen):
        def communicate(self, *arguments, **options):
            if any(str(each).endswith(".vmfb") for each in self.args):
                compilers.append(psutil.Process(self.pid))
                self.send_signal(signal.SIGSTOP)
                strike = (signal.pthread_kill, (threading.get_ident(), number))
                threading.Timer(0.05, *((os.kill, (self.pid, number)) if victim == "compiler" else strike)).start()
            return super().communicate(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", Struck)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        result = command("compile", "model.onnx", "-o", "out.vmfb")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (result.code, result.err.count("\n")) == (code, 1) and result.err.startswith(message)
    assert [each.is_running() for each in compilers] == [False]


@pytest.mark.parametrize("arguments", ["compress -o out.mlir", "compress -o out.onnx", "compile -o out.vmfb"])
def test_a_disk_that_fills_up(folder, arguments):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, earlier[1]))
    try:
        result = command(*arguments.split(), "model.onnx", "--recipe", "float")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert result.code == 2 and "Cannot write" in result.err and "space" in result.err


def test_a_saved_model_reads_back_and_saves_the_same_bytes(tmp_path):
    small = quantize(linear())
    small.save(tmp_path / "a.mlir")
    again = pyqpipe.load(tmp_path / "a.mlir")
    again.save(tmp_path / "b.mlir")
    assert again.signature == small.signature
    for key, array in small.program.store.items():
        np.testing.assert_array_equal(again.program.store[key], array, strict=True)
    for suffix in "mlir", "safetensors":
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.mlir", lambda data, _: data[: len(data) // 2], "damaged or truncated"),
        ("a.mlir", lambda data, _: data.replace(b"qpipe.format = 1", b"qpipe.format = 2"), "Upgrade pyqpipe"),
        ("a.mlir", lambda data, _: data.replace(b"qpipe.format", b"a = " + b"[" * 10**5 + b"qpipe.format"), "limit"),
        ("a.mlir", lambda data, _: data.replace(b'key = "c0"', b'key = "c9"'), "no tensor 'c9'"),
        ("a.safetensors", lambda data, _: data[:-100], "damaged or truncated"),
        ("a.safetensors", lambda data, _: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("a.safetensors", lambda _, other: other, "weights of another model"),
    ],
)
def test_saved_files_that_do_not_fit(tmp_path, name, change, message):
    for seed, stem in enumerate("ab"):
        pyqpipe.load(linear(seed)).save(tmp_path / f"{stem}.mlir")
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes(), path.with_stem("b").read_bytes()))
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(tmp_path / "a.mlir")


def test_a_checkpoint_of_the_same_name_is_not_replaced(tmp_path):
    from safetensors.numpy import save_file

    save_file({"weight": np.zeros(2)}, tmp_path / "model.safetensors")
    with pytest.raises(pyqpipe.Error, match="is not pyqpipe's"):
        pyqpipe.load(linear()).save(tmp_path / "model.mlir")


def damaged(data, count, reach=None):
    """Copies with a byte changed, dropped or doubled within the first `reach`, or cut short."""
    rng = np.random.default_rng(0)
    for turn in range(count):
        at = rng.integers(reach or len(data))
        byte = bytes([rng.choice(list(b'0129-.e"x{[\xff\0'))])
        yield data[:at] + [byte + data[at + 1 :], data[at + 1 :], data[at : at + 1] + data[at:], b""][turn % 7 % 4]


@pytest.mark.parametrize("name", ["small.mlir", "small.safetensors", "model.stats"])
def test_any_damage_gives_a_result_or_a_short_error(tmp_path, name, capfd):
    model, path = pyqpipe.load(linear()), tmp_path / name
    quantize(linear()).save(tmp_path / "small.mlir")
    statistics_of(model, random_inputs(linear(), batch=2)).save(tmp_path / "model.stats")
    data, refusals = path.read_bytes(), 0
    for content in damaged(data, 250, None if name == "small.mlir" else 900):
        path.write_bytes(content)
        try:
            if name == "model.stats":
                pyqpipe.compress(model, pyqpipe.Recipe("w8a8", activations={"observer": "percentile"}), path)
            else:
                pyqpipe.run_passes(tmp_path / "small.mlir", "fuse").summary()
        except pyqpipe.Error as error:
            refusals += 1
            assert len(str(error)) < 700 and "\n" not in str(error)
    assert refusals > 100 and capfd.readouterr().err == ""


def calling(levels, calls):
    """Each function calls the one before so many times."""
    opsets, functions = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)], []
    for level in range(levels):
        op_type, domain = (f"F{level - 1}", "local") if level else ("Relu", "")
        nodes = [helper.make_node(op_type, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls)]
        functions.append(helper.make_function("local", f"F{level}", ["v0"], [f"v{calls}"], nodes, opsets))
    values = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])] for name in "xy"]
    graph = helper.make_graph([helper.make_node(f"F{levels - 1}", ["x"], ["y"], domain="local")], "main", *values)
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def of_rank(rank, reshaped=False):
    net = Net()
    return net.model(net.Reshape(net.input("x", [1] if reshaped else [1] * rank), [1] * rank))


def recursive():
    model = calling(2, 1)
    model.functions[1].node[0].op_type = "F1"
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: calling(20, 10), "more than 200,000 nodes"),
        (lambda: calling(limits.MAX_NESTING + 1, 1), "nest more than"),
        (recursive, "calls itself"),
        (lambda: of_rank(limits.MAX_RANK + 1), "the input 'x' has 17 dimensions"),
        (lambda: of_rank(limits.MAX_RANK + 1, reshaped=True), r"\(Reshape\) has 17 dimensions"),
    ],
)
def test_past_the_limits(build, message):
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(build())


def test_at_the_limits():
    assert str(pyqpipe.load(calling(limits.MAX_NESTING, 1))).count("onnx.Relu") == 1
    assert len(pyqpipe.load(of_rank(limits.MAX_RANK)).signature.outputs[0].shape) == limits.MAX_RANK


def test_all_ops_that_cannot_be_compiled_are_named_before_the_samples_are_read(tmp_path):
    net = Net(opset=22)
    x, image = net.input("x", [4, 64]), net.input("image", [1, 1, 3, 3])
    outputs = [net.Pad(image, net.constant(np.ones(8, np.int64)), mode="mirror", name=name) for name in "ab"]
    outputs += [net.Softplus(net.MatMul(x, net.weight(64, 64))), net.Gelu(x, approximate="fast", name="once")]
    onnx.save(net.model(*outputs), tmp_path / "model.onnx")
    options = "--recipe", "w8a8", "--calibration", tmp_path / "missing.npz", "-o", tmp_path / "out.vmfb"
    result = command("compile", tmp_path / "model.onnx", *options)
    assert result.code == 2 and "Pad (nodes 'a', 'b')" in result.err and "Gelu (node 'once')" in result.err


def test_help_imports_nothing_slow():
    program = "import sys, pyqpipe.cli\ntry: pyqpipe.cli.app(['--help'])\nfinally: print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "compress" in result.stdout
    assert not {"numpy", "onnx", "iree", "torch_mlir"} & set(result.stderr.split())
