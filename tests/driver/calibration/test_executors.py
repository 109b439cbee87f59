"""`executor=` gives the same bytes as one process."""

import contextlib
import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import pyqpipe
from models import Net, random_inputs
from pyqpipe.calibration import executors

# Statistics with histograms, rounding that samples guide, and a table.
RECIPE = pyqpipe.Recipe(
    "w8a8",
    activations={"observer": "percentile"},
    overrides=[
        {"name": "guided", "weights": {"bits": 4, "rounding": "gptq"}, "activations": "none"},
        {"name": "table", "weights": {"method": "palettize", "bits": 4, "rounding": "nearest"}, "activations": "none"},
    ],
)


class Counting(Executor):
    def __init__(self, inner):
        self.inner, self.tasks = inner, 0

    def submit(self, function, /, *arguments):
        self.tasks += 1
        return self.inner.submit(function, *arguments)


def files(executor, folder):
    net = Net()
    x = net.input("x", ["batch", 64])
    for name in "first", "second", "guided", "table":
        x = net.Relu(net.Gemm(x, net.weight(64, 64), net.weight(64), name=name))
    samples = random_inputs(source := net.model(x), 11, batch=5)
    pyqpipe.compress(source, RECIPE, samples, check=False, executor=executor).save(folder / "small.mlir")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def dask():
    distributed = pytest.importorskip("distributed", reason="Dask is not installed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client.get_executor()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return files(None, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize(
    "start", [pytest.param(dask, marks=pytest.mark.long), lambda: ThreadPoolExecutor(3)], ids=["dask", "threads"]
)
def test_the_same_bytes(start, alone, tmp_path):
    with start() as inner:
        assert files(executor := Counting(inner), tmp_path) == alone
    assert executor.tasks == 3 + 4  # shards, and weights


def test_only_a_few_tasks_are_held_at_once(monkeypatch):
    monkeypatch.setattr(executors, "MAX_PENDING_BYTES", 5000)
    with ThreadPoolExecutor(1) as inner:
        results = executors.in_order(executor := Counting(inner), len, (bytes(1000 + n) for n in range(50)))
        assert (next(results), executor.tasks) == (1000, 5)
        assert list(results) == list(range(1001, 1050))


def test_a_worker_that_dies_and_an_executor_that_is_none():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(pyqpipe.Error, match="stopped"),
    ):
        list(executors.in_order(pool, os._exit, [1]))
    with pytest.raises(pyqpipe.Error, match="get_executor"):
        pyqpipe.compress("model.onnx", "w8", executor=4)
