import numpy as np
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random
from pyqpipe.loading.onnx_input import read_model
from qpipe_dialect.errors import Error


def on_rows(body, **weights):
    return build(f"(float[2, 40] x) => (float[] y) {{ {body} }}", **weights)


def test_nodes_that_do_nothing_go():
    graph = clean(on_rows("a = Identity(x) b = Dropout(a) r = Relu(b) c = CastLike(r, x) y = Cast<to = 1>(c)"))
    assert [(node.name, node.outputs[0].name) for node in graph] == [("to_r", "y")]


def test_identity_stays_between_names_that_must_not_change():
    text = "(float[2] x) => (float[2] a, float[2] b, float[2] c) { a = Identity(x) b = Relu(x) c = Identity(b) }"
    assert ops(clean(build(text))) == ["Identity", "Relu", "Identity"]


def test_training_dropout_is_refused():
    with pytest.raises(Error, match="evaluation mode"):
        read_model(on_rows("y = Dropout(x, ratio, on)", ratio=0.5, on=True))


def test_tiny_addend_survives():
    assert ops(clean(on_rows("y = Add(x, epsilon)", epsilon=1e-12))) == ["Add"]


@pytest.mark.parametrize("count", [2, 100])
def test_integer_division_rounds_toward_zero(count):
    body = "q = Div(a, b) s = ReduceSum(q) f = Cast<to = 1>(s) y = Add(x, f)"
    assert ops(clean(on_rows(body, a=[-7] * count, b=[2]))) == ["Add"]


def test_weight_with_one_reader_is_rearranged():
    body = "i = Identity(w) c = Cast<to = 1>(i) t = Transpose(c) y = MatMul(x, t)"
    graph = clean(on_rows(body, w=random(50, 40).astype(np.float16)))
    assert (ops(graph), list(graph.initializers)) == (["MatMul"], ["t"])


def test_reading_a_weights_shape_does_not_share_it():
    body = "t = Transpose(w) p = MatMul(x, t) s = Size(w) f = Cast<to = 1>(s) y = Div(p, f)"
    assert ops(clean(on_rows(body, w=random(50, 40)))) == ["MatMul", "Div"]


@pytest.mark.parametrize("second", ["w", "copy"])
def test_tied_weight_stays_one_tensor(second):
    text = f"(int64[2] ids) => (float[] y) {{ e = Gather(w, ids) t = Transpose({second}) y = MatMul(e, t) }}"
    graph = clean(build(text, w=random(50, 40), copy=random(50, 40)))
    assert (ops(graph), list(graph.initializers)) == (["Gather", "Transpose", "MatMul"], ["w"])


def test_dequantize_is_not_folded():
    graph = clean(on_rows("d = DequantizeLinear(w, s) y = Add(x, d)", w=np.ones(40, np.int8), s=0.5))
    assert ops(graph) == ["DequantizeLinear", "Add"]


def test_large_results_are_not_folded():
    assert ops(clean(on_rows("c = ConstantOfShape(s) y = MatMul(x, c)", s=[40, 4000]))) == ["ConstantOfShape", "MatMul"]


def test_if_on_a_known_shape_is_inlined():
    body = """s = Shape<end = 1>(x) c = Equal(s, two) y = If(c) <
        then_branch = a () => (float[] p) { k = Constant<value_ints = [0]>() p = Unsqueeze(x, k) },
        else_branch = b () => (float[] q) { q = Neg(x) }>"""
    assert ops(clean(on_rows(body, two=[2]))) == ["Unsqueeze"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = SplitToSequence<axis = 1>(x, step) y = SequenceAt(s, last)", ["Split"]),
        ("s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, last)", ["Split", "Squeeze"]),
        (
            "e = SequenceEmpty() a = SequenceInsert(e, x) n = Neg(x) b = SequenceInsert(a, n, last)"
            "y = ConcatFromSequence<axis = -1, new_axis = 1>(b)",
            ["Neg", "Unsqueeze", "Unsqueeze", "Concat"],
        ),
        ("s = SequenceConstruct(x, x) n = SequenceLength(s) f = Cast<to = 1>(n) y = Mul(x, f)", ["Mul"]),
    ],
)
def test_sequences_become_tensors(body, expected):
    assert ops(clean(on_rows(body, step=15, last=-1))) == expected
