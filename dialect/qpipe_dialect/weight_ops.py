"""Stored weights, and the constexpr ops that decode them. They compose, and are never folded unless asked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import ext

from qpipe_dialect.attributes import read
from qpipe_dialect.base import Op
from qpipe_dialect.blocks import block_counts, spread
from qpipe_dialect.packing import unpack
from qpipe_dialect.rules import need, need_shape, need_type, whole_numbers
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape

Lookup = Callable[[ir.Value], np.ndarray]


class Weight(Op, name="weight"):
    """A tensor in the weight store. With the optional `bits`, the store holds it packed."""

    key: ir.StringAttr
    output: ext.Result[Any]

    def check(self) -> None:
        static_shape(self.output)
        if (bits := read(self, "bits")) is not None:
            need(bits in range(1, 8) and dtype_of(self.output).itemsize == 1, "only bytes are packed, into 1 to 7 bits")

    def fetch(self, store: WeightStore) -> np.ndarray:
        stored, bits = store[read(self, "key")], read(self, "bits")
        return unpack(stored, bits, static_shape(self.output), dtype_of(self.output)) if bits else stored


class AffineDequantize(Op, name="constexpr_affine_dequantize"):
    """`(codes - zero_point) * scale`, with one scale for each block. A `block` of 0 spans its whole axis."""

    codes: ext.Operand[Any]
    scale: ext.Operand[Any]
    zero_point: ext.Operand[Any] | None
    block: ir.ArrayAttr
    output: ext.Result[Any]

    def check(self) -> None:
        shape, block = static_shape(self.codes), read(self, "block")
        need(whole_numbers(block, len(shape), 0), "block needs one size of 0 or more for each axis")
        need(dtype_of(self.scale) in (np.float16, np.float32), "the scale must be float16 or float32")
        need_shape(self.scale, block_counts(shape, block), "the scale")
        if self.zero_point is not None:
            need(dtype_of(self.zero_point) == dtype_of(self.codes), "the zero point must have the type of the codes")
            need_shape(self.zero_point, shape_of(self.scale), "the zero point")
        need_type(self.output, None, "the result")
        need_shape(self.output, shape, "the result")

    def decode(self, value_of: Lookup) -> np.ndarray:
        values, block = value_of(self.codes).astype(np.float32), read(self, "block")
        if self.zero_point is not None:
            values -= spread(value_of(self.zero_point), values.shape, block)
        values *= spread(value_of(self.scale), values.shape, block)
        return values


CONSTEXPR = (AffineDequantize,)
