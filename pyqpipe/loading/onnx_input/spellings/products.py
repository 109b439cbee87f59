"""Spells Einsum, and products of other ranks, as products of matrices, whose weights can be compressed."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import FormError, Maybe, Spelling, Writer, dtype_of, ints, like

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    value: ir.Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are negative numbers, which count from its end."""
    is_weight: bool = False


def _labels(subscripts: str, dots: int) -> list[str]:
    if not (found := _SUBSCRIPTS.fullmatch(subscripts)):
        raise FormError(f"the subscripts {subscripts!r}", "Export the model again.")
    return [*found[1], *(map(str, range(-dots, 0)) if found[2] else ()), *found[3]]


def _parse(equation: str, operands: Sequence[ir.Value]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    dots = [len(dims(x)) - len(part.replace("...", "")) for part, x in zip(parts, operands, strict=True)]
    inputs = list(map(_labels, parts, dots))
    if not arrow:
        right = "..." + "".join(
            sorted(label for label, count in Counter(left).items() if label.isalpha() and count == 1)
        )
    output = _labels(right, max(dots))
    if any(len(labels) != len(dims(x)) for labels, x in zip(inputs, operands, strict=True)):
        raise ValueError("the ranks differ from the equation's")
    if len({*output}) != len(output) or not {*output} <= {label for labels in inputs for label in labels}:
        raise ValueError("the output's labels are not the inputs'")
    return inputs, output


def _arranged(w: Writer, term: _Term, labels: Sequence[str]) -> ir.Value:
    return w.transpose(term.value, [term.labels.index(label) for label in labels])


def _diagonals(w: Writer, x: ir.Value, labels: list[str]) -> tuple[ir.Value, list[str]]:
    for label in labels:
        while labels.count(label) > 1:
            pair = [axis for axis, each in enumerate(labels) if each == label][:2]
            others = [axis for axis in range(len(labels)) if axis not in pair]
            x, labels = w.transpose(x, others + pair), [*(labels[axis] for axis in others), label]
            steps = w.unsqueeze(w.count_to(w.size(x, -1)), 1)
            places = w.op("Expand", steps, w.shape(w.op("Shape", x, end=-1), 1))
            x = w.op("Squeeze", w.op("GatherElements", x, places, axis=-1), ints(-1))
    return x, labels


def _summed(w: Writer, term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    kept = [label for label in term.labels if label in needed]
    return _Term(w.op("ReduceSum", term.value, ints(*axes), keepdims=0), kept, term.is_weight)


def _sizes(w: Writer, term: _Term, labels: Sequence[str]) -> list[ir.Value]:
    return [w.size(term.value, term.labels.index(label)) for label in labels]


def _grouped(w: Writer, term: _Term, groups: Sequence[Sequence[str]]) -> ir.Value:
    """The term with one axis for each group of labels."""
    x = _arranged(w, term, [label for group in groups for label in group])
    if all(len(group) == 1 for group in groups):
        return x
    sizes = (_sizes(w, term, group) for group in groups)
    return w.reshape(x, *(functools.reduce(functools.partial(w.op, "Mul"), each) if each else 1 for each in sizes))


def _product(w: Writer, a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    a, b = _summed(w, a, {*needed, *b.labels}), _summed(w, b, {*needed, *a.labels})
    if a.is_weight and not b.is_weight:
        a, b = b, a
    batch = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels, each = batch + rows + columns, [[label] for label in batch]
    if not depth:
        left, right = (_grouped(w, x, [[label] if label in x.labels else [] for label in labels]) for x in (a, b))
        return _Term(w.op("Mul", left, right), labels)
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    result = w.op("MatMul", _grouped(w, a, [*each, *row_groups, depth]), _grouped(w, b, [*each, depth, columns]))
    if any(len(group) != 1 for group in (*row_groups, columns)):
        result = w.reshape(result, w.op("Shape", result, end=len(batch)), *_sizes(w, a, rows), *_sizes(w, b, columns))
    return _Term(result, labels)


def _einsum(w: Writer, *operands: ir.Value) -> None:
    inputs, output = _parse(w.attribute("equation"), operands)
    dtype = dtype_of(operands[0])
    working = ir.DataType.INT32 if dtype.is_integer() and dtype.bitwidth < 32 else dtype  # MatMul has no narrower.
    long = {
        label
        for x, each in zip(operands, inputs, strict=True)
        for label, size in zip(each, dims(x), strict=True)
        if size != 1
    }
    terms = []
    for x, labels in zip(operands, inputs, strict=True):
        # An axis of 1 broadcasts, which is the same as not to have it.
        units = [axis for axis, size in enumerate(dims(x)) if size == 1 and labels[axis] in long]
        value = w.op("Squeeze", x, ints(*units)) if units else x
        value = value if working == dtype else w.cast(value, working)
        value, labels = _diagonals(w, value, [label for axis, label in enumerate(labels) if axis not in units])
        terms.append(_Term(value, labels, _is_weight(x)))
    total = terms.pop(0)
    while terms:
        # An outer product can be far larger than the result, so a term that shares a label goes first.
        term = terms.pop(next((index for index, each in enumerate(terms) if {*each.labels} & {*total.labels}), 0))
        total = _product(w, total, term, {*output, *(label for each in terms for label in each.labels)})
    result = w.cast(_arranged(w, _summed(w, total, output), output), dtype)
    if products := [node for node in w.added if node.op_type == "MatMul"]:
        w.give_name(products[-1].outputs[0])
    w.replace(result)


def _is_weight(x: ir.Value) -> bool:
    decoder = graphs.producer(x, "DequantizeLinear")
    return (graphs.operand(decoder, 0) if decoder else x).const_value is not None


def _matmul(w: Writer, a: ir.Value, b: ir.Value) -> None:
    is_row, is_column = len(dims(a)) == 1, len(dims(b)) == 1
    if is_row or is_column:
        w.give_name(result := w.op("MatMul", w.unsqueeze(a, 0) if is_row else a, w.unsqueeze(b, 1) if is_column else b))
        w.finish("Squeeze", result, np.array([-2] * is_row + [-1] * is_column))


def _gemm(w: Writer, a: ir.Value, b: ir.Value, c: Maybe = None) -> None:
    """From opset 29 on, `a` may have any rank. The core op takes only a matrix."""
    if (rank := len(dims(a))) == 2:
        return
    alpha, beta = w.attribute("alpha", 1.0), w.attribute("beta", 1.0)
    if not dtype_of(a).is_floating_point() and (alpha % 1 or beta % 1):
        raise FormError(f"an integer operand of rank {rank} and a factor that is not whole")
    a = w.transpose(a, [*range(rank - 2), rank - 1, rank - 2]) if w.attribute("transA") and rank > 1 else a
    w.give_name(result := w.op("MatMul", a, w.transpose(b, [1, 0]) if w.attribute("transB") else b))
    terms = [(result, alpha), *([(c, beta)] if c is not None and beta else [])]
    w.replace(w.sum(*(x if factor == 1 else w.op("Mul", x, like(b, factor)) for x, factor in terms)))


SPELLINGS: dict[str, Spelling] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
