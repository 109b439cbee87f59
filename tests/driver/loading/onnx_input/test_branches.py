"""An If whose branches give different ranks, as PyTorch exports `x.squeeze(-1)` at a free size."""

import onnx_ir as ir
import pytest

import pyqpipe
from driver.loading.onnx_input.onnx_cases import build, clean, ops, random, run
from pyqpipe.loading.onnx_input import read_model, simplify

CONSTANTS = {"last": [-1], "one": [1], "two": 2, "w": random(3, 4)}
SQUEEZE = """n = Shape<start = -1>(x) c = Equal(n, one)
    s = If(c) <then_branch = t () => (float[] p) { p = Squeeze(x, last) },
               else_branch = e () => (float[] q) { q = Identity(x) }>"""
RESTORE = """dims = Shape(r) rank = Size(dims) flat = Equal(rank, two)
    u = If(flat) <then_branch = t2 () => (float[] p2) { p2 = Unsqueeze(r, last) },
                  else_branch = e2 () => (float[] q2) { q2 = Neg(r) }>"""


def model(rest, start=SQUEEZE):
    return build(f"(float[2, 3, T] x) => (float[] y) {{ {start} {rest} }}", **CONSTANTS)


@pytest.mark.parametrize("length", [1, 4])
def test_what_follows_moves_in_until_the_ranks_agree(length):
    proto = model(f"k = Sin(x) r = Add(s, s) {RESTORE} v = Mul(u, k) y = Tanh(v)")
    graph = clean(proto, x=random(2, 3, length))
    assert [ops(graph).count(op_type) for op_type in ("If", "Add", "Sin", "Tanh")] == [1, 2, 1, 1]


@pytest.mark.parametrize("length", [1, 4])
def test_ranks_that_differ_within_a_branch(length):
    outer = f"""m = ReduceSum<keepdims = 0>(x) d = Cast<to = 9>(m)
        r = If(d) <then_branch = a () => (float[] s) {{ {SQUEEZE} }},
                   else_branch = b () => (float[] z) {{ z = Abs(x) }}>"""
    clean(model(f"{RESTORE} y = Relu(u)", outer), x=random(2, 3, length))


def test_a_branch_that_the_rest_does_not_fit_is_an_error_at_run_time():
    proto = model("y = Gemm(s, w)")
    read = read_model(proto)
    assert "If" not in ops(clean(proto, x=random(2, 3, 1)))
    assert "to_s: inputs that take its else_branch are an error, since there node 'to_y' (Gemm)" in read.notices[0]
    with pytest.raises(Exception, match="Squeeze"):
        run(ir.to_proto(read.model), {"x": random(2, 3, 2)})


def test_that_error_does_not_rest_on_the_branch_itself():
    start = SQUEEZE.replace("Squeeze(x, last)", "ReduceSum<keepdims = 0>(x, last)")
    with pytest.raises(Exception, match="the_model_fits_only_its_then_branch"):
        run(ir.to_proto(read_model(model("y = Gemm(s, w)", start)).model), {"x": random(2, 3, 2)})


def test_an_output_must_have_one_rank():
    with pytest.raises(pyqpipe.Error, match="the rank of the output 'y' of node 'to_s'"):
        read_model(model("y = Relu(s)"))


def test_copies_are_bounded(monkeypatch):
    monkeypatch.setattr(simplify, "MAX_COPIED", 2)
    with pytest.raises(pyqpipe.Error, match=r"'to_s' \(If\) give different ranks"):
        read_model(model(f"r = Relu(s) {RESTORE} y = Relu(u)"))
