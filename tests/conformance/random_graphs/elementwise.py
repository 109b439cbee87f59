"""Ops that work on each element by itself."""

import numpy as np
from onnx import helper, numpy_helper

from conformance.random_graphs.builder import ANY, FLOAT, INTEGER, NUMBER, SIGNED, Error, maker, require

_ACTIVATIONS = {
    **{op: {} for op in ("Atan", "Asinh", "Cos", "Cosh", "Erf", "Exp", "HardSwish", "Mish", "Sigmoid", "Sin")},
    **{op: {} for op in ("Sinh", "Softplus", "Softsign", "Tanh")},
    "Celu": {"alpha": (0.5, 2.0)},
    "Elu": {"alpha": (0.5, 2.0)},
    "Gelu": {"approximate": ("none", "tanh")},
    "HardSigmoid": {"alpha": (0.1, 0.5), "beta": (0.25, 0.6)},
    "LeakyRelu": {"alpha": (0.2, 1.5, -0.5)},
    "Selu": {"alpha": (0.5, 2.0), "gamma": (0.5, 3.0)},
    "Swish": {"alpha": (0.5, 2.0)},
}
# The ranges in which these are defined and not steep.
_DOMAINS = {
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Tan"), (-0.875, 0.875)),
    **dict.fromkeys(("Log", "Reciprocal", "Sqrt"), (0.125, 100)),
    "Acosh": (1.125, 100),
}


def clipped(g, x, low, high):
    if x.all(lambda array: (low <= array) & (array <= high)):
        return x
    return g.add("Clip", [x, g.constant(low, x.dtype), g.constant(high, x.dtype)])


def _is_quarters(value):
    return not value.noisy and value.all(lambda array: (np.abs(array) <= 8) & (array * 4 % 1 == 0))


def _with_partner(g, x, **options):
    pair = [x, g.operand(g.broadcastable(x.dims), x.dtype, **options)]
    return pair[:: g.choice(1, 1, -1)]


@maker(8, keeps_type=True)
def activation(g):
    op = g.choice(*_ACTIVATIONS, "Gelu", "Gelu", "Sigmoid")
    g.add(op, [g.pick(FLOAT)], Error.FUNCTION, **g.some(**_ACTIVATIONS[op]))


@maker(3, keeps_type=True)
def partial_function(g):
    op = g.choice(*_DOMAINS)
    g.add(op, [clipped(g, g.pick(FLOAT), *_DOMAINS[op])], Error.FUNCTION)


@maker(4, keeps_type=True)
def exact_function(g):
    op, kinds = g.choice(("Abs", NUMBER), ("Neg", SIGNED), ("Relu", SIGNED), ("Identity", ANY), ("Dropout", FLOAT))
    x = g.pick(kinds)
    require(x.dtype.kind != "i" or x.all(lambda array: array > np.iinfo(x.dtype).min))
    g.add(op, [x])


@maker(4, keeps_type=True)
def step_function(g):
    op = g.choice("Ceil", "Floor", "Round", "Sign", "Shrink", "ThresholdedRelu")
    options = {"Shrink": {"bias": (0.0,), "lambd": (0.25, 1.5)}, "ThresholdedRelu": {"alpha": (0.25, -0.5)}}
    x = g.pick(NUMBER if op == "Sign" else FLOAT, exact=True)
    if op == "Shrink" and _is_quarters(x):
        options[op]["bias"] = (0.5, 1.25)
    g.add(op, [x], Error.JUMPS, **g.some(**options.get(op, {})))


@maker()
def special_values(g):
    specials = [np.nan, np.inf, -np.inf, 0, 1.5]
    x = g.fresh(g.pick().dims, g.type(FLOAT), lambda shape: g.numpy.choice(specials, shape))
    op, attributes = g.choice(("IsNaN", {}), ("IsInf", g.some(detect_negative=(0, 1), detect_positive=(0, 1))))
    g.add(op, [x], **attributes)


@maker(2, keeps_type=True)
def clip(g):
    x = g.pick(NUMBER)
    bounds = [g.fresh([], x.dtype, stored=0.7) if g.chance(0.8) else None for _ in range(2)]
    g.add("Clip", [x, *bounds])


