"""Spells LSTM, GRU and RNN in MatMuls, so that their weights are compressed and run on the kernels.

The inputs of all steps take one product. A fixed, modest number of steps is written out, and any other is a Loop.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import INT64, FormError, Operand, Spelling, Writer, dtype_of, like

MAX_UNROLLED = 256
_DEFAULTS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
# Each activation's parameters, with their defaults. None stands where runtimes do not agree on one.
_PARAMETERS: dict[str, dict[str, float | None]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Affine": {"alpha": None, "beta": None},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": None, "beta": None},
    "ThresholdedRelu": {"alpha": None},
}
_NAMES = {name.lower(): name for name in _PARAMETERS}
_Activation = tuple[str, dict[str, float]]


def _activations(w: Writer, ways: int) -> list[_Activation]:
    """Those of all directions. Each takes the next alpha and beta, if it has a use for them."""
    names = w.attribute("activations") or _DEFAULTS[w.node.op_type] * ways
    numbers, found = {key: iter(w.attribute(f"activation_{key}", ())) for key in ("alpha", "beta")}, []
    for name in names:
        if name.lower() not in _NAMES:
            raise FormError(f"the activation {name!r}", f"ONNX has {', '.join(_PARAMETERS)}.")
        chosen = {}
        for key, default in _PARAMETERS[_NAMES[name.lower()]].items():
            if (number := next(numbers[key], default)) is None:
                raise FormError(f"the activation {name!r} with no {key}", f"Give it in activation_{key}.")
            chosen[key] = number
        found.append((_NAMES[name.lower()], chosen))
    return found


class _Direction:
    """The parameters of one direction, and its step. States have the shape [1, batch, width]."""

    def __init__(
        self, w: Writer, x: ir.Value, number: int, parameters: Sequence[ir.Value | None], activations: list[_Activation]
    ) -> None:
        node = self.node = w.node
        assert parameters[1] is not None
        self.width = w.attribute("hidden_size", dims(parameters[1])[-1])
        if not isinstance(self.width, int):
            raise FormError("neither a hidden_size nor weights of a fixed shape", "Give it a hidden_size.")
        self.dtype = np.dtype(dtype_of(parameters[1]).numpy())
        count = len(_DEFAULTS[node.op_type])
        self.activations = [activations[number * count + index] for index in range(count)]
        self.coupled = w.attribute("input_forget")
        limit = w.attribute("clip")
        self.bounds = [w.constant(np.array(sign * limit, self.dtype)) for sign in (-1, 1)] if limit else []

        def part(index: int) -> ir.Value | None:
            value = parameters[index]
            return value and w.op("Gather", value, np.int64(number))

        recurrent, self.inner_bias = w.op("Gather", parameters[1], np.int64(number)), None
        self.inputs = w.op("MatMul", x, w.op("Transpose", part(0), perm=[1, 0]))
        self.resets_late = node.op_type == "GRU" and w.attribute("linear_before_reset")
        if (bias := part(2)) is not None:
            outer, inner = w.several(2, "Split", bias, num_outputs=2)
            self.inner_bias = inner if self.resets_late else None
            self.inputs = w.op("Add", self.inputs, outer if self.resets_late else w.op("Add", outer, inner))
        matrices: Sequence[ir.Value] = [recurrent]
        if node.op_type == "GRU" and not self.resets_late:
            matrices = w.several(2, "Split", recurrent, np.array([2 * self.width, self.width]))
        self.weights = [w.op("Transpose", matrix, perm=[1, 0]) for matrix in matrices]
        self.peepholes = w.several(3, "Split", peepholes, num_outputs=3) if (peepholes := part(3)) else None

    def _activate(self, w: Writer, which: int, x: ir.Value, clipped: bool = True) -> ir.Value:
        name, parameters = self.activations[which]
        x = w.op("Clip", x, *self.bounds) if self.bounds and clipped else x
        if name not in ("Affine", "ScaledTanh"):
            return w.op(name, x, **parameters)
        alpha, beta = (np.array(parameters[key], self.dtype) for key in ("alpha", "beta"))
        if name == "Affine":
            return w.op("Add", w.op("Mul", x, alpha), beta)
        return w.op("Mul", w.op("Tanh", w.op("Mul", x, beta)), alpha)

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

        if self.coupled:
            admit = gate(0, c)
            kept = w.op("Mul", w.op("Sub", np.ones((), self.dtype), admit), c)
        else:
            kept, admit = w.op("Mul", gate(2, c), c), gate(0, c)
        c = w.op("Add", kept, w.op("Mul", admit, self._activate(w, 1, parts[3])))
        return [w.op("Mul", gate(1, c), self._activate(w, 2, c, clipped=False)), c]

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
        self, w: Writer, time: Operand, lengths: ir.Value | None, x: ir.Value, states: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """The new states, and then the result. A sequence that has ended keeps its states, and gives zeros."""
        new = self.step(w, x, *states)
        if lengths is None:
            return [*new, new[0]]
        alive = w.op("Less", time, lengths)
        kept = [w.op("Where", alive, each, old) for each, old in zip(new, states, strict=True)]
        return [*kept, w.op("Where", alive, new[0], np.zeros((), self.dtype))]


def _unrolled(
    w: Writer, cell: _Direction, steps: int, back: bool, lengths: ir.Value | None, states: list[ir.Value]
) -> list[ir.Value]:
    inputs, results = w.several(steps, "Split", cell.inputs, num_outputs=steps), {}
    for time in range(steps)[:: -1 if back else 1]:
        *states, results[time] = cell.masked_step(w, np.int64(time), lengths, inputs[time], states)
    return [w.op("Concat", *(results[time] for time in range(steps)), axis=0), *states]


def _looped(
    w: Writer, cell: _Direction, back: bool, lengths: ir.Value | None, states: list[ir.Value]
) -> list[ir.Value]:
    steps = w.size(cell.inputs, 0)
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


def _layer(
    w: Writer,
    source: ir.Value,
    weight: ir.Value,
    recurrent: ir.Value,
    bias: ir.Value | None = None,
    lengths: ir.Value | None = None,
    h: ir.Value | None = None,
    c: ir.Value | None = None,
    peepholes: ir.Value | None = None,
) -> None:
    batch_first = w.attribute("layout", 0)
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[w.attribute("direction", "forward")]

    def swapped(value: Any) -> Any:
        return w.op("Transpose", value, perm=[1, 0, 2]) if batch_first and value is not None else value

    x, steps, activations = swapped(source), dims(source)[1 if batch_first else 0], _activations(w, len(ways))
    batch = dims(source)[axis := 0 if batch_first else 1]
    if h is not None and isinstance(fixed := dims(h)[axis], int) and fixed != batch:
        x, batch = w.reshape(x, w.size(x, 0), fixed, w.size(x, 2)), fixed

    def first_state(state: ir.Value | None) -> Any:
        """It does not broadcast. If it might, IREE would compute each step anew for each of its readers."""
        if state is None or dims(state)[axis] == batch:
            return swapped(state)
        return w.reshape(swapped(state), len(ways), w.size(x, 1), w.size(recurrent, 2))

    lengths = lengths and w.cast(w.reshape(lengths, 1, w.size(x, 1), 1), INT64)
    given = [first_state(state) for state in ((h, c) if w.node.op_type == "LSTM" else (h,))]
    runs = []
    for number, back in enumerate(ways):
        cell = _Direction(w, x, number, (weight, recurrent, bias, peepholes), activations)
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
    ends = [joined(each, 0) for each in finals]
    if lengths is not None:  # As in ONNX Runtime, an empty sequence does not pass its first state on.
        ends = [w.op("Where", w.op("Greater", lengths, np.int64(0)), end, like(source, 0)) for end in ends]
    w.replace(w.op("Transpose", y, perm=[2, 0, 1, 3]) if batch_first else y, *map(swapped, ends))


SPELLINGS: dict[str, Spelling] = dict.fromkeys(_DEFAULTS, _layer)
