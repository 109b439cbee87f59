"""A transposed convolution as a plain one.

With stride `s`, output position `q * s + r` takes only the taps `r`, `r + s`, ... So each phase `r` is a convolution of
stride 1, all phases run as one with more output channels, and their results are interleaved. No zeros are inserted.
"""

import itertools
import math

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Window
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape, tensor_type
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.graph import literal, node_name, onnx_op, transpose
from qpipe_passes.int8_weights import int8_weight
from qpipe_passes.program import Program


def _reshape(value: ir.Value, sizes: list[int]) -> ir.Value:
    """Keeps the batch axis, which may be dynamic."""
    batch = shape_of(value)[0]
    shape = literal(np.array([batch or -1, *sizes]))
    return onnx_op("Reshape", [value, shape], tensor_type([batch, *sizes], dtype_of(value)))


class Phases:
    """The plain convolution's output channels run over groups, then phases, then a group's own channels."""

    def __init__(self, op: onnx_ops.ConvTranspose, original: Window) -> None:
        self.op, self.original, self.groups = op, original, op.group
        self.channels = static_shape(op.weight)[1]
        inputs, self.outputs = ([size or 0 for size in shape_of(each)[2:]] for each in (op.input, op.result))
        axes, strides = range(len(inputs)), original.strides
        sizes = tuple(-(-original.reach(axis) // strides[axis]) for axis in axes)
        self.lengths = [max(inputs[i], -(-(original.before[i] + self.outputs[i]) // strides[i])) for i in axes]
        after = tuple(self.lengths[axis] - inputs[axis] for axis in axes)
        self.window = Window(sizes, (1,) * len(axes), (1,) * len(axes), tuple(size - 1 for size in sizes), after)
        self.shape = [shape_of(op.result)[0], *self.lengths, self.groups * math.prod(strides) * self.channels]

    def vector(self, values: np.ndarray) -> np.ndarray:
        """One value for each of the original's output channels, or of a group's, as one for each of the new."""
        full = self.groups, math.prod(self.original.strides), self.channels
        return np.broadcast_to(values.reshape(-1, 1, min(values.size, self.channels)), full).reshape(-1)

    def _rearranged(self, weight: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        original, sizes = self.original, self.window.sizes
        grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
        result = np.empty((self.groups, *original.strides, self.channels, grouped.shape[1], *sizes), weight.dtype)
        flat = result.reshape(len(zeros), -1, *sizes)
        flat[...] = zeros.reshape(-1, 1, *(1,) * len(sizes))
        for tap in itertools.product(*map(range, original.sizes)):
            steps, phase = np.divmod(np.multiply(tap, original.dilations), original.strides)
            position = np.subtract(sizes, 1) - steps
            result[(slice(None), *phase, Ellipsis, *position)] = grouped[(slice(None),) * 3 + tap].swapaxes(1, 2)
        return flat

    def weight(self, program: Program) -> ir.Value:
        source, name = self.op.weight, f"{node_name(self.op)}.phases"
        if not integer_form(source, 1):
            return program.weight(name, self._rearranged(program.array(source), self.vector(np.zeros(1))))
        original = int8_weight(program, source, 1)
        zeros = self.vector(original.zero_point)
        codes = self._rearranged(original.codes, zeros)
        column = (-1,) + (1,) * (codes.ndim - 1)
        return ops.AffineDequantize(
            program.weight(f"{name}.codes", codes),
            program.weight(f"{name}.scale", self.vector(original.scale).reshape(column)),
            program.weight(f"{name}.zero_point", zeros.reshape(column)) if zeros.any() else None,
            [1] + [0] * (codes.ndim - 1),
            tensor_type(codes.shape, np.float32),
        ).output

    def interleave(self, value: ir.Value) -> ir.Value:
        """From the plain convolution's result to the original's, both channels-last."""
        strides, rank, channels = self.original.strides, len(self.lengths), self.groups * self.channels
        full = [length * stride for length, stride in zip(self.lengths, strides, strict=True)]
        if full != self.lengths:
            value = _reshape(value, [*self.lengths, self.groups, *strides, self.channels])
            pairs = (index for axis in range(1, rank + 1) for index in (axis, axis + rank + 1))
            value = _reshape(transpose(value, (0, *pairs, rank + 1, 2 * rank + 2)), [*full, channels])
        if full == self.outputs:
            return value
        starts = np.array(self.original.before)
        bounds = map(literal, (starts, starts + self.outputs, np.arange(1, rank + 1)))
        cropped = tensor_type([shape_of(value)[0], *self.outputs, channels], dtype_of(value))
        return onnx_op("Slice", [value, *bounds], cropped)
