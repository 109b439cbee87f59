"""Compressed weights in ONNX's own terms. What it has no type or op for stays packed, and is decoded by plain ops."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir import DataType
from torch_mlir import ir

from pyqpipe.model.onnx_export.builder import Builder
from qpipe_dialect.blocks import spread
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense, Weight
from qpipe_passes import onnx_ops
from qpipe_passes.graph import node_name
from qpipe_passes.numerics.narrow_floats import E2M1, NarrowFloat, with_table
from qpipe_passes.op_table import weight_axes
from qpipe_passes.program import Program

_FLOAT4_OPSET, _TWO_BIT_OPSET = 23, 25
Values = Mapping[ir.Value, onnx_ir.Value]


def _narrow_type(value: ir.Value) -> DataType | None:
    """ONNX's type for a packed weight. It packs as the store does."""
    bits = value.owner.bits if isinstance(value.owner, Weight) else None
    return DataType[f"{'U' * (dtype_of(value).kind == 'u')}INT{bits}"] if bits in (2, 4) else None


def narrow_float(program: Program, op: ir.OpView) -> NarrowFloat | None:
    """The type of the values that the op only scales, if they are indices into the table of one."""
    if not isinstance(op, AffineDequantize) or op.zero_point is not None or op.mask is not None:
        return None
    if not isinstance(look_up := op.codes.owner, LutToDense) or not isinstance(look_up.indices.owner, Weight):
        return None
    is_one_table = math.prod(static_shape(look_up.table)) == 2**look_up.bits
    return with_table(program.array(look_up.table)) if is_one_table else None


def least_opset(program: Program, floats: Collection[NarrowFloat]) -> int:
    if any(isinstance(op, Weight) and op.bits == 2 for op in program.all_ops()):
        return _TWO_BIT_OPSET
    has_float4 = E2M1 in floats and any(narrow_float(program, op) is E2M1 for op in program.all_ops())
    return _FLOAT4_OPSET if has_float4 else 0


def _affine_form(op: AffineDequantize) -> tuple[dict[str, int], Callable[[np.ndarray], np.ndarray]]:
    """The attributes of a DequantizeLinear, and how it wants scales: one, one a channel, or blocks along one axis."""
    shape, block, counts = static_shape(op.output), op.block, static_shape(op.scale)
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if not varying:
        return {}, lambda part: part.reshape(())
    if len(varying) == 1 and block[varying[0]] == 1:
        return {"axis": varying[0]}, lambda part: part.reshape(-1)
    axis = max(varying, key=lambda each: block[each])
    sizes = [count if each == axis else shape[each] for each, count in enumerate(counts)]
    others = [1 if each == axis else size for each, size in enumerate(block)]
    return {"axis": axis, "block_size": block[axis]}, lambda part: np.broadcast_to(spread(part, sizes, others), sizes)


