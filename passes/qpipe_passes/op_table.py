"""What each ONNX op type means to compression. Every pass asks here."""

from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect.tensors import shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import producer

MASK_VALUE = 1e30  # anything larger stands for infinity


# Each result holds values of the first operand, so these work on codes as well as on floats.
PassThrough = onnx_ops.Rearrangement | onnx_ops.MaxPool | onnx_ops.Pad


@dataclass(frozen=True)
class Axes:
    """A weight's axis of output channels, and the axis along which blocks run: the one that is summed over."""

    output: int
    input: int


def passes_through(op: ir.OpView | None) -> bool:
    """Whether the op's one result holds only values of its first operand, and zeros."""
    if op is None or len(op.results) != 1:
        return False
    if isinstance(op, onnx_ops.Resize):
        return op.mode == "nearest" and op.coordinate_transformation_mode != "tf_crop_and_resize"
    if isinstance(op, onnx_ops.Pad) and op.filler is not None:
        return isinstance(filler := producer(op.filler), onnx_ops.Constant) and not filler.value.any()
    return isinstance(op, PassThrough)


def moved_operands(op: ir.OpView | None) -> list[ir.Value]:
    """The operands whose values an op only moves, if that is all it does."""
    if op is None or not (passes_through(op) or isinstance(op, onnx_ops.Concat | onnx_ops.Split)):
        return []
    return list(op.operands)[: None if isinstance(op, onnx_ops.Concat) else 1]


def weight_axes(op: ir.OpView, index: int) -> Axes | None:
    """The axes of operand `index`, if the op reads it as a weight."""
    op = onnx_ops.view(op)
    if not isinstance(op, onnx_ops.Contraction | onnx_ops.Gather) or index > 1:
        return None
    if (rank := len(shape_of(op.operands[index]))) < 2:
        return None
    match op:
        case onnx_ops.Conv() if index == 1:
            return Axes(0, 1)
        case onnx_ops.ConvTranspose() if index == 1:
            return Axes(1, 0)
        case onnx_ops.MatMul() | onnx_ops.Gemm():
            flipped = op.trans_b if index else op.trans_a
            return Axes(rank - 1, rank - 2) if index != flipped else Axes(rank - 2, rank - 1)
        case onnx_ops.Gather(axis=0 | -2) if index == 0 and rank == 2:
            return Axes(0, 1)
    return None
