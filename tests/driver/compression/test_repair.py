"""Repair and a budget of bytes, on a tiny language model with a text file, and on plain layers."""

import numpy as np
import pytest
from onnx import helper

import pyqpipe
from checkpoints import config_of, write_checkpoint
from models import Net, snr
from pyqpipe.samples import Batch, read_samples
from pyqpipe.simulation.onnx_runtime import simulate
from pyqpipe.simulation.stepper import Stepper
from pyqpipe.simulation.tokens import Predictions
from qpipe_dialect.context import ir_context
from qpipe_passes.numerics.budget import allocate
from qpipe_passes.numerics.repair import Inputs

TEXT = " ".join(np.random.default_rng(0).choice(["the", "café", "is", "open", "on", "Sunday.\n"], 60))


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    config = config_of("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1, tie_word_embeddings=True)
    write_checkpoint(folder, config)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return pyqpipe.load(folder), folder / "text.txt"


def windows(model, source):
    samples = read_samples(source, model)
    return [batch.inputs["input_ids"][0].tolist() for batch in samples], samples.notices


def test_a_text_becomes_windows_however_it_was_saved(language, tmp_path):
    model, path = language
    (other := tmp_path / "notes.md").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    whole, notices = windows(model, pyqpipe.Text(path, max_tokens=20))
    assert not notices and {len(each) for each in whole[:-1]} == {20}
    assert windows(model, other) == windows(model, path)
    few, [notice] = windows(model, pyqpipe.Text(path, max_tokens=20, limit=3))
    assert len(few) == 3 and all(each in whole for each in few) and "--limit" in notice
    other.write_text(" \n")
    with pytest.raises(pyqpipe.Error, match="too little text"):
        windows(model, other)


def least_size(model):
    with pytest.raises(pyqpipe.Error, match="Give at least") as refusal:
        pyqpipe.compress(model, "w4a8", max_size="1kB")
    return int(str(refusal.value).split()[-1].strip(".").replace(",", ""))


def test_more_bytes_bring_a_language_model_closer(language):
    (model, path), found, ids = language, [], {"input_ids": np.arange(30)[None]}
    for more in 6_000, 20_000:
        small = pyqpipe.compress(model, "w4a8", path, max_size=least_size(model) + more, check=False)
        found.append(snr(*(simulate(each.program).run(ids)["logits"] for each in (small, model))))
    assert found[1] > found[0] + 6


def test_a_budget_is_kept_and_validate_gives_the_measures_of_a_language_model():
    net = Net()
    table = net.weight(200, 64)
    net.MatMul(net.Mul(net.Gather(table, net.input("input_ids", [1, 9], np.int64)), 3.0), net.Transpose(table))
    net.nodes[-1].output[0] = "logits"
    model, ids = pyqpipe.load(net.model("logits"), check_float=False), net.rng.integers(0, 200, (1, 9))
    size = least_size(model) + 7_000
    compiled = pyqpipe.compile(pyqpipe.compress(model, "w4a8", ids, max_size=size, check=False))
    assert compiled.size <= size
    report = pyqpipe.validate(compiled, model, ids)
    ours, theirs = (
        each.run({"input_ids": ids})["logits"][0] for each in (pyqpipe.Session(compiled), simulate(model.program))
    )
    q, p = (np.exp(each.astype(float)) / np.exp(each.astype(float)).sum(1, keepdims=True) for each in (ours, theirs))
    [output] = report.targets[0].compression.outputs
    assert output.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean(), 1e-3)
    for perplexity, each in (output.perplexity, q), (output.float_perplexity, p):
        assert perplexity == pytest.approx(np.exp(-np.log(each[np.arange(8), ids[0, 1:]]).mean()), 1e-4)
    assert output.snr > 15 and "KL divergence" in str(report)


