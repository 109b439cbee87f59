"""Takes a chain of constexpr ops apart, and packs it for `StreamPanels`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qpipe_dialect import weight_ops
from qpipe_dialect.attributes import read
from qpipe_dialect.packing import pack
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import IntegerWeights, Matrix, by_channel, varying
from qpipe_passes.lower.cpu.isa import FLOAT, Isa
from qpipe_passes.lower.cpu.packing import Packed, axes_of, plain_panels
from qpipe_passes.lower.cpu.panels import risky_pairs
from qpipe_passes.lower.cpu.stream_panels import StreamPanels
from qpipe_passes.program import Program

_SPARE = 128  # bytes after each stream and table, which vector loads may touch


def _stream(values: np.ndarray, bits: int) -> np.ndarray:
    return np.pad(pack(values, bits) if bits < 8 else values.reshape(-1).view(np.uint8), (0, _SPARE))


def _in_order(panels: StreamPanels, matrix: np.ndarray) -> np.ndarray:
    """From [group, column, depth] to [panel, depth, column]."""
    return panels.pack(matrix).transpose(0, 1, 3, 2).reshape(-1, panels.steps * panels.dot.depth, panels.width)


class _Packer:
    def __init__(self, program: Program, matrix: Matrix, panels: StreamPanels) -> None:
        self.program, self.matrix, self.panels = program, matrix, panels
        self.parts: dict[str, np.ndarray] = {}
        self.scales: np.ndarray | None = None

    def scale_channels(self, op: Any, scales: np.ndarray) -> None:
        own = by_channel(self.matrix, op, scales).reshape(-1).astype(np.float32)
        self.scales = own if self.scales is None else self.scales * own

    def affine(self, op: Any) -> str | None:
        scales, shape, axes = self.program.array(op.scale), static_shape(op.output), axes_of(self.matrix)
        if not varying(scales, len(shape)) <= set(axes):
            return "its scales change from tap to tap"
        if op.mask is not None and op.mask != getattr(producer(op.codes), "mask", None):
            return "its mask is not that of its codes"
        if (blocks := scales.shape[axes[1]]) > 1:
            self.parts["scales"] = self.panels.by_panel(by_channel(self.matrix, op, scales)).reshape(-1)
        else:
            self.scale_channels(op, scales)
        if op.zero_point is not None:
            if dtype_of(op.zero_point).kind == "f":
                return "its zero points are floats"
            bits = read(producer(op.zero_point), "bits", 8 * dtype_of(op.zero_point).itemsize)
            zero_points = self.panels.by_panel(by_channel(self.matrix, op, self.program.array(op.zero_point)))
            self.parts["zero_points"], self.panels = (
                _stream(zero_points, bits),
                replace(self.panels, zero_point_bits=bits),
            )
        sizes = {"channels": shape[axes[1]], "block": read(op, "block")[axes[1]], "blocks": blocks}
        self.panels = replace(self.panels, masks_result=op.mask is not None, **sizes)
        return None

    def table(self, op: Any) -> str | None:
        tables, coded, length = self.program.array(op.table), producer(op.table), op.vector_length
        axis, lanes = axes_of(self.matrix)[0], self.panels.isa.lanes
        if not varying(tables, tables.ndim - 2) <= {axis}:
            return "its tables change along the sums"
        if length > 1 and (read(op, "vector_axis") != axis or lanes % length or self.matrix.groups > 1):
            return f"its vectors do not evenly fill a register of {lanes} output channels"
        if isinstance(coded, weight_ops.AffineDequantize) and weight_ops.integer_form(op.table, axis):
            codes, scales = weight_ops.integer_parts(op.table, axis, self.program.array)
            self.scale_channels(op, scales.reshape(tables.shape[:-2]))
            tables = codes
        size, groups = math.prod(tables.shape[-2:]), tables.shape[:-2]
        starts = (
            by_channel(self.matrix, op, np.arange(math.prod(groups), dtype=np.int32).reshape(groups))[..., 0] * size
        )
        starts = np.pad(starts, ((0, 0), (0, -self.matrix.columns % self.panels.width)), "edge").reshape(-1, lanes)
        self.parts["tables"] = np.pad(tables.reshape(-1), (0, _SPARE // tables.itemsize))
        self.parts["offsets"] = (starts + np.arange(lanes, dtype=np.int32) % length).reshape(-1)
        shared = size if (starts == starts[:, :1]).all() else 0
        self.panels = replace(self.panels, vector_length=length, shared_entries=shared)
        return None

    def fields(self, op: Any) -> str | None:
        sparse, length = isinstance(op, weight_ops.SparseToDense), self.panels.vector_length
        stored, dtype = producer(op.values) if sparse else op, dtype_of(op.result)
        if isinstance(stored, weight_ops.CONSTEXPR) or dtype.itemsize > (4 if dtype.kind == "f" else 2):
            return "its values have an unusual form"
        if sparse and length > 1:
            return "its vector tables are pruned"
        values, axis = self.program.array(op.result), axes_of(self.matrix)[0]
        if length > 1:
            values = values.take(np.arange(self.matrix.columns) // length, axis)
        values = _in_order(self.panels, self.matrix.arrange(values))[..., ::length]
        if sparse:
            kept = _in_order(self.panels, self.matrix.arrange(self.program.array(op.mask))) != 0
            counts, values = kept.sum((1, 2)), values[kept]
            self.parts |= {"mask": _stream(kept, 1), "starts": counts.cumsum() - counts}
        self.panels = replace(self.panels, bits=read(stored, "bits", 8 * dtype.itemsize), field_type=dtype)
        self.parts["fields"] = _stream(np.ascontiguousarray(values), self.panels.bits)
        return None


def pack_stream(program: Program, isa: Isa, matrix: Matrix, integers: IntegerWeights | None) -> Packed | str:
    """Or why no kernel decodes the weight."""
    dot = FLOAT if not integers else isa.exact_dot if risky_pairs(integers.codes).any() else isa.dot
    plain, depth = plain_panels(isa, dot, matrix.columns, matrix.depth), matrix.depth
    panels = StreamPanels(isa, dot, plain.vectors, plain.steps, (), 8, np.dtype(np.uint8), depth, depth, 1)
    packer, op = _Packer(program, matrix, panels), producer(matrix.op.weight)
    layers = (
        (weight_ops.AffineDequantize, packer.affine),
        (weight_ops.LutToDense, packer.table),
        (weight_ops.Cast, None),
    )
    for kind, take in layers:
        if isinstance(op, kind):
            if take and (reason := take(op)):
                return reason
            op = producer(op.operands[0])
    if reason := packer.fields(op):
        return reason
    if integers and integers.shifts.any():
        packer.parts["shifts"] = panels.by_panel(integers.shifts[..., None]).reshape(-1)
    panels = replace(packer.panels, parts=tuple(packer.parts))
    return Packed(panels, [*packer.parts.values()], None if integers else packer.scales)
