"""Gradients against finite differences in ONNX Runtime."""

import numpy as np
import pytest

import pyqpipe
from checkpoints import config_of, write_checkpoint
from models import Net, random_inputs
from pyqpipe.samples import Batch
from pyqpipe.simulation.gradients import Gradients
from pyqpipe.simulation.opened import Simulation
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import name_of
from qpipe_passes.patterns import find_contractions

GRAPHS = {
    "convolutions": lambda net, x: net.ConvTranspose(
        net.Conv(
            net.Conv(x, net.weight(6, 2, 3, 2), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
            net.weight(6, 1, 3, 3),
            group=6,
            pads=[1] * 4,
        ),
        net.weight(6, 2, 3, 2),
        group=2,
        strides=[2, 2],
        pads=[1, 0, 0, 1],
        output_padding=[1, 0],
    ),
    "pools": lambda net, x: net.Mul(
        net.AveragePool(net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), kernel_shape=[2, 2]),
        net.HardSigmoid(net.GlobalAveragePool(x)),
    ),
    "attention": lambda net, x: net.MatMul(
        net.Softmax(net.MatMul(y := net.LayerNormalization(x, net.weight(6)), net.Transpose(y, perm=[0, 1, 3, 2]))), x
    ),
    "arithmetic": lambda net, x: net.Div(
        net.Sub(net.Gelu(x), net.Relu(net.Mul(x, x))),
        net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, np.float32(2)), [1]), net.ReduceMax(net.Exp(x), [-1]))),
    ),
    "movement": lambda net, x: net.Concat(
        net.Gather(net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 0], np.float32(-1)), [0, 1, 1, 5, 2, 3], axis=2),
        net.Slice(net.Resize(x, "", np.float32([1, 1, 2, 1])), [1], [7], [2]),
        net.Split(x, [1, 3], axis=1, outputs=2)[1],
        axis=1,
    ),
    "gemm": lambda net, x: net.LogSoftmax(
        net.Gemm(net.Reshape(x, [36, 8]), net.weight(5, 36), transA=1, transB=1, alpha=0.5)
    ),
}


def assert_agrees(model, name, inputs):
    """An error in one direction moves the signed sum of the outputs by its product with the gradient."""
    batch = Batch(inputs, 1)
    with ir_context():
        value, output = model.program.values_by_name()[name], model.program.terminator.operands[0]
        run = (gradients := Gradients(model.program, [value, output])).run(batch)
        gradient, signs = run.gradients[value], run.gradients[output]
    simulation, rng = Simulation(model.program, disturbed=[name]), np.random.default_rng(0)
    for _ in range(3):
        step = rng.standard_normal(gradient.shape, np.float32) * 3e-4
        (above,), (below,) = (simulation.answer(batch, {name: each}).values() for each in (step, -step))
        moved = np.sum((above - below) * signs, dtype=np.float64) / 2
        assert np.sum(gradient * step) == pytest.approx(moved, abs=0.02 * 3e-4 * float(np.linalg.norm(gradient)))
    assert not gradients.guessed


@pytest.mark.parametrize("graph", GRAPHS)
def test_each_rule(graph):
    net = Net()
    proto = net.model(GRAPHS[graph](net, x := net.Sin(net.input("x", [2, 4, 6, 6]))))
    assert_agrees(pyqpipe.load(proto), x, random_inputs(proto, 1)[0])


@pytest.mark.parametrize("at", range(3))
def test_causal_attention_with_grouped_heads(at, tmp_path):
    write_checkpoint(tmp_path, config_of("llama", num_hidden_layers=1))
    model = pyqpipe.load(tmp_path)
    with ir_context():
        name = name_of(find_contractions(model.program)[at].op.result)
    assert_agrees(model, name, {"input_ids": np.arange(7)[None]})


def test_an_op_without_a_rule_is_named_and_a_decision_counts_by_its_scores():
    net = Net()
    proto = net.model(net.ArgMax(net.CumSum(x := net.Sin(net.input("x", [2, 50])), np.int64(1)), axis=1))
    with ir_context():
        program = pyqpipe.load(proto).program
        gradients = Gradients(program, [value := program.values_by_name()[x]])
        run = gradients.run(Batch(random_inputs(proto, 1)[0], 2))
        effect = np.square(run.gradients[value]).mean() * np.square(run.arrays[value]).sum()
    assert gradients.guessed == {"CumSum"} and effect == pytest.approx(run.power, 1e-3)
