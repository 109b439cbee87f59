"""The forms that are left to IREE are right, and no attribute of any op goes unread."""

import numpy as np
import onnx
import pytest

import pyqpipe
from conformance.hard_cases import graph, i64, normal
from conformance.judging import RIGHT, judge
from devices import need
from models import Net
from qpipe_dialect.context import ir_context
from qpipe_passes.lower.onnx.forms import IREE_FORMS
from qpipe_passes.lower.onnx.node import LOWERINGS
from qpipe_passes.onnx_ops import OnnxOp

# The node, the shapes of its data, the rank of its result, and its constant list.
FORMS = [
    *((f"{op}(a, b)", [(2, 1, 3), (5, 1)], 3, None) for op in ("Add", "Div", "Mul", "Sub")),
    ("Sub(a, b)", [(1,), (4, 3)], 2, None),
    ("Concat<axis=0>(a, b)", [(2, 3), (1, 3)], 2, None),
    ("Concat<axis=-2>(a, b, c)", [(2, 3, 2), (2, 1, 2), (2, 2, 2)], 3, None),
    *((f"Flatten<axis={axis}>(a)", [(2, 3, 4)], 2, None) for axis in (-3, -1, 0, 2, 3)),
    ("MatMul(a, b)", [(3, 5), (5, 1)], 2, None),
    ("MatMul(a, b)", [(2, 1, 3, 5), (2, 1, 5, 4)], 4, None),
    ("Reshape(a, s)", [(2, 3, 4)], 3, i64(0, -1, 2)),
    ("Reshape<allowzero=1>(a, s)", [(2, 3, 4)], 2, i64(3, 8)),
    ("Squeeze(a, s)", [(1, 3, 1, 1)], 2, i64(-1, 0)),
    ("Transpose(a)", [(2, 3, 4)], 3, None),
    ("Transpose<perm=[2, 0, 3, 1]>(a)", [(2, 3, 1, 4)], 4, None),
    ("Unsqueeze(a, s)", [(2, 3)], 5, i64(-1, 2, 0)),
]


def case(node, shapes, rank, listed):
    feed = {name: normal(*shape) for name, shape in zip("abc", shapes, strict=False)}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    text = f"({inputs}) => (float[{','.join('?' * rank)}] y) {{ y = {node} }}"
    made = graph(text, [feed], None if listed is None else {"s": listed}, decibels=120)
    made.name = f"{node} of {shapes}"
    return made


CASES = [case(*form) for form in FORMS]


@ir_context()
def left_to_iree(model):
    return {op.op_type for op in pyqpipe.run_passes(model, "lower-onnx").program.ops() if isinstance(op, OnnxOp)}


def test_the_cases_cover_the_table():
    left = [left_to_iree(each.model) - {"Constant"} for each in CASES]
    assert all(left) and set.union(*left) == IREE_FORMS.keys()


@pytest.mark.parametrize("target", ["cpu:portable", "vulkan"])
def test_iree_is_right_on_them(target):
    need(target)
    assert {name: each for name, each in judge(CASES, target, size=len(CASES)).items() if each.kind != RIGHT} == {}


@pytest.mark.parametrize("kind", ["float[n]", "float[0]", "float16[2]", "uint8[2]"])
def test_other_sizes_and_types_are_ours(kind):
    text = f'<ir_version: 10, opset_import: ["": 20]> g ({kind} a, {kind} b) => ({kind} y) {{ y = Div(a, b) }}'
    assert left_to_iree(onnx.parser.parse_model(text)) == set()


@pytest.mark.parametrize("op_type", LOWERINGS)
def test_a_lowering_takes_all_of_its_ops_attributes(op_type):
    attributes = onnx.defs.get_schema(op_type).attributes
    assert {name for name, each in attributes.items() if each.type != each.type.GRAPH} <= LOWERINGS[
        op_type
    ].attributes.keys()


def test_an_unknown_value_is_refused_at_load():
    model = graph(
        '(float[4] x) => (float[6] y) { [edges] y = Pad<mode="symmetric">(x, p) }', [], {"p": np.int64([1, 1])}
    )
    with pytest.raises(pyqpipe.Error, match=r"Pad \(node 'edges'\): its mode is 'symmetric', and not one of constant"):
        pyqpipe.load(model.model)


@pytest.mark.parametrize("target", ["cpu", "vulkan:generic"])
def test_plain_loops_reach_a_buffer_at_any_offset(target):
    need(target)
    net, x = Net(), np.random.default_rng(0).standard_normal((3, 50), np.float32)
    model = net.model(net.CumSum(net.Softmax(net.input("x", ["rows", "length"])), np.int64(1)))
    [actual] = pyqpipe.Session(pyqpipe.compile(model, target)).run({"x": x}).values()
    np.testing.assert_allclose(actual, np.exp(x).cumsum(1) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.long
def test_many_long_rows_are_all_summed_on_vulkan():
    need("vulkan:generic")
    net = Net()
    model = net.model(net.ReduceSum(net.input("x", ["rows", "length"]), np.int64([1])))
    session = pyqpipe.Session(pyqpipe.compile(model, "vulkan:generic"))
    [sums] = session.run({"x": np.ones((768, 23000), np.float32)}).values()
    assert (sums == 23000).all()
