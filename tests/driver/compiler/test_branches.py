"""Sizes that pass through branches and loops, where IREE's host code has been wrong."""

import random

import numpy as np
import pytest

import pyqpipe
from conformance.hard_cases import graph, normal
from conformance.judging import RIGHT, judge
from models import Net
from pyqpipe.compiler import branch_moves
from pyqpipe.compiler.branch_moves import in_safe_order, repairs

# The moves of the first branch read i34 too late. The second parks a value in i90, which nothing else uses.
LISTING = """vm.func @main() {
  %i34:35 = vm.const.i64 1
  vm.cond_br %i5, ^bb2(%i35->%i13, %i104->%i34, %i105->%i35, %R8->%r1, %i34->%i8), ^bb1()
  vm.br ^bb2(%i1->%i90, %i2->%i1, %i90->%i2)
}"""


def after(moves):
    registers = {}
    for source, target in moves:
        registers[target] = registers.get(source, source)
    return registers


def test_only_the_faulty_list_is_reordered():
    ((old, new),) = repairs(LISTING)
    assert after(old)["i8"] == "i104" and after(new) == {target: source for source, target in old}


def test_any_moves_without_a_cycle_come_out_as_if_made_at_once():
    rng = random.Random(0)
    for _ in range(200):
        moves = [(f"i{rng.randrange(target)}", f"i{target}") for target in rng.sample(range(1, 12), 8)]
        assert after(in_safe_order(moves, set())) == {target: source for source, target in moves}
    with pytest.raises(pyqpipe.Error, match="overwrites its own values"):
        in_safe_order([("i1", "i2"), ("i2", "i1")], set())


SCAN = """(float[7, 1] h, float[t, a, b] x, float16[n, c] z) => (float[?, ?] last, float[?, ?, ?] y, float16[n, c] w) {
    last, y = Scan(h, x) <body = step (float[?, ?] s, float[?, ?] row) => (float[?, ?] next, float[?, ?] sum) {
        sum = Add(s, row)
        next = Tanh(sum)
    }, num_scan_inputs = 1, scan_output_axes = [-2]>
    w = Neg(z)
}"""
HALF = """(float[n] x) => (float[?] y, int64[1] third) {
    y = Resize(x, , half)
    size = Shape(x)
    wide = Cast<to = 1>(size)
    part = Div(wide, three)
    third = Cast<to = 7>(part)
}"""


def test_a_stack_gets_its_memory_and_the_host_truncates(monkeypatch):
    """Reordering moves that were right changes nothing, and shows that a mended file still opens."""

    def reordered(listing):
        lists = (branch_moves._MOVE.findall(each) for each in listing.split("^bb"))
        found = [(moves, in_safe_order(moves[::-1], set())) for moves in lists if len(moves) > 2 and is_plain(moves)]
        assert found
        return [*found, *repairs(listing)]

    def is_plain(moves):
        return not branch_moves._read_after_write(moves)

    monkeypatch.setattr(branch_moves, "repairs", reordered)
    monkeypatch.setattr("conformance.judging.isolated", lambda function, *arguments, **_: function(*arguments))
    scan = graph(SCAN, [{"h": normal(7, 1), "x": normal(6, 7, 1), "z": normal(2, 8).astype(np.float16)}])
    half = graph(HALF, [{"x": normal(11)}], {"half": np.float32([0.5]), "three": np.float32(3)})
    scan.name, half.name = "scan", "half"
    assert {each.kind for each in judge([scan, half]).values()} == {RIGHT}


@pytest.mark.long
def test_a_long_chain_of_computed_sizes_compiles():
    """IREE's search for the bounds of a slice has taken a time that is exponential in the chain's length."""
    step = """padded{0} = Pad(x{0}, pads)  folded{0} = Reshape(padded{0}, shape)
              negated{0} = Neg(folded{0})  x{1} = Slice(negated{0}, first, last)"""
    steps = "\n".join(step.format(number, number + 1) for number in range(8))
    text = f"(float[a, b] x0, int64[2] shape, int64[2] first, int64[2] last) => (float[?, ?] x8) {{ {steps} }}"
    lists = {"shape": np.array([-1, 4]), "first": np.array([1, 0]), "last": np.array([-1, 9])}
    chain = graph(text, [{"x0": normal(3, 4)} | lists], {"pads": np.array([1, 0, 1, 0])})
    assert {each.kind for each in judge([chain]).values()} == {RIGHT}


def test_the_listing_leaves_the_weights_out():
    net = Net()
    compiled = pyqpipe.compile(net.model(net.MatMul(net.input("x", [1, 600]), net.weight(600, 600))))
    listing = branch_moves._disassembly(compiled.path)
    assert "vm.call" in listing
    assert len(listing) < compiled.size / 4
