"""Makes a model that was exported in float16 compute in float32, which is what compression starts from."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func, torch

from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.tensors import is_float16, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import ONNX_ATTRIBUTE, name_of, onnx_op, replace, set_name, users
from qpipe_passes.program import Program

_ONNX_FLOAT32, _ONNX_FLOAT16 = 1, 10


def _is_onnx(op: ir.OpView) -> bool:
    return isinstance(op, onnx_ops.OnnxOp | torch.OperatorTerminatorOp | func.ReturnOp)


def _half_weights(program: Program) -> list[ops.Weight]:
    """Not the float16 scales and tables of weights that are compressed already."""
    stored = (op for op in program.all_ops() if isinstance(op, ops.Weight) and is_float16(op.output))
    return [op for op in stored if all(map(_is_onnx, users(op.output)))]


def _widen_op(op: onnx_ops.OnnxOp) -> None:
    arguments = (each for region in op.regions for block in region for each in block.arguments)
    for value in filter(is_float16, (*op.results, *arguments)):
        value.set_type(tensor_type(shape_of(value), np.float32))
    for name, value in op.onnx_attributes.items():
        if isinstance(value, np.ndarray) and value.dtype == np.float16:
            op.attributes[ONNX_ATTRIBUTE + name] = to_attribute(value.astype(np.float32))
        elif name in ("to", "dtype") and value == _ONNX_FLOAT16:
            op.attributes[ONNX_ATTRIBUTE + name] = to_attribute(_ONNX_FLOAT32, signed=True)


@dataclass(frozen=True)
class WidenFloat16(Pass):
    """Inputs and outputs keep their types. A model with no float16 weights is left as it is."""

    name = "widen-float16"

    def __call__(self, program: Program) -> None:
        if not (weights := _half_weights(program)):
            return
        end, outputs = program.terminator, [value.type for value in program.terminator.operands]
        for op in program.all_ops():
            if isinstance(op, onnx_ops.OnnxOp):
                _widen_op(op)
        for weight in weights:
            wide = program.array(weight.output).astype(np.float32)
            program.store = program.store.subset(key for key in program.store if key != weight.key)
            weight.key = program.store.add(weight.key, wide)
            weight.output.set_type(tensor_type(wide.shape, np.float32))
        for argument in filter(is_float16, program.body.arguments):
            with ir.InsertionPoint.at_block_begin(program.body), argument.location:
                cast = onnx_op("Cast", [argument], tensor_type(shape_of(argument), np.float32), to=_ONNX_FLOAT32)
            argument.replace_all_uses_except(cast, cast.owner.operation)
            set_name(cast, f"{name_of(argument)}.float32")
        for op in program.all_ops():
            if isinstance(op, onnx_ops.Cast) and op.input.type == op.result.type:
                replace(op.result, op.input)
        for index, (value, wanted) in enumerate(zip(list(end.operands), outputs, strict=True)):
            if value.type != wanted:
                with ir.InsertionPoint(end), value.location:
                    end.operands[index] = onnx_op("Cast", [value], wanted, to=_ONNX_FLOAT16)
        program.notices.append("the float16 model now computes in float32, between inputs and outputs of its own types")
