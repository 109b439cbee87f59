"""A class for each ONNX op type that passes look at, with its operands and attributes. Any other is an `OnnxOp`."""

import numpy as np
from torch_mlir import ir

from qpipe_dialect.tensors import shape_of
from qpipe_passes.onnx_views import Attribute, Operand, OptionalOperand
from qpipe_passes.onnx_views import OnnxOp as OnnxOp
from qpipe_passes.onnx_views import view as view

Ints = Attribute[tuple[int, ...]]


class Constant(OnnxOp):
    value = Attribute[np.ndarray]()


class Contraction(OnnxOp):
    """`alpha * input . weight + beta * bias`. A field that an op type lacks has its neutral value."""

    weight = Operand(1)  # which may be computed at run time
    bias = OptionalOperand(2)
    group = Attribute(1)
    alpha = Attribute(1.0)
    beta = Attribute(1.0)
    trans_a = Attribute(0, "transA")
    trans_b = Attribute(0, "transB")


class MatMul(Contraction): ...


class Gemm(Contraction): ...


class Convolution(Contraction):
    auto_pad = Attribute("NOTSET")
    strides = Ints(())
    dilations = Ints(())
    pads = Ints(())


class Conv(Convolution): ...


class ConvTranspose(Convolution):
    output_padding = Ints(())
    output_shape = Ints(())


class Pool(OnnxOp):
    kernel_shape = Ints()
    auto_pad = Attribute("NOTSET")
    strides = Ints(())
    dilations = Ints(())
    pads = Ints(())
    ceil_mode = Attribute(0)


class MaxPool(Pool): ...


class AveragePool(Pool):
    count_include_pad = Attribute(0)


class GlobalAveragePool(OnnxOp): ...


class ReduceMean(OnnxOp):
    axes = OptionalOperand(1)
    keepdims = Attribute(1)


class CumSum(OnnxOp): ...


class ReduceProd(OnnxOp): ...


class ReduceSum(OnnxOp): ...


class ReduceSumSquare(OnnxOp): ...


class LogSoftmax(OnnxOp): ...


class Softmax(OnnxOp):
    axis = Attribute(-1)


class LayerNormalization(OnnxOp):
    scale = Operand(1)
    bias = OptionalOperand(2)
    axis = Attribute(-1)
    epsilon = Attribute(1e-5)


class Elementwise(OnnxOp):
    """Treats all axes alike, so a transpose can move across it."""


class Abs(Elementwise): ...


class And(Elementwise): ...


class Cast(Elementwise): ...


class Elu(Elementwise): ...


class Erf(Elementwise): ...


class Exp(Elementwise): ...


class Log(Elementwise): ...


class Max(Elementwise): ...


class Min(Elementwise): ...


class Mish(Elementwise): ...


class Neg(Elementwise): ...


class Reciprocal(Elementwise): ...


class Selu(Elementwise): ...


class Softplus(Elementwise): ...


class Sqrt(Elementwise): ...


class Sum(Elementwise): ...


class Where(Elementwise): ...


class Binary(Elementwise):
    left = Operand(0)
    right = Operand(1)

    def other_than(self, value: ir.Value) -> ir.Value:
        return self.right if self.left == value else self.left


class Add(Binary): ...


class Div(Binary): ...


class Mul(Binary): ...


class Pow(Binary): ...


class PRelu(Binary): ...


class Sub(Binary): ...


class Activation(Elementwise):
    """One that a fused op can take into its epilogue. `patterns.activation_step` gives its step."""


class HardSwish(Activation): ...


class Relu(Activation): ...


class Sigmoid(Activation): ...


class Tanh(Activation): ...


class Clip(Activation):
    low = OptionalOperand(1)
    high = OptionalOperand(2)


class Gelu(Activation):
    approximate = Attribute("none")


class HardSigmoid(Activation):
    alpha = Attribute(0.2)
    beta = Attribute(0.5)


class LeakyRelu(Activation):
    alpha = Attribute(0.01)


class Rearrangement(OnnxOp):
    """Its result holds values of its input, whatever its attributes. See also `op_table.passes_through`."""


class DepthToSpace(Rearrangement): ...


class Expand(Rearrangement): ...


class Flatten(Rearrangement): ...


class Identity(Rearrangement): ...


class Reshape(Rearrangement): ...


class Slice(Rearrangement): ...


class SpaceToDepth(Rearrangement): ...


class Squeeze(Rearrangement): ...


class Unsqueeze(Rearrangement): ...


class Transpose(Rearrangement):
    perm = Ints(())

    @property
    def order(self) -> tuple[int, ...]:
        """`perm`, or the reversal that stands for a missing one."""
        return self.perm or tuple(reversed(range(len(shape_of(self.result)))))


class Pad(OnnxOp):
    filler = OptionalOperand(2)


class Resize(OnnxOp):
    axes = Ints(())
    mode = Attribute("nearest")
    coordinate_transformation_mode = Attribute("half_pixel")


class Concat(OnnxOp):
    axis = Attribute[int]()


class Split(OnnxOp):
    axis = Attribute(0)


class Gather(OnnxOp):
    indices = Operand(1)
    axis = Attribute(0)


class DequantizeLinear(OnnxOp): ...


class QuantizeLinear(OnnxOp): ...


class DynamicQuantizeLinear(OnnxOp): ...


class GroupNormalization(OnnxOp):
    num_groups = Attribute[int]()


class If(OnnxOp): ...


class Loop(OnnxOp): ...


class Shape(OnnxOp): ...


class Tile(OnnxOp): ...


class Size(OnnxOp): ...


Windowed = Convolution | Pool
Average = AveragePool | GlobalAveragePool | ReduceMean
Clamp = Relu | Clip
