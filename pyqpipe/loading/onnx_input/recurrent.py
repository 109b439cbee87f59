"""Spells LSTM, GRU and RNN in MatMuls, so that their weights are compressed and run on the kernels.

The inputs of all steps take one product. A fixed, modest number of steps is written out, and any other is a Loop.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, dims, optional_input
from pyqpipe.loading.onnx_input.writer import Writer

MAX_UNROLLED = 256
_DEFAULTS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_ACTIVATIONS = {name.lower(): name for name in ("Relu", "Sigmoid", "Softsign", "Softplus", "Tanh")}


def is_known(node: ir.Node) -> bool:
    """Layers with rarer activations are left to IREE."""
    if node.op_type not in _DEFAULTS or any(value is not None and value.shape is None for value in node.inputs):
        return False
    plain = all(name.lower() in _ACTIVATIONS for name in attribute(node, "activations", ()))
    return plain and isinstance(dims(graphs.operand(node, 2))[-1], int) and not attribute(node, "input_forget")


class _Direction:
    """The parameters of one direction, and its step. States have the shape [1, batch, width]."""

    def __init__(self, w: Writer, x: ir.Value, number: int) -> None:
        node = self.node = w.node
        self.width: Any = dims(graphs.operand(node, 2))[-1]
        self.dtype = np.dtype(x.dtype.numpy() if x.dtype else np.float32)
        count = len(_DEFAULTS[node.op_type])
        names = attribute(node, "activations", ())[number * count :][:count] or _DEFAULTS[node.op_type]
        self.activations = [_ACTIVATIONS[name.lower()] for name in names]
        limit = attribute(node, "clip")
        self.bounds = [w.constant(np.array(sign * limit, self.dtype)) for sign in (-1, 1)] if limit else []

        def part(index: int) -> Any:
            value = optional_input(node, index)
            return value and w.op("Gather", value, np.int64(number))

        recurrent, self.inner_bias = part(2), None
        self.inputs = w.op("MatMul", x, w.op("Transpose", part(1), perm=[1, 0]))
        self.resets_late = node.op_type == "GRU" and attribute(node, "linear_before_reset")
        if (bias := part(3)) is not None:
            outer, inner = w.several(2, "Split", bias, num_outputs=2)
            self.inner_bias = inner if self.resets_late else None
            self.inputs = w.op("Add", self.inputs, outer if self.resets_late else w.op("Add", outer, inner))
        matrices: Sequence[ir.Value] = [recurrent]
        if node.op_type == "GRU" and not self.resets_late:
            matrices = w.several(2, "Split", recurrent, np.array([2 * self.width, self.width]))
        self.weights = [w.op("Transpose", matrix, perm=[1, 0]) for matrix in matrices]
        self.peepholes = w.several(3, "Split", peepholes, num_outputs=3) if (peepholes := part(7)) else None

    def _activate(self, w: Writer, which: int, x: ir.Value) -> ir.Value:
        return w.op(self.activations[which], w.op("Clip", x, *self.bounds) if self.bounds else x)

    def step(self, w: Writer, x: ir.Value, h: ir.Value, c: ir.Value | None = None) -> list[ir.Value]:
        product = w.op("MatMul", h, self.weights[0])
        if self.node.op_type == "RNN":
            return [self._activate(w, 0, w.op("Add", product, x))]
        return self._gru(w, x, product, h) if c is None else self._lstm(w, w.op("Add", product, x), c)

    def _lstm(self, w: Writer, sums: ir.Value, c: ir.Value) -> list[ir.Value]:
        parts = w.several(4, "Split", sums, axis=2, num_outputs=4)

        def gate(index: int, cell: ir.Value) -> ir.Value:
            seen = w.op("Add", parts[index], w.op("Mul", cell, self.peepholes[index])) if self.peepholes else None
            return self._activate(w, 0, seen or parts[index])

        c = w.op("Add", w.op("Mul", gate(2, c), c), w.op("Mul", gate(0, c), self._activate(w, 1, parts[3])))
        return [w.op("Mul", gate(1, c), w.op(self.activations[2], c)), c]

    def _gru(self, w: Writer, x: ir.Value, product: ir.Value, h: ir.Value) -> list[ir.Value]:
        product = w.op("Add", product, self.inner_bias) if self.inner_bias else product
        count = 3 if self.resets_late else 2
        outer, inner = (w.several(n, "Split", each, axis=2, num_outputs=n) for each, n in ((x, 3), (product, count)))
        update, reset = (self._activate(w, 0, w.op("Add", outer[index], inner[index])) for index in range(2))
        kept = (
            w.op("Mul", reset, inner[2]) if self.resets_late else w.op("MatMul", w.op("Mul", reset, h), self.weights[1])
        )
        new = self._activate(w, 1, w.op("Add", outer[2], kept))
        return [w.op("Add", new, w.op("Mul", update, w.op("Sub", h, new)))]

    def masked_step(
        self, w: Writer, time: Any, lengths: Any, x: ir.Value, states: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """The new states, and then the result. A sequence that has ended keeps its states, and gives zeros."""
        new = self.step(w, x, *states)
        if lengths is None:
            return [*new, new[0]]
        alive = w.op("Less", time, lengths)
        kept = [w.op("Where", alive, each, old) for each, old in zip(new, states, strict=True)]
        return [*kept, w.op("Where", alive, new[0], np.zeros((), self.dtype))]


def _unrolled(w: Writer, cell: _Direction, steps: int, back: bool, lengths: Any, states: list[ir.Value]) -> list[Any]:
    inputs, results = w.several(steps, "Split", cell.inputs, num_outputs=steps), {}
    for time in range(steps)[:: -1 if back else 1]:
        *states, results[time] = cell.masked_step(w, np.int64(time), lengths, inputs[time], states)
    return [w.op("Concat", *(results[time] for time in range(steps)), axis=0), *states]


def _looped(w: Writer, cell: _Direction, back: bool, lengths: Any, states: list[ir.Value]) -> list[Any]:
    steps = w.op("Gather", w.op("Shape", cell.inputs), np.int64(0))
    name = f"{w.node.name}/{'backward' if back else 'forward'}"
    turn, going, *inner_states = arguments = [ir.Value(name=f"{name}/input_{n}") for n in range(2 + len(states))]
    end = ir.node("Identity", [going], name=name)
    end.outputs[0].name = f"{name}/going"
    body = ir.Graph(arguments, end.outputs, nodes=[end], name=name)
    inner = Writer(end)
    time = inner.op("Sub", inner.op("Sub", steps, np.int64(1)), turn) if back else turn
    x = inner.op("Gather", cell.inputs, inner.op("Reshape", time, np.array([1])))
    *later, result = cell.masked_step(inner, time, lengths, x, inner_states)
    body.outputs.extend([*later, inner.op("Squeeze", result, np.array([0]))])
    *last, stack = w.several(len(states) + 1, "Loop", steps, np.True_, *states, body=body)
    if back:
        order = w.op("Range", w.op("Sub", steps, np.int64(1)), np.int64(-1), np.int64(-1))
        stack = w.op("Gather", stack, order)
    return [stack, *last]


def spell_out(node: ir.Node) -> list[ir.Node]:
    """Takes a node whose outputs are inferred. Returns the nodes that now stand for it."""
    w, batch_first, way = Writer(node), attribute(node, "layout", 0), attribute(node, "direction", "forward")

    def swapped(value: Any) -> Any:
        return w.op("Transpose", value, perm=[1, 0, 2]) if batch_first and value is not None else value

    source = graphs.operand(node, 0)
    x, steps = swapped(source), dims(source)[1 if batch_first else 0]
    x.type = source.type
    lengths = optional_input(node, 4)
    lengths = lengths and w.op("Cast", w.op("Reshape", lengths, np.array([1, -1, 1])), to=int(ir.DataType.INT64))
    given = [swapped(optional_input(node, index)) for index in ((5, 6) if node.op_type == "LSTM" else (5,))]
    runs = []
    for number, back in enumerate([False, True] if way == "bidirectional" else [way == "reverse"]):
        cell = _Direction(w, x, number)
        shape = w.op("Concat", np.array([1]), w.op("Shape", x, start=1, end=2), np.array([cell.width]), axis=0)
        zeros = w.op("Expand", np.zeros((), cell.dtype), shape)
        states = [zeros if each is None else w.op("Gather", each, np.array([number])) for each in given]
        if isinstance(steps, int) and 0 < steps <= MAX_UNROLLED:
            runs.append(_unrolled(w, cell, steps, back, lengths, states))
        else:
            runs.append(_looped(w, cell, back, lengths, states))

    def joined(values: Sequence[ir.Value], axis: int) -> ir.Value:
        return w.op("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    stacks, *finals = zip(*runs, strict=True)
    y = joined([w.op("Unsqueeze", stack, np.array([1])) for stack in stacks], 1)
    ends = [w.op("Identity", swapped(joined(each, 0))) for each in finals]
    w.replace(w.op("Transpose", y, perm=[2, 0, 1, 3]) if batch_first else y, *ends)
    return w.added
