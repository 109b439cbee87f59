"""What each ONNX op type means to compression. Every pass asks here."""

from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect.tensors import shape_of
from qpipe_passes.graph import kind, onnx_attribute, operand, producer

MASK_VALUE = 1e30  # anything larger stands for infinity

CONTRACTIONS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}

AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}

QUANTIZES = {"qpipe.quantize", "qpipe.dynamic_quantize", "QuantizeLinear"}
DEQUANTIZES = {"qpipe.dequantize", "qpipe.dynamic_dequantize", "DequantizeLinear"}

# Each result holds values of the first operand, so these work on codes as well as on floats.
PASS_THROUGH = {
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Identity",
    "MaxPool",
    "Pad",
    "Reshape",
    "Slice",
    "SpaceToDepth",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}

# Activations that a fused op can take in: the step, and the attributes that give its numbers, with their defaults.
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Relu": ("relu", {}),
    "Clip": ("clip", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Sigmoid": ("sigmoid", {}),
    "Tanh": ("tanh", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "Gelu": ("gelu", {}),
}
CLAMPS = {"Relu", "Clip"}

# These treat all axes alike, so a transpose can move across them.
ELEMENTWISE = {
    *ACTIVATIONS,
    *("Abs", "Add", "Cast", "Div", "Elu", "Erf", "Exp", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "PRelu"),
    *("Reciprocal", "Selu", "Softplus", "Sqrt", "Sub", "Sum", "Where", "qpipe.quantize", "qpipe.dequantize"),
}


@dataclass(frozen=True)
class Axes:
    """A weight's axis of output channels, and the axis along which blocks run: the one that is summed over."""

    output: int
    input: int


def passes_through(op: ir.OpView | None) -> bool:
    """Whether the op's one result holds only values of its first operand, and zeros."""
    if op is None or len(op.results) != 1:
        return False
    if kind(op) == "Resize":
        crops = onnx_attribute(op, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return onnx_attribute(op, "mode", "nearest") == "nearest" and not crops
    if kind(op) == "Pad" and (filler := operand(op, 2)) is not None:
        return kind(producer(filler)) == "Constant" and not onnx_attribute(producer(filler), "value").any()
    return kind(op) in PASS_THROUGH


def moved_operands(op: ir.OpView | None) -> list[ir.Value]:
    """The operands whose values an op only moves, if that is all it does."""
    if op is None or not (passes_through(op) or kind(op) in ("Concat", "Split")):
        return []
    return list(op.operands)[: None if kind(op) == "Concat" else 1]


def weight_axes(op: ir.OpView, index: int) -> Axes | None:
    """The axes of operand `index`, if the op reads it as a weight."""
    op_type = kind(op)
    if op_type not in CONTRACTIONS | {"Gather"} or index > 1 or (rank := len(shape_of(op.operands[index]))) < 2:
        return None
    match op_type, index:
        case "Conv", 1:
            return Axes(0, 1)
        case "ConvTranspose", 1:
            return Axes(1, 0)
        case "MatMul" | "Gemm", _:
            flipped = onnx_attribute(op, ("transA", "transB")[index], 0)
            return Axes(rank - 1, rank - 2) if index != flipped else Axes(rank - 2, rank - 1)
        case "Gather", 0 if rank == 2 and onnx_attribute(op, "axis", 0) in (0, -2):
            return Axes(0, 1)
    return None
