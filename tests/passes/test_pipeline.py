"""Textual pipelines, a user's own passes, and `opt`."""

import numpy as np
import pytest

import pyqpipe
from command_line import command
from models import Net, random_inputs
from qpipe_dialect.attributes import write
from qpipe_passes import pipeline
from qpipe_passes.graph import kind, replace
from qpipe_passes.lower.lower import Lower
from quantized import computing_ops, groups, quantize, statistics_of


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


@pytest.mark.parametrize(
    "name",
    sorted(pipeline.PASSES.keys() - {"lower", "lower-onnx", "narrow-integers", "compute-float16", "link-kernels"}),
)
def test_each_pass_runs_alone_and_leaves_its_argument(model, name):
    before = str(model)
    once = pyqpipe.run_passes(model, name, recipe="w8a8-dynamic")
    assert str(model) == before
    assert computing_ops(pyqpipe.run_passes(once, name, recipe="w8a8-dynamic")) == computing_ops(once)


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


def test_opt_prints_or_saves(model, tmp_path):
    model.save(source := tmp_path / "in.mlir")
    printed = command("opt", source, "--passes", "fuse,layout")
    assert printed.code == 0 and printed.out == str(pyqpipe.run_passes(source, "fuse,layout"))
    assert command("opt", source, "--passes", "fuse", "-o", tmp_path / "out.mlir").code == 0
    assert computing_ops(pyqpipe.load(tmp_path / "out.mlir")) == "Q qpipe.matmul Neg"
    assert command("opt", source, "--passes", "fuze", "-o", tmp_path / "bad.mlir").code == 2
    assert not (tmp_path / "bad.mlir").exists()


def test_opt_plans_and_rewrites_as_compress_does(tmp_path):
    net = Net()
    x = net.Mul(net.input("x", [30, 64]), np.r_[50.0, np.ones(63)])
    proto = net.model(net.MatMul(net.Relu(net.MatMul(x, net.weight(64, 64))), net.weight(64, 64)))
    pyqpipe.load(proto).save(source := tmp_path / "float.mlir")
    np.save(data := tmp_path / "data.npy", net.rng.standard_normal((60, 64), np.float32))
    pyqpipe.Recipe("w8a8", weights={"bits": 4}).save(recipe := tmp_path / "recipe.toml")
    given = "--recipe", recipe, "--calibration", data
    assert command("opt", source, "--passes", "plan,rewrite", *given, "-o", tmp_path / "opt.mlir").code == 0
    ours, theirs = pyqpipe.load(tmp_path / "opt.mlir"), pyqpipe.compress(source, recipe, data, check=False)
    assert "equalized" in str(ours) and computing_ops(ours) == computing_ops(theirs)
    np.testing.assert_equal(dict(ours.program.store), dict(theirs.program.store))


def test_a_saved_step_of_the_plan_loses_nothing(tmp_path):
    net = Net()
    proto = net.model(net.MatMul(net.Mul(net.input("x", [30, 64]), np.r_[50.0, np.ones(63)]), net.weight(64, 64)))
    model = pyqpipe.load(proto)
    given = {"recipe": "w8a8", "calibration": statistics_of(model, random_inputs(proto))}
    whole = pyqpipe.run_passes(model, "plan", **given)
    for number, step in enumerate(pipeline.STAGES["plan"]):
        pyqpipe.run_passes(model, step, **given).save(path := tmp_path / f"{number}.mlir")
        model = pyqpipe.load(path)
    assert "equalized" in str(model) and groups(model) == groups(whole)


@pytest.mark.parametrize(
    ("passes", "given", "message"),
    [
        ("plan", {}, "plan-weights needs a recipe"),
        ("smooth-quant", {"recipe": "w8a8"}, "smooth-quant needs statistics"),
        ("plan", {"recipe": pyqpipe.Recipe("w4", weights={"rounding": "gptq"})}, "needs sample inputs"),
        ("plan", {"calibration": "data.npz"}, "no use without a recipe"),
    ],
)
def test_a_pass_says_what_it_lacks(passes, given, message):
    net = Net()
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.run_passes(net.model(net.MatMul(net.input("x", [1, 64]), net.weight(64, 64))), passes, **given)
