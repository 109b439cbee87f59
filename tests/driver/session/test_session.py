import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from iree.compiler import compile_str

from pyqpipe.session import Session
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect.errors import Error

ADD = """
func.func @main(%a: tensor<?x4xf32>, %b: tensor<?x4xf32>) -> (tensor<?x4xf32>, tensor<i32>) METADATA {
  %c0 = arith.constant 0 : index
  %device = hal.devices.get %c0 : !hal.device
  %ok, %n = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i32 = -1 : i32
  %threads = tensor.from_elements %n : tensor<i32>
  %rows = tensor.dim %a, %c0 : tensor<?x4xf32>
  %c13 = arith.constant 13 : index
  %unlucky = arith.cmpi eq, %rows, %c13 : index
  %status = arith.extui %unlucky : i1 to i32
  util.status.check_ok %status, "thirteen rows; in node a;b"
  %sum = arith.addf %a, %b : tensor<?x4xf32>
  %held = util.optimization_barrier %sum : tensor<?x4xf32>
  %shaped = flow.tensor.tie_shape %held : tensor<?x4xf32>{%rows}
  %result = arith.addf %shaped, %b : tensor<?x4xf32>
  return %result, %threads : tensor<?x4xf32>, tensor<i32>
}"""
ADD_SIGNATURE = Signature(
    (TensorSpec("left", "float32", ("n", 4)), TensorSpec("right", "float32", ("n", 4))),
    (TensorSpec("sum", "float32", ("n", 4)), TensorSpec("threads", "int32", ())),
)

TYPES = """
func.func @main(%u: tensor<2xi8>, %b: tensor<2xi1>, %s: tensor<i64>)
    -> (tensor<2xi8>, tensor<2xi1>, tensor<i64>) METADATA {
  %true = arith.constant dense<true> : tensor<2xi1>
  %0 = arith.addi %u, %u : tensor<2xi8>
  %1 = arith.xori %b, %true : tensor<2xi1>
  %2 = arith.muli %s, %s : tensor<i64>
  return %0, %1, %2 : tensor<2xi8>, tensor<2xi1>, tensor<i64>
}"""
TYPES_SPECS = (TensorSpec("bytes", "uint8", (2,)), TensorSpec("flags", "bool", (2,)), TensorSpec("n", "int64", ()))

GUARD = """
util.initializer {
  %c0 = arith.constant 0 : index
  %device = hal.devices.get %c0 : !hal.device
  %ok, %has = hal.device.query<%device : !hal.device> key("hal.cpu" :: "warpdrive") : i1, i1 = false
  %good = arith.constant 0 : i32
  %bad = arith.constant 9 : i32
  %status = arith.select %has, %good, %bad : i32
  util.status.check_ok %status, "this model needs a processor with warpdrive"
  util.return
}"""


def build(folder, source, signature=ADD_SIGNATURE, version="1"):
    entries = {"format": version, "signature": signature.to_json().replace('"', r"\22"), "target": "cpu:generic"}
    reflection = ", ".join(f'qpipe.{key} = "{value}"' for key, value in entries.items())
    source = source.replace("METADATA", f"attributes {{iree.reflection = {{{reflection}}}}}" if version else "")
    path = folder / "model.vmfb"
    flags = ["--iree-llvmcpu-target-cpu=generic"]
    path.write_bytes(compile_str(source, target_backends=["llvm-cpu"], extra_args=flags))
    return path


@pytest.fixture(scope="module")
def add(tmp_path_factory):
    return build(tmp_path_factory.mktemp("add"), ADD)


@pytest.fixture(scope="module")
def types(tmp_path_factory):
    return Session(build(tmp_path_factory.mktemp("types"), TYPES, Signature(TYPES_SPECS, TYPES_SPECS)), threads=1)


def ones(rows, columns=4, dtype=np.float32):
    return np.ones((rows, columns), dtype)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_each_session_has_its_own_threads(add):
    sessions = [Session(add, threads) for threads in (2, 1, 3, None)]
    seen = [session.run({"left": ones(1), "right": ones(1)})["threads"] for session in sessions]
    assert seen == [2, 1, 3, sessions[-1].threads]


@pytest.mark.parametrize("threads", [1, 2])
def test_outputs_outlive_the_session_and_later_calls(add, threads):
    session = Session(Compiled(add), threads)
    left = np.arange(12, dtype=np.float64).reshape(4, 3).T
    first = session.run({"right": ones(6)[::2], "left": left})["sum"]
    session.run({"left": ones(3), "right": ones(3)})
    assert session.run({"left": ones(0), "right": ones(0)})["sum"].shape == (0, 4)
    del session
    gc.collect()
    np.testing.assert_array_equal(first, (left + 2).astype(np.float32), strict=True)
    assert first.flags.owndata


