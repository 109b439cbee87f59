"""SmoothQuant: divides the outlier channels of a layer's input by factors, and multiplies its weights by them.

The model computes the same in float, and loses less once it is quantized.
"""

from collections.abc import Callable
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
from qpipe_passes.graph import name_of, onnx_op, producer, set_name, users
from qpipe_passes.numerics.equalization import Scaling
from qpipe_passes.plan.layers import Layers, Readers, stored_weight
from qpipe_passes.plan.records import DYNAMIC, MEANS, SMOOTHED_RANGE
from qpipe_passes.program import Program


def _scaled(store: WeightStore, key: str, factors: np.ndarray) -> np.ndarray:
    weight = store[key]
    return (weight.reshape(len(factors), -1, weight.shape[1], weight[0, 0].size) * factors).reshape(weight.shape)


def _scale_weight(program: Program, op: onnx_ops.Contraction, factors: np.ndarray) -> None:
    """The store computes the new weight when it is read, so that the model is not held twice."""
    weight, groups = producer(stored := stored_weight(op)), op.group
    lined_up = factors.reshape(
        (groups, 1, -1, 1) if has_outputs_first(op) == (stored == op.weight) else (groups, -1, 1, 1)
    )
    assert isinstance(weight, ops.Weight)
    weight.key = program.store.add(f"{weight.key}.equalized", partial(_scaled, program.store, weight.key, lined_up))


def _smooth(program: Program, readers: Readers, value: ir.Value, scaling: Scaling, fresh: Callable[..., str]) -> None:
    """`value` is the readers' input, or lies above it."""
    source = readers.input
    reciprocals = (1 / scaling.factors).reshape(-1, *(1,) * (len(shape_of(value)) - readers.channels.axis - 1))
    following, name = readers.ops if value == source else users(value), fresh(value)
    with ir.InsertionPoint(following[0]), ir.Location.name(name):
        scaled = onnx_op("Mul", [value, program.weight(f"{name}.factors", reciprocals)], value.type)
    set_name(scaled, name)
    for op in following:
        op.operands[0] = scaled
    changed = [scaled]
    while value != source:
        changed.append(value := users(changed[-1])[0].result)
        set_name(value, fresh(value))
    for each in changed:
        write(each.owner, SMOOTHED_RANGE, np.array([scaling.low, scaling.high], np.float64))
    for op in readers.ops:
        _scale_weight(program, op, scaling.factors)
        if (means := read(op, MEANS)) is not None:
            write(op, MEANS, {**means, "input": means["input"] / scaling.factors})


def _scaling(layers: Layers, readers: Readers) -> Scaling | None:
    is_static = readers.options.needs_statistics
    if tensor := layers.measured(readers):
        return (tensor.static if is_static else tensor.dynamic)(equalized=True)
    layer, plain = layers.estimate(readers)
    return layer.equalized(plain) if is_static else None


@dataclass(frozen=True)
class SmoothQuant(Pass):
    name = "smooth-quant"

    def __call__(self, program: Program) -> None:
        layers, taken = Layers(program, self.name), set(program.values_by_name())

        def fresh(value: ir.Value) -> str:
            name = f"{name_of(value)}.equalized"
            while name in taken:
                name += "'"
            taken.add(name)
            return name

        for readers in list(layers.readers()):
            if any(read(op, DYNAMIC) is not None for op in readers.ops) or not layers.can_smooth(readers):
                continue
            if (scaling := _scaling(layers, readers)) and (scaling.factors != 1).any():
                _smooth(program, readers, layers.scaled_value(readers), scaling, fresh)
