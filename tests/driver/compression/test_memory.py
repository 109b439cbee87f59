"""A model's float weights do not stay in memory while it is compressed."""

import re
from pathlib import Path

import onnx
import pytest

import pyqpipe
from models import Net

MAPS = Path("/proc/self/smaps")


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's account of mapped files")
def test_external_data_is_resident_one_weight_at_a_time(tmp_path):
    net, layers = Net(), 12
    x = net.input("x", [1, 1024])
    for _ in range(layers):
        x = net.MatMul(x, net.weight(1024, 1024))
    onnx.save(net.model(x), tmp_path / "model.onnx", save_as_external_data=True, location="model.data")
    model = pyqpipe.load(tmp_path / "model.onnx")
    assert not pyqpipe.compress(model, "w8").summary().skips
    (kilobytes,) = re.findall(rf"{re.escape(str(tmp_path))}/model.data\n.*?Rss: *(\d+)", MAPS.read_text(), re.DOTALL)
    assert int(kilobytes) < 4096 * layers / 3