def test_types_follow_the_signature(types):
    outputs = types.run({"bytes": [100, 3], "flags": np.array([1, 0]), "n": np.int32(100_000)})
    np.testing.assert_array_equal(outputs["bytes"], np.array([200, 6], np.uint8), strict=True)
    np.testing.assert_array_equal(outputs["flags"], np.array([False, True]), strict=True)
    np.testing.assert_array_equal(outputs["n"], np.array(10**10), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"bytes": [1, 256]}, "256, which does not fit"), ({"flags": [0, 2]}, "holds 2"), ({"n": 1.0}, "type float64")],
)
def test_lossy_conversions_are_refused(types, change, message):
    with pytest.raises(Error, match=message):
        types.run({"bytes": [1, 2], "flags": [True, False], "n": 1} | change)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"lfet": ones(1), "right": ones(1)}, "no input 'lfet'. Did you mean 'left'"),
        ({"left": ones(1)}, "'right' is missing"),
        ({"left": ones(1), "right": ones(1), "more": ones(1)}, "no input 'more'"),
        ({"left": ones(1, 5), "right": ones(1)}, r"shape \[1, 5\], but the model takes \[n, 4\]"),
        ({"left": ones(1)[0], "right": ones(1)}, "Add the batch axis"),
        ({"left": ones(2), "right": ones(3)}, "'n' is 2 in input 'left' but 3 in input 'right'"),
        ({"left": ones(1, dtype=np.uint8), "right": ones(1)}, "pixels"),
        ({"left": ones(1, dtype=float) * 1e300, "right": ones(1)}, "does not fit"),
        ({"left": [[1.0], [1.0, 2.0]], "right": ones(1)}, "rectangular"),
        (ones(1), "Pass a dict"),
    ],
)
def test_bad_inputs(add, inputs, message):
    with pytest.raises(Error, match=message):
        Session(add, 1).run(inputs)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_call_is_a_short_error_and_the_session_lives_on(add, threads):
    session = Session(add, threads)
    with pytest.raises(Error, match=r"failed to run: thirteen rows; in node a;b\. Check"):
        session.run({"left": ones(13), "right": ones(13)})
    assert session.run({"left": ones(1), "right": ones(1)})["sum"].tolist() == [[3] * 4]


@pytest.mark.parametrize("threads", [1, 2])
def test_calls_from_several_threads(add, threads):
    session = Session(add, threads)

    def call(i):
        return session.run({"left": ones(i % 5 + 1) * i, "right": ones(i % 5 + 1)})["sum"].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(200))) == [[[i + 2] * 4] * (i % 5 + 1) for i in range(200)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("threads", [1, 2])
def test_changing_shapes_do_not_pile_up_memory(add, threads):
    code = """
import sys, numpy as np
from pyqpipe.session import Session
session, x, resident = Session(sys.argv[1], int(sys.argv[2])), np.ones((400_000, 4), "f"), []
for rows in range(250_000, 400_000, 2_500):
    session.run({"left": x[:rows], "right": x[:rows]})
    resident.append(int(open("/proc/self/statm").read().split()[1]) * 4096)
print((resident[-1] - resident[3]) >> 20)"""
    assert int(python(code, add, threads)) < 64


def test_a_server_imports_no_compiler(add):
    code = """
import sys
from pyqpipe.session import Session
session = Session(sys.argv[1], 2)
heavy = ("torch_mlir", "iree.compiler", "onnx", "qpipe_passes", "rich", "typer", "safetensors")
print([name for name in sys.modules if name.startswith(heavy)])"""
    assert python(code, add) == "[]"


@pytest.mark.parametrize("threads", [0, -1, 1.5, 1000])
def test_bad_thread_counts(add, threads):
    with pytest.raises(Error, match="threads must be"):
        Session(add, threads)


def test_the_wrong_processor_is_refused(tmp_path):
    compiled = Compiled(build(tmp_path, GUARD + ADD))
    with pytest.raises(Error, match=r"cpu:generic: this model needs a processor with warpdrive\. Compile"):
        Session(compiled)


def test_compiled_describes_and_saves_itself(add, tmp_path):
    compiled = Compiled(add, notices=["note"])
    assert (compiled.signature, compiled.target, compiled.notices) == (ADD_SIGNATURE, "cpu:generic", ("note",))
    compiled.save(tmp_path / "copy.vmfb")
    assert (tmp_path / "copy.vmfb").read_bytes() == add.read_bytes()
    assert compiled.size == add.stat().st_size


def test_damaged_files(add, tmp_path):
    whole, path = add.read_bytes(), tmp_path / "bad.vmfb"
    code = whole.index(b"\x7fELF") + 200
    flipped = whole[:code] + bytes([whole[code] ^ 1]) + whole[code + 1 :]
    for data in [flipped, whole[:-1], *(whole[:size] for size in range(2, len(whole), 97))]:
        path.write_bytes(data)
        with pytest.raises(Error, match="truncated or damaged"):
            Session(path)


def test_files_of_other_kinds(tmp_path):
    np.savez(tmp_path / "data.npz", x=ones(9))
    (tmp_path / "empty").touch()
    for name, message in {"data.npz": "not a compiled", "empty": "is empty", "no": "No such", ".": "directory"}.items():
        with pytest.raises(Error, match=message):
            Compiled(tmp_path / name)


@pytest.mark.parametrize(("version", "message"), [("", "pyqpipe did not compile it"), ("2", "format 2.*Upgrade")])
def test_foreign_and_newer_modules(tmp_path, version, message):
    with pytest.raises(Error, match=message):
        Session(build(tmp_path, ADD, version=version))
