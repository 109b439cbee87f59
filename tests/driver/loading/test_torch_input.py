"""PyTorch's modules, files, tensors and loaders."""

import numpy as np
import pytest

import pyqpipe
from command_line import command
from pyqpipe.samples import read_samples
from pyqpipe.session.signature import TensorSpec
from quantized import simulated

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())

    def forward(self, x, shift):
        y = self.layers(x)
        return {"scores": y + shift, "nothing": None, "parts": (y.relu(), y.tanh())}


def test_a_module_keeps_its_names_and_its_state():
    net, inputs = Net(), {"x": torch.randn(5, 4), "shift": torch.randn(5, 3)}
    net.layers[0].eval()
    example = {"x": inputs["x"][:2], "shift": inputs["shift"][:2].numpy()}
    model = pyqpipe.load(net, example_inputs=example, dynamic_shapes={name: {0: "batch"} for name in inputs})
    assert [part.training for part in net.layers] == [False, True, True]
    assert net.layers[1].num_batches_tracked == 0
    assert "training mode" in model.notices[0]
    assert [spec.shape for spec in model.signature.inputs] == [("batch", 4), ("batch", 3)]
    actual, expected = simulated(model, {name: x.numpy() for name, x in inputs.items()}), net.eval()(**inputs)
    assert list(actual) == ["scores", "parts.0", "parts.1"]
    for array, tensor in zip(actual.values(), (expected["scores"], *expected["parts"]), strict=True):
        np.testing.assert_allclose(array, tensor.detach(), atol=1e-6)


def test_nodes_and_weights_have_their_modules_names():
    nn = torch.nn
    net = nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), nn.Linear(6, 30), nn.Linear(30, 2)).eval()
    model = pyqpipe.load(net, example_inputs=torch.zeros(1, 3, 8, 8))
    assert {each.name: each.consumers for each in pyqpipe.inspect(model).weights if each.shape[1:]} == {
        "0.0.weight": (("Conv", "0.0"),),
        "1.weight": (("MatMul", "1"),),
        "2.weight": (("MatMul", "2"),),
    }
    for name, halved in ("1", {"1.weight"}), ("node_MatMul*", {"1.weight", "2.weight"}):  # as the exporter has it
        recipe = pyqpipe.Recipe(overrides=[{"name": name, "weights": {"method": "float16", "min_size": 0}}])
        weights = pyqpipe.inspect(pyqpipe.compress(model, recipe)).weights
        assert {each.name for each in weights if "16" in each.encoding} == halved


@pytest.mark.long
def test_a_pt2_file_is_for_the_api_alone(tmp_path):
    net, x, path = torch.nn.Linear(4, 3), torch.randn(2, 4), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(net, (x,)), path)
    np.testing.assert_allclose(
        simulated(pyqpipe.load(path), {"input": x.numpy()})["output"], net(x).detach(), atol=1e-6
    )
    result = command("compress", path, "--recipe", "w8", "-o", tmp_path / "small.mlir")
    assert result.code == 2 and "can run code" in result.err
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(pyqpipe.Error, match="PyTorch cannot read"):
        pyqpipe.load(path)


def test_what_cannot_be_traced_gets_one_line(capfd):
    with pytest.raises(pyqpipe.Error, match="example_inputs="):
        pyqpipe.compress(torch.nn.Linear(4, 3), "w8")
    with pytest.raises(pyqpipe.Error, match=r"\APyTorch cannot trace the module: [^\n]+\Z"):
        pyqpipe.load(torch.nn.Linear(4, 3), example_inputs=torch.zeros(2, 5))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", ["loader", "loader of dicts", "dataset", "with gradients", "bfloat16"])
def test_samples(form):
    x, labels, data = torch.arange(20.0).reshape(5, 4), torch.arange(5), torch.utils.data
    source = {
        "loader": data.DataLoader(data.TensorDataset(x, labels), batch_size=2),
        "loader of dicts": data.DataLoader([({"x": row}, label) for row, label in zip(x, labels, strict=True)], 2),
        "dataset": data.TensorDataset(x, labels),
        "with gradients": {"x": x.clone().requires_grad_(), "labels": labels},
        "bfloat16": {"x": x.bfloat16(), "labels": labels},
    }[form]
    batches = list(read_samples(source, [TensorSpec("x", "float32", ("batch", 4))]))
    np.testing.assert_array_equal(np.concatenate([batch.inputs["x"] for batch in batches]), x.numpy(), strict=True)
    assert np.concatenate([batch.labels for batch in batches]).tolist() == [0, 1, 2, 3, 4]
