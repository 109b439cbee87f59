"""Moves each bias by as much as the quantization of its weight has moved the mean of the result."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.channel_weights import mean_result
from qpipe_passes.graph import ONNX_ATTRIBUTE, before, name_of, node_name, only_user, onnx_op, set_name
from qpipe_passes.patterns import bias_vector, link_of
from qpipe_passes.plan.records import MEANS
from qpipe_passes.program import Program


def _shift(program: Program, op: onnx_ops.Contraction, means: dict[str, np.ndarray]) -> np.ndarray:
    try:
        return (means["result"] - mean_result(op, program.array(op.weight), means["input"])).astype(np.float32)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Error(f"{node_name(op)}: {MEANS} does not fit its weight. Plan it again with --plan-only.") from None


def _bias(program: Program, op: onnx_ops.Contraction, values: np.ndarray) -> ir.Value:
    with ir.Location.name(name := f"{node_name(op)}.bias"):
        return program.weight(name, values)


def _correct_matmul(program: Program, op: onnx_ops.Contraction, shift: np.ndarray) -> None:
    """Its bias is the Add that follows, and it gets one if there is none."""
    user = only_user(op.result)
    link = link_of(program, user, op.result, -1) if isinstance(user, onnx_ops.Add) else None
    if link and isinstance(link.extra, np.ndarray):
        with before(link.op):
            link.op.operands[int(link.op.operands[0] == op.result)] = _bias(program, op, link.extra + shift)
        return
    with ir.InsertionPoint.after(op), op.location:
        corrected = onnx_op("Add", [op.result, _bias(program, op, shift)], op.result.type)
    op.result.replace_all_uses_except(corrected, corrected.owner.operation)
    set_name(corrected, name_of(op.result))
    set_name(op.result, None)


def _correct_operand(program: Program, op: onnx_ops.Contraction, shift: np.ndarray) -> None:
    bias = bias_vector(program, op) if op.bias is not None else np.zeros_like(shift)
    if bias is None:
        program.notice(op, "keeps its bias uncorrected, since that is not a constant for each channel")
        return
    attributes = {name: op.attributes[name] for name in op.attributes if name != f"{ONNX_ATTRIBUTE}beta"}
    with before(op):
        operands = [op.input, op.weight, _bias(program, op, bias + shift)]
        corrected = ir.Operation.create(op.operation.name, [op.result.type], operands, attributes)
    op.result.replace_all_uses_with(corrected.result)


@dataclass(frozen=True)
class CorrectBiases(Pass):
    name = "correct-biases"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if (means := read(op, MEANS)) is not None:
                if not isinstance(op, onnx_ops.Contraction):
                    raise Error(f"{node_name(op)}: {MEANS} is for contractions. Plan it again with --plan-only.")
                write(op, MEANS, None)
                if (shift := _shift(program, op, means)).any():
                    (_correct_matmul if isinstance(op, onnx_ops.MatMul) else _correct_operand)(program, op, shift)
