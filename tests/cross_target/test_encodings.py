"""Every encoding of a weight decodes to the same values on a GPU, and stays compressed in the file."""

import functools

import numpy as np
import pytest

import pyqpipe
from devices import need, runs_here
from models import Net, run_onnx
from pyqpipe.compiler import ptx

ROWS, COLUMNS = 333, 301  # small enough for IREE to decode ahead of time, if it could; rows end inside a byte
HALF = {"sparsity": 0.5}
TABLE = {"method": "palettize", "table": "uniform"}
ENCODINGS = {
    "int8": {"weights": {"bits": 8, "symmetric": False}},
    "uint4": {"weights": {"bits": 4, "block_size": 32, "signed": False, "symmetric": False}},
    "int2": {"weights": {"bits": 2, "block_size": 16}},
    "lut3": {"weights": {**TABLE, "bits": 3, "int8_table": True, "channel_scales": True}},
    "vectors": {"weights": {"method": "palettize", "bits": 1, "vector_size": 2, "granularity": "tensor"}},
    "sparse_float16": {"weights": "float16", "prune": HALF},
    "sparse_int4": {"weights": {"bits": 4, "symmetric": False}, "prune": HALF},
    "sparse_lut6": {"weights": {**TABLE, "bits": 6}, "prune": HALF},
}


@functools.cache
def compressed():
    """Gather returns a weight's rows as they are decoded."""
    net = Net()
    ids = net.input("ids", [ROWS], np.int64)
    model = net.model(*(net.Gather(net.weight(ROWS, COLUMNS, name=name), ids) for name in ENCODINGS))
    return pyqpipe.compress(model, pyqpipe.Recipe(overrides=[{"name": name, **ENCODINGS[name]} for name in ENCODINGS]))


@pytest.mark.parametrize("target", ["vulkan:generic", "cuda"])
def test_encodings(target, tmp_path):
    need(target)
    summary, compiled = compressed().summary(), pyqpipe.compile(compressed(), target)
    assert not summary.skips
    assert compiled.size < summary.bytes_after + ROWS * COLUMNS * 2  # half of one weight in float32 is left for code
    if not runs_here(target):
        assert "assembled its PTX" in ptx.assemble(compiled)
        return
    inputs = {"ids": np.arange(ROWS)}
    compressed().save(tmp_path / "model.onnx", exact=True)
    actual = pyqpipe.Session(compiled).run(inputs)
    for name, expected in run_onnx(tmp_path / "model.onnx", inputs).items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=name)
