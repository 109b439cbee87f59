"""Quantize and dequantize. IREE's own ONNX versions have had wrong zero points, so these are ours."""

from typing import Any

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise


def lower_rounding(_: Lowering, op: Any) -> Tensor:
    convert = epilogue.quantize if isinstance(op, ops.Quantize) else epilogue.dequantize
    return elementwise([Tensor.of(op.input)], dtype_of(op.output), lambda x: convert(x, read(op, "quantization")))
