"""Quantizes small models without a compile, and looks at the result."""

import tempfile
from pathlib import Path

import numpy as np
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

import pyqpipe
from models import random_inputs, run_onnx
from pyqpipe.calibration.probe import returning
from pyqpipe.model import header
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import is_constant, kind, node_name
from qpipe_passes.plan.collect import Collector
from qpipe_passes.plan.records import Groups
from qpipe_passes.weights.uses import float_weights

SHORT = {"qpipe.quantize": "Q", "qpipe.dequantize": "DQ"}


def exported(model, exact=True):
    """The bytes of the ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.onnx"), exact=exact)
        return Path(folder, "model.onnx").read_bytes()


def simulated(model, inputs):
    return run_onnx(exported(model), inputs)


def statistics_of(model, samples):
    """Like `calibrate`, but on ONNX Runtime."""
    with ir_context():
        collector = Collector(model.program)
        probe = exported(pyqpipe.Model(returning(model.program, collector.names))) if collector.names else None
        source = read(model.program.module, header.SOURCE)
    for inputs in samples if probe else ():
        collector.add(run_onnx(probe, inputs))
    return pyqpipe.Calibration(collector.tensors, len(samples), source)


def w8a8(weights=None, overrides=(), **activations):
    """The preset, for weights of any size."""
    weights = {"min_size": 0, **(weights or {})}
    return pyqpipe.Recipe("w8a8", weights=weights, activations=activations or None, overrides=overrides)


def quantize(proto, recipe=None, samples=None, **options):
    model = pyqpipe.load(proto)
    samples = samples or random_inputs(proto, 2, batch=2)
    return pyqpipe.compress(model, recipe or w8a8(), statistics_of(model, samples), **options)


def computing_ops(model):
    """The ops that depend on an input, in order, as one line."""
    with ir_context():
        ops = [op for op in model.program.ops() if len(op.operands) and len(op.results)]
        return " ".join(SHORT.get(kind(op), kind(op)) for op in ops if not is_constant(op.results[0]))


def marks(model, attribute):
    """An attribute of each op that has it, by node name."""
    with ir_context():
        return {node_name(op): value for op in model.program.ops() if (value := read(op, attribute)) is not None}


def groups(model):
    with ir_context():
        return dict(Groups(model.program))


def decoded(model):
    """The values of each float weight, by name."""
    with ir_context():
        return {node_name(op): model.program.array(op.output) for op in float_weights(model.program)}


def skips(model):
    return {skip.name: skip.reason for skip in model.summary().skips}


def rounded(net, value, scale, zero_point=0, dtype=np.int8):
    """A QuantizeLinear and a DequantizeLinear, as another tool would write them."""
    parameters = net.constant(scale, np.float32), net.constant(zero_point, dtype)
    return net.DequantizeLinear(net.QuantizeLinear(value, *parameters), *parameters)


def file_check(model, checks, prefix="CHECK"):
    """Runs FileCheck on a model's IR. It prints what does not match."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "checks").write_text(checks)
        Path(folder, "ir").write_text(str(model))
        arguments = ["filecheck", f"{folder}/checks", "--input-file", f"{folder}/ir", "--check-prefix", prefix]
        assert Matcher.from_opts(parse_argv_options(arguments)).run() == 0
