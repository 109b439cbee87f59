"""SmoothQuant: divides the outlier channels of a layer's input by factors, and multiplies its weights by them.

The model computes the same in float, and loses less once it is quantized.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.channel_weights import has_outputs_first
from qpipe_passes.graph import name_of, onnx_op, producer, set_name
from qpipe_passes.numerics.equalization import Scaling
from qpipe_passes.plan.layers import Layers, Readers
from qpipe_passes.plan.records import DYNAMIC, MEANS, SMOOTHED_RANGE
from qpipe_passes.program import Program


def _scaled(store: WeightStore, key: str, factors: np.ndarray) -> np.ndarray:
    weight = store[key]
    return (weight.reshape(len(factors), -1, weight.shape[1], weight[0, 0].size) * factors).reshape(weight.shape)


def _scale_weight(program: Program, op: onnx_ops.Contraction, factors: np.ndarray) -> None:
    """The store computes the new weight when it is read, so that the model is not held twice."""
    weight, groups = producer(op.weight), op.group
    lined_up = factors.reshape((groups, 1, -1, 1) if has_outputs_first(op) else (groups, -1, 1, 1))
    assert isinstance(weight, ops.Weight)
    weight.key = program.store.add(f"{weight.key}.equalized", partial(_scaled, program.store, weight.key, lined_up))


def _smooth(program: Program, readers: Readers, scaling: Scaling, name: str) -> None:
    value = readers.input
    reciprocals = (1 / scaling.factors).reshape(-1, *(1,) * (len(shape_of(value)) - readers.channels.axis - 1))
    with ir.InsertionPoint(readers.ops[0]), ir.Location.name(name):
        scaled = onnx_op("Mul", [value, program.weight(f"{name}.factors", reciprocals)], value.type)
    set_name(scaled, name)
    write(scaled.owner, SMOOTHED_RANGE, np.array([scaling.low, scaling.high], np.float64))
    for op in readers.ops:
        op.input = scaled
        _scale_weight(program, op, scaling.factors)
        if (means := read(op, MEANS)) is not None:
            write(op, MEANS, {**means, "input": means["input"] / scaling.factors})


@dataclass(frozen=True)
class SmoothQuant(Pass):
    name = "smooth-quant"

    def __call__(self, program: Program) -> None:
        layers, taken = Layers(program, self.name), set(program.values_by_name())
        for readers in layers.readers():
            if any(read(op, DYNAMIC) is not None for op in readers.ops) or not layers.can_smooth(readers):
                continue
            layer, plain = layers.estimate(readers)
            if (best := layer.equalized(plain)) is not plain:
                name = f"{name_of(readers.input)}.equalized"
                while name in taken:
                    name += "'"
                taken.add(name)
                _smooth(program, readers, best, name)
