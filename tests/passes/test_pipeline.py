"""Textual pipelines, a user's own passes, and `opt`."""

import pytest

import pyqpipe
from command_line import command
from models import Net
from qpipe_dialect.attributes import write
from qpipe_passes import pipeline
from qpipe_passes.graph import kind, replace
from qpipe_passes.lower.lower import Lower
from quantized import computing_ops, quantize, rounded


@pytest.fixture(scope="module")
def model():
    net = Net()
    return quantize(net.model(net.Neg(net.Gemm(net.input("x", [2, 8]), net.weight(8, 8)))))


def test_names_options_and_stages():
    assert pipeline.parse("") == []
    assert pipeline.parse(" fuse , lower{isa=avx2 plain}") == [*pipeline.STAGES["fuse"], Lower("avx2", plain=True)]
    assert pipeline.parse("lower{isa=avx2,plain=false}") == [Lower("avx2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("insert-pair", "no pass 'insert-pair'.*insert-pairs"),
        ("lower{iza=avx2}", "no option 'iza'.*isa"),
        ("lower{plain=maybe}", "takes a bool"),
        ("fuse{fast}", "is a stage"),
        ("fuse,lower{isa", "cannot be read from 'lower"),
    ],
)
def test_a_bad_pipeline_is_explained(text, message):
    with pytest.raises(pyqpipe.Error, match=message):
        pipeline.parse(text)


@pytest.mark.parametrize("name", sorted(pipeline.PASSES.keys() - {"lower", "compute-float16"}))
def test_each_pass_runs_alone_and_leaves_its_argument(model, name):
    before = str(model)
    once = pyqpipe.run_passes(model, name)
    assert str(model) == before
    assert computing_ops(pyqpipe.run_passes(once, name)) == computing_ops(once)


def test_a_users_pass_runs_among_ours(model):
    def drop_negations(program):
        for op in program.ops():
            if kind(op) == "Neg":
                replace(op.result, op.operands[0])

    assert computing_ops(pyqpipe.run_passes(model, [drop_negations, "fuse"])) == "Q qpipe.matmul"


def test_a_set_keeps_an_op_that_a_pass_changes(model):
    def mark(program):
        seen = set(program.ops())
        for op in program.ops():
            write(op, "marked", True)
        assert seen == set(program.ops())

    assert "marked" in str(pyqpipe.run_passes(model, mark))


def test_the_pass_that_breaks_the_ir_is_named(model):
    def spoil(program):
        write(next(op for op in program.ops() if kind(op) == "qpipe.matmul"), "quantization", None)

    with pytest.raises(pyqpipe.Error, match="the pass spoil left invalid IR"):
        pyqpipe.run_passes(model, ["fuse", spoil, "layout"])


@pytest.mark.parametrize(
    ("scale", "zero_point", "expected"), [(0.5, 0, "Q DQ"), (0.25, 0, "Q DQ Q DQ"), (0.5, 1, "Q DQ Q DQ")]
)
def test_only_an_equal_pair_is_redundant(scale, zero_point, expected):
    net = Net()
    proto = net.model(rounded(net, rounded(net, net.input("x", [4]), 0.5), scale, zero_point))
    assert computing_ops(pyqpipe.run_passes(proto, "remove-redundant-pairs")) == expected


def test_opt_prints_or_saves(model, tmp_path):
    model.save(source := tmp_path / "in.mlir")
    printed = command("opt", source, "--passes", "fuse,layout")
    assert printed.code == 0 and printed.out == str(pyqpipe.run_passes(source, "fuse,layout"))
    assert command("opt", source, "--passes", "fuse", "-o", tmp_path / "out.mlir").code == 0
    assert computing_ops(pyqpipe.load(tmp_path / "out.mlir")) == "Q qpipe.matmul Neg"
    assert command("opt", source, "--passes", "fuze", "-o", tmp_path / "bad.mlir").code == 2
    assert not (tmp_path / "bad.mlir").exists()
