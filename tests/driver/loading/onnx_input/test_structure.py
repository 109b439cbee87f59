import onnx
import onnx_ir as ir
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random
from pyqpipe.loading.onnx_input import read_model
from qpipe_dialect.errors import Error

UNARY = "(float[2] x) => (float[2] y)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => () { y = Relu(x) }", "no outputs"),
        (UNARY + "{ y = Add(x, ghost) }", "'to_y'.* reads 'ghost'"),
        (UNARY + "{ z = Relu(x) }", "nothing computes the output 'y'"),
        (UNARY + "{ a = Add(x, y) y = Relu(a) }", "cycle"),
        (UNARY + "{ y = Relu(x) y = Neg(x) }", "malformed"),
        (
            UNARY + "{ a = local.F(x) b = local.F(a) y = Odd(b) }",
            r"local.F \(nodes 'to_a', 'to_b'\), Odd \(node 'to_y'\)\.",
        ),
        (UNARY + "{ y = Add(x) }", "'to_y'.* not valid"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "'x' is a tensor of strings"),
        (UNARY + "{ s = Cast<to = 8>(x) y = Cast<to = 1>(s) }", "'to_s'.* strings"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'to_y'.* a sequence"),
        ("(float[2] x, int64[n] s) => (float[2] y) { y = Reshape(x, s) }", "rank of .*'to_y'"),
    ],
)
def test_refusals(text, message, caplog):
    with pytest.raises(Error, match=message):
        read_model(build(text))
    assert not caplog.records


def test_functions_are_inlined():
    text = """{ a = local.F<k = 2.0>(x) y = local.F<k = 3.0>(a) }
        <domain: "local", opset_import: ["" : 11]>
        F<k>(p) => (q) {
            c = Constant<value = float[2] {1, 2}>() m = Mul(p, c) u = Unsqueeze<axes = [0]>(m)
            r = LeakyRelu<alpha: float = @k>(u) q = Squeeze<axes = [0]>(r) }"""
    assert ops(clean(build(UNARY + text, 11))) == ["Mul", "Unsqueeze", "LeakyRelu", "Squeeze"] * 2


def test_names_are_kept_or_made_unique():
    proto = build(UNARY + "{ a = Relu(x) b = Neg(a) c = Abs(b) d = Exp(c) y = Sin(d) }")
    for node, name in zip(proto.graph.node, ["", "n", "n", "n_1", 'é/"'], strict=True):
        node.name = name
    graph = read_model(proto).model.graph
    names = [node.name for node in graph]
    assert names[0] and names[1:] == ["n", "n_2", "n_1", 'é/"']
    assert [node.outputs[0].name for node in graph] == list("abcdy")
    assert ir.to_proto(read_model(proto).model) == ir.to_proto(read_model(proto).model)


def test_nodes_are_sorted_and_unused_ones_go_but_not_inputs():
    proto = build("(float[2] x, float[1] idle) => (float[2] y) { y = Neg(a) dead = local.F(w) a = Relu(x) }", w=1.0)
    graph = read_model(proto).model.graph
    assert ops(graph) == ["Relu", "Neg"]
    assert [value.name for value in graph.inputs] == ["x", "idle"]
    assert not graph.initializers


def test_initializers_listed_as_inputs_are_constants():
    proto = build("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=random(2))
    assert [value.name for value in clean(proto).inputs] == ["x"]
    assert "'w'" in read_model(proto).notices[0]


def test_constant_outputs():
    text = "(float[2] x) => (int64[2] a, int64[1] b) { a = Constant<value_ints = [1, 2]>() b = Shape(x) }"
    assert list(clean(build(text)).initializers) == ["a", "b"]


def test_equal_weights_are_merged():
    text = "(float[1, 40] x) => (float[1, 40] y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    graph = clean(build(text, u=random(40, 40), v=random(40, 40), w=random(40, 40, seed=1)))
    assert list(graph.initializers) == ["u", "w"]


def test_equal_weights_of_two_branches_are_merged():
    proto = build("""(float[1, 40] x, bool c) => (float[1, 40] y) { y = If(c) <
        then_branch = a () => (float[1, 40] p) { p = MatMul(x, w) },
        else_branch = b () => (float[1, 40] p) { n = Neg(x) p = MatMul(n, w) }> }""")
    for attr in proto.graph.node[0].attribute:
        attr.g.initializer.append(onnx.numpy_helper.from_array(random(40, 40), "w"))
    assert list(clean(proto).initializers) == ["w"]


def test_long_chain():
    steps = " ".join(f"v{i + 1} = Identity(v{i}) v{i + 2} = Mul(v{i + 1}, k)" for i in range(0, 3000, 2))
    proto = build(f"(float[n] v0) => (float[n] v3000) {{ {steps} }}", k=1.5)
    assert len(read_model(proto).model.graph) == 1500
