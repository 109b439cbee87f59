"""Recognises GELU, HardSwish and LogSoftmax.

The first two are polynomials in `x` and `f(p(x))`, for one function `f` and a polynomial `p`. Both polynomials are
multiplied out before they are compared, so that the order in which an exporter wrote the products does not matter.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, operand, producer

# Coefficients by the powers of x and of f.
_Polynomial = dict[tuple[int, int], float]

_MAX_DEPTH = 6
_ARITHMETIC = ("Add", "Sum", "Mul", "Div", "Pow")
# Constants are written to six digits or more, then rounded to the tensor's type.
_TOLERANCES = {ir.DataType.FLOAT: 2e-6, ir.DataType.DOUBLE: 1e-7, ir.DataType.FLOAT16: 1e-3, ir.DataType.BFLOAT16: 8e-3}
_X, _F, _ONE = (1, 0), (0, 1), (0, 0)


@dataclass(frozen=True)
class _Form:
    op_type: str
    inner: _Polynomial
    outer: _Polynomial
    attributes: dict[str, str] = field(default_factory=dict)


_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU = {_X: 0.5, (1, 1): 0.5}
_FORMS = {
    "Erf": _Form("Gelu", {_X: math.sqrt(0.5)}, _GELU, {"approximate": "none"}),
    "Tanh": _Form("Gelu", {_X: _TANH_SCALE, (3, 0): 0.044715 * _TANH_SCALE}, _GELU, {"approximate": "tanh"}),
    "Clip": _Form("HardSwish", {_X: 1, _ONE: 3}, {(1, 1): 1 / 6}),
    "HardSigmoid": _Form("HardSwish", {_X: 1}, {(1, 1): 1}),
}


def fuse(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if node.op_type in _FORMS and node.outputs[0].dtype in _TOLERANCES and _has_right_parameters(node):
            _fuse_around(node, _FORMS[node.op_type])


def fuse_log_softmax(graph: ir.Graph) -> None:
    """`s - log(sum(exp(s)))`, where `s` is `x - max(x)`. In plain ops, a probability near 1 loses its logarithm."""
    for node in graphs.all_nodes(graph):
        if node.op_type != "Sub" or (log := producer(node.inputs[1], "Log")) is None:
            continue
        shift, total = producer(node.inputs[0], "Sub"), producer(log.inputs[0], "ReduceSum")
        top, exp = shift and producer(shift.inputs[1], "ReduceMax"), total and producer(total.inputs[0], "Exp")
        if (
            not (shift and total and top and exp)
            or exp.inputs[0] is not node.inputs[0]
            or top.inputs[0] is not shift.inputs[0]
        ):
            continue
        axes = {
            graphs.scalar(graphs.optional_input(each, 1)) if attribute(each, "keepdims", 1) else None
            for each in (top, total)
        }
        if len(axes) == 1 and (axis := axes.pop()) is not None:
            graphs.become(node, "LogSoftmax", shift.inputs[:1], axis=int(axis))


def _has_right_parameters(node: ir.Node) -> bool:
    if node.op_type == "Clip":
        return [graphs.scalar(value) for value in node.inputs[1:]] == [0, 6]
    if node.op_type == "HardSigmoid":
        return math.isclose(attribute(node, "alpha", 0.2), 1 / 6, rel_tol=2e-6) and attribute(node, "beta", 0.5) == 0.5
    return True


def _fuse_around(core: ir.Node, form: _Form) -> None:
    f, x = core.outputs[0], _find_x(operand(core, 0))
    assert f.dtype is not None
    tolerance = _TOLERANCES[f.dtype]
    if x is None or not _close(_expand(operand(core, 0), {x: _X}), form.inner, tolerance):
        return
    result = f
    for _ in range(_MAX_DEPTH):
        last = graphs.only_consumer(result)
        if last is None or last.op_type not in _ARITHMETIC:
            return
        result = last.outputs[0]
        # A constant of one element can still add axes.
        if len(graphs.dims(result)) == len(graphs.dims(x)) and _close(
            _expand(result, {x: _X, f: _F}), form.outer, tolerance
        ):
            graphs.become(last, form.op_type, [x], **form.attributes)
            return


def _find_x(value: ir.Value) -> ir.Value | None:
    """The first value upstream that has several readers, as `x` must."""
    for _ in range(_MAX_DEPTH):
        if len(value.uses()) > 1:
            return value
        node = value.producer()
        if node is None or node.op_type not in _ARITHMETIC:
            return None
        value = next((each for each in node.inputs if each is not None and each.const_value is None), value)
    return None


def _expand(value: ir.Value, variables: dict[ir.Value, tuple[int, int]], depth: int = 0) -> _Polynomial | None:
    if value in variables:
        return {variables[value]: 1.0}
    if (number := graphs.scalar(value)) is not None:
        return {_ONE: number}
    node = value.producer()
    if node is None or node.op_type not in _ARITHMETIC or len(node.inputs) != 2 or depth > _MAX_DEPTH:
        return None
    a, b = (_expand(operand(node, index), variables, depth + 1) for index in range(2))
    if a is None or b is None:
        return None
    if node.op_type in ("Add", "Sum"):
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if node.op_type == "Mul":
        return _multiply(a, b)
    if node.op_type == "Div":
        return _multiply(a, {_ONE: 1 / b[_ONE]}) if list(b) == [_ONE] and b[_ONE] else None
    if len(a) != 1 or b not in ({_ONE: 2}, {_ONE: 3}):
        return None
    return _multiply(a, a if b[_ONE] == 2 else _multiply(a, a))


def _multiply(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    product: _Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            product[i + k, j + m] += left * right
    return dict(product)


def _close(found: _Polynomial | None, wanted: _Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)
