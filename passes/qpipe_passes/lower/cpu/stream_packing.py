"""The CPU's microkernels for any chain of constexpr ops, which they take apart and pack for `StreamPanels`."""

import math
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from qpipe_dialect import weight_ops
from qpipe_dialect.packing import pack
from qpipe_dialect.records import Accumulation
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import varying
from qpipe_passes.lower.cpu.isa import FLOAT, Dot, Isa
from qpipe_passes.lower.cpu.packing import CpuMicrokernel, plain_panels
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.cpu.stream_panels import StreamPanels
from qpipe_passes.lower.expr import Index
from qpipe_passes.lower.matrices import FloatWeights, Int8Weights, Weights
from qpipe_passes.lower.microkernel import Packed

Blocked = weight_ops.AffineDequantize | weight_ops.LutToDense

_SPARE = 128  # bytes after each stream and table, which vector loads may touch


def _stream(values: np.ndarray, bits: int) -> np.ndarray:
    return np.pad(pack(values, bits) if bits < 8 else values.reshape(-1).view(np.uint8), (0, _SPARE))


def _bits(value: ir.Value) -> int:
    op = producer(value)
    return (op.bits if isinstance(op, weight_ops.Weight) else None) or 8 * dtype_of(value).itemsize


def _in_order(panels: StreamPanels, matrix: np.ndarray) -> np.ndarray:
    """From [group, column, depth] to [panel, depth, column]."""
    return panels.pack(matrix).transpose(0, 1, 3, 2).reshape(-1, panels.steps * panels.dot.depth, panels.width)


class _Packer:
    def __init__(self, weights: Weights, panels: StreamPanels) -> None:
        self.weights, self.panels = weights, panels
        self.parts: dict[str, np.ndarray] = {}
        self.scales: np.ndarray | None = None

    def by_channel(self, op: Blocked, parameters: np.ndarray) -> np.ndarray:
        return self.weights.by_channel(parameters, op.block)

    def take(self, value: ir.Value) -> str | None:
        """Gathers the parts, from the outermost op inwards, or says why no kernel decodes them."""
        if isinstance(op := producer(value), weight_ops.AffineDequantize):
            if reason := self.affine(op):
                return reason
            value = op.codes
        if isinstance(op := producer(value), weight_ops.LutToDense):
            if reason := self.table(op):
                return reason
            value = op.indices
        return self.fields(op.input if isinstance(op := producer(value), weight_ops.Cast) else value)

    def scale_channels(self, op: Blocked, scales: np.ndarray) -> None:
        own = self.by_channel(op, scales).reshape(-1).astype(np.float32)
        self.scales = own if self.scales is None else self.scales * own

    def affine(self, op: weight_ops.AffineDequantize) -> str | None:
        scales, shape, axes = self.weights.array(op.scale), static_shape(op.output), self.weights.axes
        if not varying(scales, len(shape)) <= set(axes):
            return "its scales change from tap to tap"
        if op.mask is not None and op.mask != getattr(producer(op.codes), "mask", None):
            return "its mask is not that of its codes"
        if (blocks := scales.shape[axes[1]]) > 1:
            self.parts["scales"] = self.panels.by_panel(self.by_channel(op, scales)).reshape(-1)
        else:
            self.scale_channels(op, scales)
        if op.zero_point is not None:
            if dtype_of(op.zero_point).kind == "f":
                return "its zero points are floats"
            bits = _bits(op.zero_point)
            zero_points = self.panels.by_panel(self.by_channel(op, self.weights.array(op.zero_point)))
            self.parts["zero_points"], self.panels = (
                _stream(zero_points, bits),
                replace(self.panels, zero_point_bits=bits),
            )
        sizes = {"channels": shape[axes[1]], "block": op.block[axes[1]], "blocks": blocks}
        self.panels = replace(self.panels, masks_result=op.mask is not None, **sizes)
        return None

    def table(self, op: weight_ops.LutToDense) -> str | None:
        tables, coded, length = self.weights.array(op.table), producer(op.table), op.vector_length
        axis, lanes = self.weights.axes[0], self.panels.isa.lanes
        if not varying(tables, tables.ndim - 2) <= {axis}:
            return "its tables change along the depth"
        if length > 1 and (op.vector_axis != axis or lanes % length or self.weights.groups > 1):
            return f"its vectors do not evenly fill a register of {lanes} output channels"
        if isinstance(coded, weight_ops.AffineDequantize) and weight_ops.integer_form(op.table, axis):
            codes, scales = weight_ops.integer_parts(op.table, axis, self.weights.array)
            self.scale_channels(op, scales.reshape(tables.shape[:-2]))
            tables = codes
        size, groups = math.prod(tables.shape[-2:]), tables.shape[:-2]
        starts = self.by_channel(op, np.arange(math.prod(groups), dtype=np.int32).reshape(groups))[..., 0] * size
        starts = np.pad(starts, ((0, 0), (0, -self.weights.columns % self.panels.width)), "edge").reshape(-1, lanes)
        self.parts["tables"] = np.pad(tables.reshape(-1), (0, _SPARE // tables.itemsize))
        self.parts["offsets"] = (starts + np.arange(lanes, dtype=np.int32) % length).reshape(-1)
        shared = size if (starts == starts[:, :1]).all() else 0
        self.panels = replace(self.panels, vector_length=length, shared_entries=shared)
        return None

    def fields(self, value: ir.Value) -> str | None:
        sparse = op if isinstance(op := producer(value), weight_ops.SparseToDense) else None
        stored, dtype, length = sparse.values if sparse else value, dtype_of(value), self.panels.vector_length
        if isinstance(producer(stored), weight_ops.CONSTEXPR) or dtype.itemsize > (4 if dtype.kind == "f" else 2):
            return "its values have an unusual form"
        if sparse and length > 1:
            return "its vector tables are pruned"
        values, axis = self.weights.array(value), self.weights.axes[0]
        if length > 1:
            values = values.take(np.arange(self.weights.columns) // length, axis)
        values = _in_order(self.panels, self.weights.arrange(values))[..., ::length]
        if sparse:
            kept = _in_order(self.panels, self.weights.arrange(self.weights.array(sparse.mask))) != 0
            counts, values = kept.sum((1, 2)), values[kept]
            self.parts |= {"mask": _stream(kept, 1), "starts": counts.cumsum() - counts}
        self.panels = replace(self.panels, bits=_bits(stored), field_type=dtype)
        self.parts["fields"] = _stream(np.ascontiguousarray(values), self.panels.bits)
        return None


def _pack(isa: Isa, dot: Dot, weights: Weights) -> Packed[Panels] | str:
    plain, depth = plain_panels(isa, dot, weights.columns, weights.depth), weights.depth
    panels = StreamPanels(isa, dot, plain.vectors, plain.steps, (), 8, np.dtype(np.uint8), depth, depth, 1)
    packer = _Packer(weights, panels)
    if reason := packer.take(weights.op.weight):
        return reason
    if weights.shifts is not None:
        packer.parts["shifts"] = panels.by_panel(weights.shifts[..., None]).reshape(-1)
    return Packed(replace(packer.panels, parts=tuple(packer.parts)), [*packer.parts.values()], packer.scales)


class FloatStream(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation)

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | str:
        return _pack(isa, FLOAT, weights)


class ByteStream(CpuMicrokernel):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return Int8Weights.serves(accumulation)

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | str:
        packed = _pack(isa, isa.dot_for(weights.numbers), weights)
        return packed if isinstance(packed, str) else replace(packed, scales=None)  # the weights' epilogue has them
