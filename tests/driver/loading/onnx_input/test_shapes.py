import numpy as np
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random, shape_of
from pyqpipe.loading.onnx_input import read_model
from qpipe_dialect.errors import Error

PAIR = "(float[batch, seq, 4] ids, float[batch, ?, 4] mask) => (float[9, 9, 9] y) { y = Concat<axis = 1>(ids, mask) }"
SIZES = "s = Shape(x) b = Slice(s, zero, one) t = Slice(s, one, two)"
INDICES = {"zero": [0], "one": [1], "two": [2]}


def test_a_fixed_name_holds_for_all_inputs_and_stale_shapes_lose():
    graph = read_model(build(PAIR), {"ids": (2, 5, 4)}).model.graph
    assert shape_of(graph, "mask") == shape_of(graph, "y") == [2, None, 4]


def test_minus_one_is_dynamic():
    proto = build("(float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert shape_of(read_model(proto).model.graph, "y") == [None, 2]
    assert shape_of(read_model(proto, {"x": [7, 2]}).model.graph, "y") == [7, 2]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"idz": (1, 1, 4)}, "Did you mean 'ids'"),
        ({"ids": (1, 4)}, "3 dimensions, not 2"),
        ({"ids": (1, 1, 5)}, "fixed at 4"),
        ({"ids": (1, -1, 4)}, "not a list of sizes"),
        ({"ids": "1x1x4"}, "not a list of sizes"),
        ({"ids": (1, 1, 4), "mask": (2, 1, 4)}, "'batch' is given as 1 for 'ids' and as 2 for 'mask'"),
    ],
)
def test_wrong_shapes(shapes, message):
    with pytest.raises(Error, match=message):
        read_model(build(PAIR), shapes)


def test_input_without_rank():
    proto = build("(float[] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(Error, match="--shape x="):
        read_model(proto)
    assert shape_of(clean(proto, {"x": (2, 3)}), "y") == [2, 3]


@pytest.mark.parametrize("body", ["y = Reshape(x, target)", "y = Add(x, w)"])
def test_shape_that_the_model_cannot_take(body):
    with pytest.raises(Error, match=r"'to_y'.*Check the inputs' shapes"):
        read_model(build(f"(float[n] x) => (float[6] y) {{ {body} }}", target=[2, 3], w=random(6)), {"x": [5]})


@pytest.mark.parametrize(
    ("target", "constant", "shape"),
    [
        ("b, t, two, rest", [0, 0, 2, 3], ["batch", "seq", 2, 3]),
        ("rows, rest", [-1, 6], ["batch*seq", 6]),
        ("t, b, rest", None, ["seq", "batch", 6]),
    ],
)
def test_reshape_chains(target, constant, shape):
    body = f"{SIZES} rows = Mul(b, t) c = Concat<axis = 0>({target}) y = Reshape(x, c)"
    graph = clean(build(f"(float[batch, seq, 6] x) => (float[] y) {{ {body} }}", rest=[-1], **INDICES))
    assert shape_of(graph, "y") == shape
    if constant:
        assert ops(graph) == ["Reshape"]
        assert graph[0].inputs[1].const_value.numpy().tolist() == constant


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("p = Slice(table, zero, t) y = Add(x, p)", ["batch", "seq", 6]),
        ("n = Squeeze(t) z = Squeeze(zero) o = Squeeze(one) r = Range(z, n, o) y = Cast<to = 1>(r)", ["seq"]),
        ("c = Concat<axis = 0>(b, two) y = ConstantOfShape(c)", ["batch", 2]),
        ("c = Concat<axis = 0>(two, one, one) y = Tile(x, c)", ["2*batch", "seq", 6]),
        ("y = Concat<axis = 1>(x, x)", ["batch", "2*seq", 6]),
        ("y = Flatten(x)", ["batch", "6*seq"]),
        ("c = Concat<axis = 0>(zero, b) y = Pad(x, c, , one)", ["batch", "batch + seq", 6]),
        ("c = Concat<axis = 0>(b, t, two) y = Resize(x, , , c)", ["batch", "seq", 2]),
        ("n = Neg(one) c = Concat<axis = 0>(t, n) e = Equal(c, n) w = Where(e, one, c) y = Expand(row, w)", ["seq", 6]),
        ("d = Sub(two, t) h = Div(d, two) y = Slice(x, zero, h, one)", ["batch", None, 6]),
        ("n = NonZero(x) y = Cast<to = 1>(n)", [3, None]),
    ],
)
def test_symbolic_dimensions(body, shape):
    text = f"(float[batch, seq, 6] x) => (float[] y) {{ {SIZES} {body} }}"
    assert shape_of(clean(build(text, table=random(9, 6), row=random(1, 6), **INDICES)), "y") == shape


def test_broadcast_of_two_symbols_is_neither():
    proto = build("(float[m] a, float[n] b) => (int64[1] y) { c = Add(a, b) y = Shape(c) }")
    assert shape_of(clean(proto, a=random(1), b=random(4)), "c") == [None]


def test_if_keeps_what_its_branches_agree_on():
    proto = build("""(float[n, 2] x, bool c) => (float[] y) { y = If(c) <
        then_branch = a () => (float[] p) { k = Constant<value_float = 2.0>() p = Mul(x, k) },
        else_branch = b () => (float[] q) { q = Concat<axis = 1>(x, x) }> }""")
    graph = clean(proto, c=np.array(True))
    assert shape_of(graph, "y") == ["n", None]
    assert list(graph[0].attributes["then_branch"].value.initializers) == ["k"]


def test_loop_does_not_fold_the_shape_of_a_growing_value():
    text = """(float[2, 3] x) => (float[] y, int64[] sizes) { y, sizes = Loop(count, , x) <
        body = b (int64 i, bool go, float[] v) => (bool on, float[] longer, int64[] s) {
            on = Identity(go) s = Shape(v) longer = Concat<axis = 0>(v, x) }> }"""
    graph = clean(build(text, count=3))
    assert shape_of(graph, "v") == shape_of(graph, "y") == [None, 3]
    assert shape_of(graph, "sizes") == [None, 2]


def test_scan():
    text = """(float[2] x, float[n, 2] rows) => (float[] y, float[] all) { y, all = Scan(x, rows) <num_scan_inputs = 1,
        body = b (float[] total, float[] row) => (float[] next, float[] item) {
            next = Add(total, row) item = Identity(next) }> }"""
    graph = clean(build(text))
    assert (shape_of(graph, "y"), shape_of(graph, "all")) == ([2], ["n", 2])


def test_branch_in_a_loop_that_is_never_taken_need_not_fit():
    text = """(float[2, 3] x) => (float[] y) { y = Loop(count, , x) <
        body = b (int64 i, bool go, float[] v) => (bool on, float[] next) {
            on = Identity(go) s = Shape<end = 1>(x) c = Equal(s, one)
            r = If(c) <then_branch = t () => (float[] p) { p = Squeeze(x, zero) },
                       else_branch = e () => (float[] q) { q = Neg(x) }>
            next = Add(v, r) }> }"""
    assert ops(read_model(build(text, count=3, **INDICES)).model.graph) == ["Loop", "Identity", "Neg", "Add"]