def test_a_budget_needs_blocks_and_leaves_an_override_alone(language):
    model, _ = language
    with pytest.raises(pyqpipe.Error, match="w4a8"):
        pyqpipe.compress(model, "w8", max_size="1MB")
    recipe = pyqpipe.Recipe("w4a8", overrides=[{"name": "*up_proj", "weights": {"bits": 3}}])
    small = pyqpipe.compress(model, recipe, max_size="1MB")
    lines = [line for line in str(pyqpipe.inspect(small)).splitlines() if "in blocks" in line]
    assert len(lines) > 3 and all(("3-bit" if "up_proj" in line else " int8 in") in line for line in lines)
    assert any("rule of thumb" in notice for notice in small.notices)


def test_masked_tokens_add_no_divergence_and_a_nan_gives_no_figure():
    logits = np.float32([[[0, 1, -np.inf]]])
    (predictions := Predictions()).add(logits + 5, logits)
    assert predictions.kl_divergence == pytest.approx(0, abs=1e-7)
    predictions.add(logits * np.nan, logits)
    assert predictions.kl_divergence is None


def test_later_layers_repair_a_coarse_one():
    """Inputs that span few directions leave room for it."""
    net = Net()
    x = net.MatMul(net.input("x", [1, 600, 64]), net.weight(64, 64, name="coarse"))
    model = net.model(y := net.Add(x, net.MatMul(net.Relu(net.MatMul(x, net.weight(64, 96))), net.weight(96, 64))))
    seen, unseen = (net.rng.standard_normal((2, 1, 600, 24)) @ net.rng.standard_normal((24, 64))).astype(np.float32)
    expected, found = simulate(pyqpipe.load(model).program).run({"x": unseen})[y], {}
    for rounding in "gptq", "repair":
        coarse = {"name": "coarse", "weights": {"bits": 2}}
        recipe = pyqpipe.Recipe(weights={"method": "blocks", "bits": 7, "rounding": rounding}, overrides=[coarse])
        small = pyqpipe.compress(pyqpipe.load(model, check_float=False), recipe, seen, check=False)
        found[rounding] = snr(simulate(small.program).run({"x": unseen})[y], expected)
    assert found["repair"] > found["gptq"] + 2


def test_an_error_that_the_input_does_not_explain_moves_no_weight():
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 400, 100), np.float32)
    weight, change = rng.standard_normal((2, 100, 100), np.float32) / 10
    assert np.abs(Inputs(x).repaired(weight, 0 * x, noise) - weight).mean() < 0.003  # a plain regression: 0.04
    assert snr(Inputs(x).repaired(weight, 0 * x, x @ change) - weight, change) > 6  # over half of it is found


@pytest.mark.parametrize("seed", range(5))
def test_an_allocation_fits_and_leaves_no_step_that_would(seed):
    rng = np.random.default_rng(seed)
    sizes, costs = rng.integers(1, 50, (20, 1)) * np.arange(2, 9), rng.lognormal(0, 2, (20, 1)) * 0.25 ** np.arange(7)
    chosen, rows = allocate(sizes, costs, room := sizes[:, 3].sum()), np.arange(20)
    spare = room - sizes[rows, chosen].sum()
    assert 0 <= spare < (sizes[:, 0] // 2)[chosen < 6].min()
    assert costs[rows, chosen].sum() < costs[:, 3].sum()


def test_a_stepper_runs_branches_and_forks():
    net = Net()
    x, flag = net.Exp(net.input("x", [3])), net.input("flag", [], bool)
    outputs = {op: helper.make_tensor_value_info(op, 1, [3]) for op in ("Neg", "Sqrt")}
    then, otherwise = (
        helper.make_graph([helper.make_node(op, [x], [op])], op, [], [each]) for op, each in outputs.items()
    )
    program = pyqpipe.load(net.model(net.If(flag, then_branch=then, else_branch=otherwise))).program
    values = np.float32([0, 1, 2])
    with ir_context():
        stepper = Stepper(program, [Batch({"x": values, "flag": np.array(each)}, 1) for each in (True, False)])
        stepper.fork(0, {program.values_by_name()[x]: np.ones(3, np.float32)})
        results = [each for [each] in stepper.finish()]
    np.testing.assert_allclose(results, [-np.exp(values), np.exp(values / 2), -np.exp(values) - 1], 1e-6)
