"""Ops that branch or repeat."""

import numpy as np
import onnx
from onnx import helper

from conformance.random_graphs.builder import FLOAT, MAKERS, Error, fixed, is_fixed, maker, require
from conformance.random_graphs.graph import RUNS, Value


def _branch(g, x):
    """A subgraph that makes a tensor of the type and rank of `x`, of any sizes, and that tensor."""
    nodes, pool, result = g.nodes, list(g.pool), x
    makers = [make for make, (weight, keeps_type) in MAKERS.items() for _ in range(weight * keeps_type)]
    g.nodes = []
    for _ in range(g.between(2, 4)):
        if g.attempt(g.choice(*makers), result) and (g.pool[-1].dtype, g.pool[-1].rank) == (x.dtype, x.rank):
            result = g.pool[-1]
    result = g.add("Identity", [x]) if result is x else result
    body = helper.make_graph(g.nodes, g.name("branch"), [], [result.info([None] * x.rank)])
    g.nodes, g.pool = nodes, pool
    return body, result


@maker(3, keeps_type=True)
def if_(g):
    x = g.pick()
    if x.rank and g.chance():
        size = g.add("Gather", [g.add("Shape", [x]), g.constant(g.axis(x.rank))])
        condition = g.add("Greater", [size, g.constant(min(map(int, size.arrays)))])
    else:
        first = g.chance()
        condition = g.given(lambda run: first ^ run, bool)
    (then_branch, then), (else_branch, otherwise) = _branch(g, x), _branch(g, x)
    taken = [then if condition.arrays[run] else otherwise for run in RUNS]
    result = Value(g.name("t"), [taken[run].arrays[run] for run in RUNS])
    if noisy := then.noisy or otherwise.noisy:
        result.noisy = [
            taken[run].noisy[run] if taken[run].noisy else [result.arrays[run]] * len(noisy[0]) for run in RUNS
        ]
    node = helper.make_node("If", [condition.name], [result.name], then_branch=then_branch, else_branch=else_branch)
    g.append(node, [result])


def _body(g, inputs, outputs, text):
    """Its values get names of their own, by way of `$`."""
    return onnx.parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {text} }}".replace("$", g.name("b") + "_"))


def _type(value, rank):
    return value.dtype.name.replace("float32", "float").replace("float64", "double") + (
        f"[{','.join('?' * rank)}]" if rank else ""
    )


@maker(3)
def loop(g):
    """No step magnifies an error, so that of the whole loop is that of a sum."""
    x = g.pick(FLOAT, (0, 3), where=lambda value: value.dtype != np.float16)
    other = g.operand(g.broadcastable(x.dims, both_ways=False), x.dtype).name
    grows, stacks, stops = x.rank and g.chance(0.25), g.chance(), g.chance(0.4)
    number = f"$n = Cast<to={helper.np_dtype_to_tensor_dtype(x.dtype)}>($i)"
    steps = (
        f"$s = Add($x, {other}) $y = Tanh($s)",
        f"$s = Neg($x) $y = Max($s, {other})",
        f"{number} $y = Sub($n, $x)",
    )
    step = f"$s = Tanh({x.name}) $y = Concat<axis={g.axis(x.rank)}>($x, $s)" if grows else g.choice(*steps)
    stacks = stacks and not grows
    going = f"$go = Less($i, {g.constant(g.between(0, 3)).name})" if stops else "$go = Identity($on)"
    kind = _type(x, x.rank)
    body = _body(
        g,
        f"int64 $i, bool $on, {kind} $x",
        f"bool $go, {kind} $y" + f", {kind} $z" * stacks,
        f"{step} {going}" + " $z = Abs($y)" * stacks,
    )
    counts = [g.between(stacks, 4) for _ in RUNS]  # what no iteration stacked has no defined shape
    count = None if stops and g.chance() else g.given(lambda run: counts[run]) if g.chance() else g.constant(counts[0])
    start = g.constant(True, bool) if stops or g.chance() else None
    g.add("Loop", [count, start, x], Error.SUM, results=1 + stacks, body=body)


@maker()
def scan(g):
    x = g.pick(FLOAT, (1, 3), least=1, where=lambda value: value.dtype != np.float16)
    axis, kind = g.axis(x.rank), _type(x, x.rank - 1)
    state = g.operand([dim for index, dim in enumerate(x.dims) if index != axis % x.rank], x.dtype)
    body = _body(g, f"{kind} $s, {kind} $x", f"{kind} $t, {kind} $y", "$y = Add($s, $x) $t = Tanh($y)")
    attributes = g.some(
        scan_input_directions=([1],), scan_output_directions=([1],), scan_output_axes=([g.axis(x.rank)],)
    )
    g.add("Scan", [state, x], Error.SUM, results=2, body=body, num_scan_inputs=1, scan_input_axes=[axis], **attributes)


@maker(3)
def recurrent(g):
    op, gates, functions = g.choice(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    x = g.pick(FLOAT, (3, 3), least=1, where=lambda value: value.dtype == np.float32 and is_fixed(value.dims[2]))
    hidden, attributes = g.between(1, 4), g.some(direction=("forward", "reverse", "bidirectional"))
    ways = 1 + (attributes.get("direction") == "bidirectional")

    def weight(*sizes):
        return g.fresh(fixed(ways, *sizes), x.dtype, lambda shape: g.numpy.standard_normal(shape) / 3, stored=0.9)

    def state():
        return g.operand([*fixed(ways), x.dims[1], *fixed(hidden)], x.dtype) if g.chance() else None

    lengths = g.fresh([x.dims[1]], "int32", lambda shape: g.numpy.integers(1, min(x.dims[0]) + 1, shape))
    inputs = [x, weight(gates * hidden, x.dims[2][0]), weight(gates * hidden, hidden)]
    inputs += [weight(2 * gates * hidden) if g.chance() else None, lengths if g.chance(0.25) else None, state()]
    if op == "LSTM":
        inputs += [state(), weight(3 * hidden) if g.chance(0.25) else None]
    if op == "GRU":
        attributes |= g.some(linear_before_reset=(0, 1))
    if g.chance(0.3):
        names = [g.choice("Sigmoid", "Tanh", "Softsign", "HardSigmoid") for _ in range(functions)]
        attributes["activations"] = names * ways
        if hard := names.count("HardSigmoid") * ways:
            require(op != "RNN" or ways == 1)
            attributes |= {"activation_alpha": [0.3] * hard, "activation_beta": [0.4] * hard}
    g.add(op, inputs, Error.SUM, results=g.between(1, 2 + (op == "LSTM")), hidden_size=hidden, **attributes)
