"""Compressed weights in ONNX's own terms."""

from typing import Any

import numpy as np
import onnx_ir

from pyqpipe.onnx_export.builder import Builder
from qpipe_dialect.attributes import read
from qpipe_dialect.blocks import spread
from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import node_name
from qpipe_passes.program import Program


def affine_operands(
    builder: Builder, program: Program, op: Any, codes: onnx_ir.Value
) -> tuple[list[Any], dict[str, int]]:
    """For a DequantizeLinear, which has one scale, one for each channel, or blocks along one axis."""
    shape, block, name = static_shape(op.output), read(op, "block"), node_name(op)
    scale = program.array(op.scale)
    zero_point = np.zeros(scale.shape, np.int8) if op.zero_point is None else program.array(op.zero_point)
    varying = [axis for axis, count in enumerate(scale.shape) if count > 1]
    if not varying:
        attributes, arrange = {}, lambda part: part.reshape(())
    elif len(varying) == 1 and block[varying[0]] == 1:
        attributes, arrange = {"axis": varying[0]}, lambda part: part.reshape(-1)
    else:
        axis = max(varying, key=lambda each: block[each])
        sizes = [count if each == axis else shape[each] for each, count in enumerate(scale.shape)]
        others = [1 if each == axis else size for each, size in enumerate(block)]
        attributes = {"axis": axis, "block_size": block[axis]}
        arrange = lambda part: np.broadcast_to(spread(part, sizes, others), sizes)  # noqa: E731
    scales = builder.tensor(f"{name}.scale", arrange(scale))
    if scale.dtype != np.float32:  # the result takes the scale's type
        scales = builder.apply("Cast", scales, to=onnx_ir.DataType.FLOAT)
    operands = [codes, scales]
    if op.zero_point is not None or "block_size" not in attributes:  # ONNX Runtime's integer ops want one
        operands.append(
            builder.tensor(f"{name}.zero_point", arrange(zero_point), codes.dtype.numpy() if codes.dtype else None)
        )
    return operands, attributes
