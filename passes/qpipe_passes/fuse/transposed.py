"""A transposed convolution as a plain one.

With stride `s`, output position `q * s + r` takes only the taps `r`, `r + s`, ... So each phase `r` is a convolution of
stride 1, all phases run as one with more output channels, and their results are interleaved. No zeros are inserted.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.blocks import spread
from qpipe_dialect.records import Window
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape, tensor_type
from qpipe_dialect.weight_ops import LutToDense, integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.graph import defining_op, literal, node_name, onnx_op, transpose
from qpipe_passes.int8_weights import int8_weight
from qpipe_passes.program import Program

_FAR = 2**62


def _bits(value: ir.Value) -> int:
    return (op.bits if isinstance(op := defining_op(value), ops.Weight) else None) or 8


def _reshape(value: ir.Value, like: ir.Value, factors: Sequence[int], rest: Sequence[int]) -> ir.Value:
    """To the first sizes of `like`, which may be free, times `factors`, and then `rest`."""
    sizes = [None if size is None else size * factor for size, factor in zip(shape_of(like), factors, strict=False)]
    result = tensor_type([*sizes, *rest], dtype_of(value))
    if None not in sizes:
        return onnx_op("Reshape", [value, literal(np.array([*sizes, *rest]))], result)
    kind = tensor_type([len(sizes)], np.int64)
    first = onnx_op("Mul", [onnx_op("Shape", [like], kind, end=len(sizes)), literal(np.array(factors))], kind)
    target = onnx_op(
        "Concat", [first, literal(np.array(rest))], tensor_type([len(sizes) + len(rest)], np.int64), axis=0
    )
    return onnx_op("Reshape", [value, target], result, allowzero=1)


class Phases:
    """The plain convolution's output channels run over groups, then phases, then a group's own channels."""

    def __init__(self, op: onnx_ops.ConvTranspose, original: Window) -> None:
        self.op, self.original, self.groups = op, original, op.group
        self.channels = static_shape(op.weight)[1]
        axes, strides = range(len(original.sizes)), original.strides
        sizes = tuple(-(-original.reach(axis) // strides[axis]) for axis in axes)
        # An input of length n gives `n * stride + beyond` positions, of which the padding at the start is then cut.
        added = op.output_padding or (0,) * len(axes)
        beyond = [original.reach(axis) - strides[axis] + added[axis] - original.after[axis] for axis in axes]
        after = tuple(max(0, -(-beyond[axis] // strides[axis])) for axis in axes)
        self.unwanted = [after[axis] * strides[axis] - beyond[axis] for axis in axes]  # at the end
        self.window = Window(sizes, (1,) * len(axes), (1,) * len(axes), tuple(size - 1 for size in sizes), after)
        batch, _, *inputs = shape_of(op.input)
        self.lengths = [None if length is None else length + more for length, more in zip(inputs, after, strict=True)]
        self.shape = [batch, *self.lengths, self.groups * math.prod(strides) * self.channels]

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

    def _parameters(self, program: Program, value: ir.Value, block: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
        """Those of a weight's blocks, and the new blocks. Output channels that fill their blocks still share them."""
        array, size = program.array(value).swapaxes(0, 1), block[1] or self.channels
        if len(array) > 1 and self.channels % size:
            array, size = array.take(np.arange(self.channels) // size, 0), 1
        tiled = np.concatenate([array] * (math.prod(self.original.strides) if len(array) > 1 else 1))
        return tiled, [size if len(array) > 1 else 0, block[0], *[0] * len(block[2:])]

    def _moved(self, program: Program, value: ir.Value, name: str, zeros: np.ndarray | None = None) -> ir.Value:
        """A weight in its own encoding. `zeros` are the codes for the taps that a phase lacks."""
        op, nothing = defining_op(value), self.vector(np.zeros(1))
        if isinstance(op, LutToDense):
            table, block = self._parameters(program, op.table, op.block)
            indices = self._moved(program, op.indices, f"{name}.indices")
            result = tensor_type(shape_of(indices), np.float32)
            return LutToDense(indices, program.weight(f"{name}.table", table), block, 0, result).output
        if isinstance(op, ops.AffineDequantize):
            (scale, block), zero_point = self._parameters(program, op.scale, op.block), None
            if op.zero_point is not None:
                points, _ = self._parameters(program, op.zero_point, op.block)
                zero_point = program.weight(f"{name}.zero_point", points, _bits(op.zero_point))
                zeros = spread(points, (len(nothing), *static_shape(value)[:1], *self.window.sizes), block)
            codes = self._moved(program, op.codes, f"{name}.codes", zeros)
            mask = None if op.mask is None else self._moved(program, op.mask, f"{name}.mask")
            parts = codes, program.weight(f"{name}.scale", scale), zero_point, block
            return ops.AffineDequantize(*parts, tensor_type(shape_of(codes), np.float32), mask=mask).output
        moved = self._rearranged(array := program.array(value), nothing)
        if zeros is not None:
            moved = np.where(self._rearranged(np.ones(array.shape, bool), nothing), moved, zeros)
        return program.weight(name, moved, _bits(value))

    def weight(self, program: Program) -> ir.Value:
        source, name = self.op.weight, f"{node_name(self.op)}.phases"
        if not integer_form(source, 1):
            return self._moved(program, source, name)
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
        if math.prod(strides) > 1:
            phases = value
            if self.groups > 1 or math.prod(strides[:-1]) > 1:
                pairs = (index for axis in range(1, rank + 1) for index in (axis, axis + rank + 1))
                apart = _reshape(phases, phases, [1] * (rank + 1), [self.groups, *strides, self.channels])
                value = transpose(apart, (0, *pairs, rank + 1, 2 * rank + 2))
            value = _reshape(value, phases, [1, *strides], [channels])
        batch, _, *lengths = shape_of(self.op.result)
        result = tensor_type([batch, *lengths, channels], dtype_of(value))
        if not any((*self.original.before, *self.unwanted)) and value.type == result:
            return value
        bounds = self.original.before, [-cut or _FAR for cut in self.unwanted], range(1, rank + 1)
        return onnx_op("Slice", [value, *(literal(np.array(each)) for each in bounds)], result)
