import numpy as np
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random, shape_of
from pyqpipe.loading.onnx_input import read_model
from qpipe_dialect.errors import Error


def on_image(body, opset, **weights):
    return build(f"(float[n, 2, 4, 6] x) => (float[a, b, c, d] y) {{ {body} }}", opset, **weights)


def floats(*numbers):
    return np.array(numbers, np.float32)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>", "<axis = 3>", "<axis = -1>"])
def test_old_softmax_flattens(op, axis):
    graph = clean(on_image(f"y = {op}{axis}(x)", 11))
    assert graph.opset_imports == {"": 20}
    assert (ops(graph) == [op]) == (axis in ("<axis = 3>", "<axis = -1>"))
    assert graph.node("to_y").op_type == op
    assert shape_of(graph, "y") == ["n", 2, 4, 6]


def test_old_softmax_of_a_constant():
    assert ops(clean(on_image("s = Softmax(w) y = Add(x, s)", 12, w=random(2, 4, 6)))) == ["Add"]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "u = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0, 5]>(u)"),
        (11, "y, z = Split<axis = 3, split = [2, 4]>(x)"),
        (13, "y, z = Split<axis = 3>(x)"),
        (12, "y = ReduceSum<axes = [1]>(x)"),
        (11, "y = ReduceMax(x)"),
        *((17, f"y = Reduce{kind}<axes = [1, -1]>(x)") for kind in ("Mean", "L2", "Prod", "LogSumExp")),
        (11, "d, mask = Dropout<ratio = 0.3>(x) y = Relu(d)"),
        (11, "y = Resize(x, none, scales)"),
        (11, "y = Resize(x, none, none, sizes)"),
        (
            11,
            'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">'
            "(x, none, scales)",
        ),
        (16, 'y = GridSample<mode = "bicubic">(x, grid)'),
        (16, "y = GridSample(x, grid)"),
        (11, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)"),
        (17, "t = Transpose<perm = [0, 2, 3, 1]>(x) y = DFT(t)"),
        (9, 'y = Upsample<mode = "linear">(x, scales)'),
        (10, "y = Resize(x, scales)"),
        (10, "y = Resize(x, smaller)"),
        (7, "c = Clip<min = 0.0>(x) p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(c) y = Conv(p, w)"),
        (9, "s = Slice<starts = [1], ends = [3], axes = [2]>(x) y = Softmax(s)"),
    ],
)
def test_upgrade_keeps_the_meaning(opset, body):
    weights = {
        "none": floats(),
        "scales": floats(1, 1, 2, 1.5),
        "smaller": floats(1, 1, 0.75, 0.7),
        "sizes": [3, 2, 5, 9],
        "grid": random(3, 2, 2, 2),
        "boxes": floats([0, 1, 3, 3]),
        "first": [0],
        "w": random(64, 2, 3, 3),
    }
    graph = clean(on_image(body, opset, **{name: value for name, value in weights.items() if name in body}))
    assert graph.opset_imports == {"": 20}
    assert graph[-1].name == "to_y" or "Softmax" in body or "DFT" in body


def test_newer_opsets_stay():
    assert clean(on_image("y = Relu(x)", 22)).opset_imports == {"": 22}


@pytest.mark.parametrize(("opset", "message"), [(1, "opset 1 cannot be upgraded"), (999, "newer")])
def test_opsets_out_of_reach(opset, message):
    with pytest.raises(Error, match=message):
        read_model(on_image("y = Pad<paddings = [0, 0, 0, 0, 0, 0, 0, 1]>(x)", opset))
