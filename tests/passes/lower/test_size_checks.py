"""Dynamic sizes that disagree are refused. IREE by itself would read past the shorter tensor."""

import numpy as np
import onnx
import pytest

import pyqpipe
from programs import Cases
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Step

MODEL = """<ir_version: 10, opset_import: ["": 20]>
sizes (float[a, 3] x, float[b, 3] y, float[2, c] z, float[d, 2] w)
=> (float[?, 3] sum, float[2, 3] product, float[?, 5] both) {
    [add] sum = Add(x, y)
    [matmul] product = MatMul(z, x)
    [concat] both = Concat<axis = 1>(x, w)
}"""


@pytest.fixture(scope="module")
def session():
    return pyqpipe.Session(pyqpipe.compile(onnx.parser.parse_model(MODEL)), 1)


def inputs(b=4, c=4, d=4):
    rng, shapes = np.random.default_rng(0), {"x": (4, 3), "y": (b, 3), "z": (2, c), "w": (d, 2)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_sizes_that_agree_run(session):
    x, y, z, w = (given := inputs()).values()
    for actual, expected in zip(session.run(given).values(), (x + y, z @ x, np.hstack([x, w])), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "node"), [({"b": 3}, "add"), ({"b": 1}, "add"), ({"c": 5}, "matmul"), ({"d": 2}, "concat")]
)
def test_sizes_that_differ_name_the_node(session, sizes, node):
    with pytest.raises(pyqpipe.Error, match=f"operands of {node} differ in size"):
        session.run(inputs(**sizes))


@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_attention_refuses_a_mask_of_another_length(isa):
    with ir_context(), Cases() as cases:
        x, mask = cases.input((1, 2, 5, 4), dynamic=(2,)), cases.input((1, 1, 1, 5), dynamic=(3,))
        attributes, steps = map(to_attribute, (0.5, [False] * 4)), to_attribute([Step("relu")])
        cases.add("y", ops.Attention(x, x, x, mask, *attributes, x.type, epilogue=steps).output)
    session = pyqpipe.Session(cases.compile(isa), 1)
    np.testing.assert_allclose(session.run(cases.inputs)["y"], cases.expected()["y"], atol=1e-5)
    with pytest.raises(pyqpipe.Error, match=r"differs? in size"):
        session.run(cases.inputs | {"input1": cases.inputs["input1"][..., :3]})
