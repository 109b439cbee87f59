"""Arrays that stay on the device: on the CPU, and on each GPU that is here."""

import functools
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyqpipe
from devices import need, runs_here
from models import Net
from pyqpipe import DeviceArray, Error, Session
from pyqpipe.session.drivers import CPU

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
INPUTS = {"x": np.arange(12, dtype=np.float32).reshape(3, 4), "ids": np.array([9, 0, 4], np.int32)}
SUM = INPUTS["x"] + TABLE[INPUTS["ids"]]


@functools.cache
def compiled(target):
    net = Net()
    total = net.Add(
        net.input("x", ["n", 4]), net.Gather(net.constant(TABLE), net.input("ids", ["n"], np.int32)), name="sum"
    )
    codes = net.Cast(net.Add(total, 150.0), to=2, name="codes")
    return pyqpipe.compile(net.model(total, codes, net.Greater(total, 20.0, name="large")), target)


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def session(request):
    if request.param == "cuda" and not runs_here("cuda"):
        pytest.skip("there is no NVIDIA GPU")
    need(request.param)
    return Session(compiled(request.param))


def test_an_output_is_the_next_input(session, monkeypatch):
    inputs = session.to_device(INPUTS)
    session.run_on_device(inputs)
    with monkeypatch.context() as patch:
        for name in ("upload", "download"):
            patch.setattr(inputs["x"].device, name, lambda *_: pytest.fail("an array crossed to the other side"))
        for _ in range(3):
            inputs["x"] = session.run_on_device(inputs)["sum_out"]
    assert repr(inputs["x"]) == f"<DeviceArray of float32[3, 4] on {session.target.partition(':')[0]}>"
    np.testing.assert_array_equal(session.run(inputs)["sum_out"], SUM + 3 * TABLE[INPUTS["ids"]], strict=True)


def test_arrays_keep_their_types_and_outlive_their_session(session):
    other = Session(compiled(session.target.partition(":")[0]))
    outputs = other.run_on_device(other.to_device({"ids": [9, 0, 4]}) | {"x": INPUTS["x"]})
    del other
    gc.collect()
    np.testing.assert_array_equal(outputs["codes_out"].numpy(), (SUM + 150).astype(np.uint8), strict=True)
    np.testing.assert_array_equal(np.asarray(outputs["large_out"]), SUM > 20, strict=True)
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(session.run, INPUTS | {"x": outputs["sum_out"]}).result()
    np.testing.assert_array_equal(again["sum_out"], SUM + TABLE[INPUTS["ids"]])


def test_device_arrays_are_checked_like_others(session):
    inputs = session.to_device(INPUTS)
    with pytest.raises(Error, match="Dimension 'n' is 3 in input 'x' but 2"):
        session.run(inputs | session.to_device({"ids": [1, 2]}))
    with pytest.raises(Error, match="has type float32, but the model takes int32"):
        session.run(inputs | {"ids": inputs["x"]})
    with pytest.raises(Error, match="holds 10, but it indexes a table of 10 rows"):
        session.run(inputs | {"ids": DeviceArray.upload(inputs["x"].device, np.array([1, 10, 2], np.int32))})
    with pytest.raises(Error, match=r"no input 'id'\. .*ids"):
        session.to_device({"id": [1]})
    with pytest.raises(Error, match="Inputs go by name"):
        session.to_device(INPUTS["x"])


def test_empty_arrays_go_to_the_device_and_back(session):
    empty = session.to_device({"x": np.ones((0, 4)), "ids": np.ones(0, int)})
    np.testing.assert_array_equal(empty["x"].numpy(), np.ones((0, 4), np.float32), strict=True)


def test_dlpack_shares_the_memory():
    session = Session(compiled("cpu"))
    outputs = session.run_on_device(INPUTS)
    first, second = np.from_dlpack(outputs["sum_out"]), np.from_dlpack(outputs["sum_out"])
    assert np.shares_memory(first, second)
    assert not np.shares_memory(first, np.from_dlpack(outputs["sum_out"], copy=True))
    for name, expected in session.run(INPUTS).items():
        np.testing.assert_array_equal(np.from_dlpack(outputs[name]), expected, strict=True)


def test_a_shared_array_outlives_everything_else():
    code = (
        "import gc, sys, numpy as np, pyqpipe\n"
        "inputs = {'x': np.ones((1, 4)), 'ids': [1]}\n"
        "shared = np.from_dlpack(pyqpipe.Session(sys.argv[1], 2).run_on_device(inputs)['sum_out'])\n"
        "gc.collect()\n"
        "print(shared.tolist(), 'torch_mlir' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, compiled("cpu").path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[[5.0, 6.0, 7.0, 8.0]] False\n", "")


def test_vulkan_says_that_it_cannot_share():
    need("vulkan")
    with pytest.raises(BufferError, match=r"Copy the array with \.numpy\(\)"):
        Session(compiled("vulkan")).to_device(INPUTS)["x"].__dlpack__()


def test_a_borrowed_tensor_is_not_copied():
    """This is how a tensor on a GPU gets in."""
    device, memory = CPU.open(1), np.zeros(64, np.float32)
    borrowed = DeviceArray.borrow(device, memory[-memory.ctypes.data % 64 // 4 :][:4], "x", "float32")
    memory += 1
    assert borrowed.numpy().tolist() == [1] * 4
    with pytest.raises(Error, match="has type float32, but the model takes int32"):
        DeviceArray.borrow(device, memory, "x", "int32")
    with pytest.raises(Error, match="Make it contiguous"):
        DeviceArray.borrow(device, memory[::2], "x", "float32")


def test_pytorch_tensors_stay_on_the_gpu():
    torch = pytest.importorskip("torch") if runs_here("cuda") else pytest.skip("there is no NVIDIA GPU")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    outputs = Session(compiled("cuda")).run_on_device(
        {name: torch.tensor(x, device="cuda") for name, x in INPUTS.items()}
    )
    total = torch.from_dlpack(outputs["sum_out"])
    assert total.is_cuda and total.tolist() == SUM.tolist()
    misaligned = Session(compiled("cuda")).run({"x": total[1:], "ids": [0, 0]})
    assert misaligned["sum_out"].tolist() == (SUM[1:] + TABLE[0]).tolist()