class WeightExporter:
    def __init__(self, builder: Builder, program: Program, floats: Collection[NarrowFloat]) -> None:
        """`floats` are the narrow types that the file may have. The others stay indices into a table."""
        self.builder, self.program, self._floats = builder, program, floats
        self._in_blocks: dict[ir.Value, tuple[list[onnx_ir.Value], int]] = {}  # tables whose rows can be decoded alone

    def _apply(
        self, op_type: str, first: onnx_ir.Value, *others: onnx_ir.Value | ArrayLike, **attributes: object
    ) -> onnx_ir.Value:
        """Arrays and tuples among the operands become tensors."""
        name = f"{first.name}/{op_type}"
        operands = [each if isinstance(each, onnx_ir.Value) else self.builder.tensor(name, each) for each in others]
        return self.builder.apply(op_type, first, *operands, **attributes)

    def _cast(self, value: onnx_ir.Value, dtype: DataType | DTypeLike) -> onnx_ir.Value:
        wanted = dtype if isinstance(dtype, DataType) else DataType.from_numpy(np.dtype(dtype))
        return value if value.dtype == wanted else self._apply("Cast", value, to=wanted)

    def _cut(self, value: onnx_ir.Value, shape: Sequence[int], axis: int, length: int) -> onnx_ir.Value:
        """Reshapes, and keeps `length` places along `axis`."""
        value = self._apply("Reshape", value, np.array(shape))
        return value if shape[axis] == length else self._apply("Slice", value, *np.array([[0], [length], [axis]]))

    def _weight(self, op: Weight) -> onnx_ir.Value:
        key, bits, shape = op.key, op.bits, static_shape(op.output)
        if narrow := _narrow_type(op.output):
            return self.builder.tensor(key, self.program.array(op.output), narrow.numpy())
        if bits not in (1, 3, 6) or dtype_of(op.output) != np.uint8:
            return self.builder.tensor(key, self.program.array(op.output))
        packed, width = self.program.store[key], bits // math.gcd(bits, 8)  # so many bytes hold whole fields
        runs = np.pad(packed, (0, -packed.size % width)).reshape(-1, width)
        powers = 256 ** np.arange(width, dtype=np.int32)[:, None]
        words = self._apply("MatMul", self._cast(self.builder.tensor(key, runs), np.int32), powers)
        shifts = np.arange(0, 8 * width, bits, dtype=np.uint32)
        fields = self._apply("BitShift", self._cast(words, np.uint32), shifts, direction="RIGHT")
        fields = self._cast(self._apply("BitwiseAnd", fields, np.uint32(2**bits - 1)), np.uint8)
        return self._apply(
            "Reshape", self._cut(fields, [len(runs) * len(shifts)], 0, math.prod(shape)), np.array(shape)
        )

    def _sparse(self, op: SparseToDense, values: Values) -> onnx_ir.Value:
        """ONNX's sparse tensors spend 8 bytes on each value's place, and a mask is far smaller."""
        mask, dtype = self._apply("Reshape", self._cast(values[op.mask], np.int32), np.array([-1])), dtype_of(op.values)
        places = self._apply("Mul", self._apply("CumSum", mask, np.int64(0)), mask)
        zero = self.builder.tensor(f"{node_name(op)}.zero", np.zeros(1, dtype))
        kept = self._apply("Concat", zero, self._cast(values[op.values], dtype), axis=0)
        return self._apply("Gather", kept, self._apply("Reshape", places, np.array(static_shape(op.output))))

    def _table(self, op: LutToDense, values: Values) -> onnx_ir.Value:
        shape, axis, length = static_shape(op.output), op.vector_axis, op.vector_length
        groups, places, block = static_shape(op.table)[:-2], static_shape(op.indices), list(op.block)
        block[axis] //= length
        indices = self._cast(values[op.indices], np.int32)
        if math.prod(groups) > 1:
            numbers = np.arange(math.prod(groups), dtype=np.int32).reshape(groups)
            indices = self._apply("Add", indices, spread(numbers << op.bits, places, block))
        entries = self._apply("Reshape", self._cast(values[op.table], np.float32), np.array([-1, length][:length]))
        dense = self._apply("Gather", entries, indices)
        if length == 1:
            return dense
        dense = self._apply("Transpose", dense, perm=[*range(axis + 1), len(shape), *range(axis + 1, len(shape))])
        return self._cut(dense, (*shape[:axis], places[axis] * length, *shape[axis + 1 :]), axis, shape[axis])

    def _scaled(self, op: AffineDequantize, values: Values) -> onnx_ir.Value:
        """Float codes, which DequantizeLinear does not take."""
        result, name = self._cast(values[op.codes], np.float32), node_name(op)
        for op_type, operand in ("Sub", op.zero_point), ("Mul", op.scale):
            if operand is not None:
                each = self._cast(self.builder.tensor(f"{name}.{op_type}", self.program.array(operand)), np.float32)
                for axis, (length, size) in enumerate(zip(static_shape(op.output), op.block, strict=True)):
                    if 1 < size < length:  # the file holds one for each block, not for each value
                        each = self._apply("Gather", each, np.arange(length, dtype=np.int32) // size, axis=axis)
                result = self._apply(op_type, result, each)
        return result

    def _dequantized(self, op: AffineDequantize, values: Values) -> onnx_ir.Value:
        (attributes, arrange), name, dtype = _affine_form(op), node_name(op), dtype_of(op.codes)
        narrow = _narrow_type(op.codes if op.zero_point is None else op.zero_point)
        common = narrow if narrow and narrow == _narrow_type(op.codes) else dtype
        scale = self.builder.tensor(f"{name}.scale", arrange(self.program.array(op.scale)))
        codes = values[op.codes] if _narrow_type(op.codes) is None else self._cast(values[op.codes], common)
        operands = [codes, self._cast(scale, np.float32)]  # the result takes the scale's type
        if op.zero_point is not None or "block_size" not in attributes:  # ONNX Runtime's integer ops want one
            zeros = (
                np.zeros(static_shape(op.scale), dtype) if op.zero_point is None else self.program.array(op.zero_point)
            )
            stored = self.builder.tensor(f"{name}.zero_point", arrange(zeros), narrow.numpy() if narrow else dtype)
            operands.append(self._cast(stored, common))
        if attributes.get("axis") == 1 and "block_size" in attributes and not narrow and op.mask is None:
            self._in_blocks[op.output] = operands, attributes["block_size"]
        return self.builder.node("DequantizeLinear", name, operands, attributes)[0]

    def _narrow_floats(self, op: AffineDequantize, kind: NarrowFloat) -> onnx_ir.Value:
        (attributes, arrange), name = _affine_form(op), node_name(op)
        codes = self.builder.tensor(f"{name}.codes", self.program.array(op.codes.owner.indices).view(kind.dtype))
        scale = self._cast(self.builder.tensor(f"{name}.scale", arrange(self.program.array(op.scale))), np.float32)
        return self.builder.node("DequantizeLinear", name, [codes, scale], attributes)[0]

    def _affine(self, op: AffineDequantize, values: Values) -> onnx_ir.Value:
        if (kind := narrow_float(self.program, op)) and kind in self._floats:
            return self._narrow_floats(op, kind)
        dense = (self._scaled if dtype_of(op.codes).kind == "f" else self._dequantized)(op, values)
        if op.mask is None:
            return dense
        return self._apply("Where", self._cast(values[op.mask], bool), dense, np.float32(0))

    def convert(self, op: ir.OpView, values: Values) -> onnx_ir.Value | None:
        """The result of a weight, a constexpr op or a Gather from one; None for any other op."""
        match op := onnx_ops.view(op):
            case Weight():
                return self._weight(op)
            case AffineDequantize():
                return self._affine(op, values)
            case LutToDense():
                return self._table(op, values)
            case SparseToDense():
                return self._sparse(op, values)
            case Cast():
                return self._cast(values[op.input], np.float32)
        if isinstance(op, onnx_ops.Transpose) and op.input in self._in_blocks:
            # ONNX Runtime's optimizer loses the blocks of a DequantizeLinear beside a Transpose. Plain ops it folds.
            (codes, *parameters), size = self._in_blocks[op.input]
            dense, blocks = self._cast(codes, np.float32), np.arange(static_shape(op.input)[1]) // size
            for op_type, part in reversed(list(zip(("Mul", "Sub"), parameters, strict=False))):
                dense = self._apply(op_type, dense, self._apply("Gather", self._cast(part, np.float32), blocks, axis=1))
            return self._apply("Transpose", dense, perm=list(op.order))
        if isinstance(op, onnx_ops.Gather) and weight_axes(op, 0) and op.input in self._in_blocks:
            operands, size = self._in_blocks[op.input]
            rows = [self._apply("Gather", operand, values[op.indices]) for operand in operands]
            return self.builder.node("DequantizeLinear", node_name(op), rows, {"axis": -1, "block_size": size})[0]
        return None