@maker(12, keeps_type=True)
def arithmetic(g):
    op, function = g.choice(("Add", np.add), ("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply))
    a, b = _with_partner(g, g.pick(NUMBER))
    result = g.add(op, [a, b], Error.NONE if a.dtype.kind != "f" or all(map(_is_quarters, (a, b))) else Error.ROUNDING)
    for first, second, got in zip(a.arrays, b.arrays, result.arrays, strict=True) if a.dtype.kind != "f" else ():
        require(np.array_equal(function(first.astype(object), second.astype(object)), got))  # overflow is undefined


@maker(4, keeps_type=True)
def division(g):
    op, x = g.choice("Div", "Div", "Mod"), g.pick(NUMBER)
    sizes = [0.25, 0.75, 1.5, 3] if x.dtype.kind == "f" else [2, 3, 7, np.iinfo(x.dtype).max // 2 + 3]
    choices = np.array(sizes + [-size for size in sizes if x.dtype.kind != "u"], x.dtype)
    divisor = g.fresh(g.broadcastable(x.dims), x.dtype, lambda shape: g.numpy.choice(choices, shape), stored=0.5)
    if op == "Div":
        g.add(op, [x, divisor], Error.ROUNDING)
    else:
        fmod = x.dtype.kind == "f" or (x.dtype.itemsize < 8 and g.chance())  # ONNX Runtime's goes through a double
        g.add(op, [x, divisor], Error.JUMPS, fmod=int(fmod))


@maker(2, keeps_type=True)
def power(g):
    x = g.pick(SIGNED)
    dims, dtype = g.broadcastable(x.dims), g.choice(x.dtype, x.dtype, np.dtype("int32"), np.dtype("int64"))
    if x.dtype.kind == "f" and dtype.kind == "f" and g.chance():
        x, exponents = clipped(g, x, 0.125, 100), [0.5, -0.5, 1.5, -1, 2]
    else:
        x, exponents = clipped(g, x, -9, 9), [0, 1, 2, 3]
    g.add("Pow", [x, g.fresh(dims, dtype, lambda shape: g.numpy.choice(exponents, shape), stored=0.6)], Error.FUNCTION)


@maker(4, keeps_type=True)
def variadic(g):
    op = g.choice("Max", "Min", "Sum", "Mean")
    x = g.pick(FLOAT if op in ("Sum", "Mean") else NUMBER)
    others = [g.operand(g.broadcastable(x.dims), x.dtype) for _ in range(g.choice(0, 1, 1, 2))]
    g.add(op, [x, *others], Error.SUM if op in ("Sum", "Mean") else Error.NONE)


@maker(keeps_type=True)
def prelu(g):
    x = g.pick(FLOAT)
    g.add("PRelu", [x, g.operand(g.broadcastable(x.dims, both_ways=False), x.dtype)], Error.ROUNDING)


@maker(4)
def comparison(g):
    op = g.choice("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    g.add(op, _with_partner(g, g.pick(ANY if op == "Equal" else NUMBER, exact=True), exact=True), Error.JUMPS)


@maker(2, keeps_type=True)
def logic(g):
    op, x = g.choice("And", "Or", "Xor", "Not"), g.pick("b")
    g.add(op, [x] if op == "Not" else _with_partner(g, x))


@maker(3, keeps_type=True)
def bits(g):
    op = g.choice("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
    x = g.pick("u" if op == "BitShift" else INTEGER)
    if op == "BitShift":
        count = g.fresh(
            g.broadcastable(x.dims), x.dtype, lambda shape: g.numpy.integers(0, 8 * x.dtype.itemsize, shape)
        )
        g.add(op, [x, count], direction=g.choice("LEFT", "RIGHT"))
    else:
        g.add(op, [x] if op == "BitwiseNot" else _with_partner(g, x))


@maker(3, keeps_type=True)
def where(g):
    x = g.pick()
    g.add("Where", [g.operand(g.broadcastable(x.dims), np.dtype(bool), stored=0.2), *_with_partner(g, x)])


@maker(6)
def cast(g):
    x, dtype = g.pick(), g.type(ANY)
    if x.dtype.kind == "f" and dtype.kind in "iu":  # out of range, it is undefined
        x = clipped(g, x, max(np.iinfo(dtype).min, -2000), min(np.iinfo(dtype).max, 2000))
    lossless = not x.noisy and x.all(lambda array: array.astype(dtype).astype(np.float64) == array)
    error = Error.JUMPS if dtype.kind != "f" else Error.NONE if lossless else Error.ROUNDING
    if g.chance(0.2):
        g.add("CastLike", [x, g.fresh([], dtype, stored=0.5)], error)
    else:
        g.add("Cast", [x], error, to=helper.np_dtype_to_tensor_dtype(dtype))


@maker(2)
def quantization(g):
    """Scales are powers of two, so that a division and a product with the reciprocal round alike."""
    x = g.pick(FLOAT, exact=True, where=lambda value: value.dtype == np.float32)
    attributes = {"axis": g.axis(x.rank)} if x.rank and g.chance() else {}
    dims = [x.dims[attributes["axis"]]] if attributes else []
    scale = g.fresh(dims, x.dtype, lambda shape: 2.0 ** g.numpy.integers(-7, 1, shape), stored=0.8)
    zero = g.fresh(dims, g.choice("int8", "uint8", "int16", "uint16"), stored=0.8) if g.chance(0.8) else None
    codes = g.add("QuantizeLinear", [x, scale, zero], Error.JUMPS, **attributes)
    if g.chance(0.7):
        g.add("DequantizeLinear", [codes, scale, zero], **attributes)


@maker()
def dynamic_quantization(g):
    x = g.pick(FLOAT, exact=True, least=1, where=lambda value: value.dtype == np.float32)
    _, scale, _ = g.add("DynamicQuantizeLinear", [x], Error.ROUNDING, results=3)
    for array, step in zip(x.arrays, scale.arrays, strict=True):
        require(not x.noisy and array.any() and np.abs(array.astype(np.float64) / step % 1 - 0.5).min() > 1e-3)


@maker()
def constant(g):
    x = g.pick(NUMBER)
    number = g.add("Constant", [], value=numpy_helper.from_array(np.array(g.between(0, 3), x.dtype)))
    g.add(g.choice("Max", "Min"), [x, number])
