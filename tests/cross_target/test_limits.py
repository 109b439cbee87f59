"""A model past a limit of Vulkan is split, or refused by name. lavapipe itself forgives most of these."""

import itertools

import numpy as np
import pytest

import pyqpipe
from checkpoints import config_of, write_checkpoint
from devices import need
from models import Net, run_onnx
from pyqpipe.compiler import vulkan
from pyqpipe.compiler.mending.phases import inside
from pyqpipe.session.drivers import VULKAN
from pyqpipe.session.drivers.vulkan import LEAST_BOUND
from vulkan_checks import assert_valid_spirv


@pytest.fixture(autouse=True)
def device():
    need("vulkan:generic")


def started(model, target="vulkan:generic"):
    compiled = pyqpipe.compile(model, target)
    assert_valid_spirv(compiled)
    return pyqpipe.Session(compiled)


def assert_right(session, model, inputs):
    actual = session.run(inputs)
    for name, expected in run_onnx(model, inputs).items():
        np.testing.assert_allclose(actual[name], expected, 1e-5, 1e-5, err_msg=name, strict=True)


def test_empty_tensors_long_loops_and_large_buffers(monkeypatch):
    net = Net()
    x = net.input("x", ["rows", "length"])
    model = net.model(net.CumSum(x, np.int32(1), name="scan"), net.ReduceSum(x, [1]))
    session = started(model)
    for shape in (0, 3), (2, 0), (1, 60000):
        assert_right(session, model, {"x": np.ones(shape, np.float32)})
    if VULKAN.is_software:
        with pytest.raises(pyqpipe.Error, match=r"node '(scan|reducesum1)' takes more than 65,535 turns"):
            session.run({"x": np.ones((1, 70000), np.float32)})
    assert_right(session, model, {"x": np.ones((2, 5), np.float32)})

    assert session._opened.device.binding_limit >= LEAST_BOUND
    monkeypatch.setattr(session._opened.device, "binding_limit", 4000)
    small = pyqpipe.Session(session._model)
    with pytest.raises(pyqpipe.Error, match=r"node '\w+' needs a larger buffer .* maxStorageBufferRange"):
        small.run({"x": np.ones((1, 1001), np.float32)})
    assert_right(small, model, {"x": np.ones((2, 5), np.float32)})


@pytest.mark.long
def test_a_long_sum_of_fixed_size_is_right_or_refused():
    net, x = Net(), np.ones((2, 600000), np.float32)
    model = net.model(net.ReduceSum(net.input("x", x.shape), [1], name="long"))
    try:
        assert_right(started(model), model, {"x": x})
    except pyqpipe.Error as error:
        assert "node 'long' takes more than 65,535 turns" in str(error)


@pytest.mark.long
def test_more_workgroups_than_one_axis_has():
    net = Net()
    rows = net.LayerNormalization(net.input("x", ["rows", 4]), net.weight(4), net.weight(4))
    model = net.model(rows, net.Neg(net.input("y", [66000 * 256])))
    rng = np.random.default_rng(0)
    x = np.arange(4, dtype=np.float32) + rng.random((4 * 65535 + 9, 4), np.float32)
    assert_right(started(model), model, {"x": x, "y": rng.random(66000 * 256, np.float32)})


@pytest.mark.long
def test_more_sizes_than_push_constants_hold(monkeypatch):
    net, found, mend = Net(), {}, vulkan.mend_shaders
    monkeypatch.setattr(vulkan, "mend_shaders", lambda *given, **more: found.update(mend(*given, **more)) or found)
    source = net.input("x", [f"x{axis}" for axis in range(6)])
    model = net.model(
        net.GatherElements(source, net.input("at", [f"at{axis}" for axis in range(6)], np.int32), axis=2),
        net.ScatterElements(source, "at", net.input("new", [f"new{axis}" for axis in range(6)]), axis=2),
    )
    rng, session = np.random.default_rng(0), started(model)
    assert any(each.spills for each in found.values())
    x, new = rng.random((2, 3, 4, 2, 3, 2), np.float32), rng.random((2, 2, 1, 2, 3, 1), np.float32)
    assert_right(session, model, {"x": x, "at": rng.integers(0, 4, new.shape, np.int32), "new": new})


@pytest.mark.long
def test_weights_are_bound_in_pieces_and_one_too_large_is_named():
    def tables(*rows):
        net = Net()
        ids = net.input("ids", [2], np.int32)
        made = (np.arange(count * 1024, dtype=np.float32).reshape(count, 1024) + count for count in rows)
        return net.model(*(net.Gather(table, ids, name=f"table{len(table)}") for table in made))

    inputs = {"ids": np.int32([5, 16999])}
    assert_right(started(model := tables(17000, 17001)), model, inputs)
    compiled = pyqpipe.compile(tables(33000), "vulkan:generic")
    assert any("'table33000' binds a buffer of 135,168,000 bytes" in notice for notice in compiled.notices)
    if (session := pyqpipe.Session(compiled))._opened.device.binding_limit == LEAST_BOUND:
        with pytest.raises(pyqpipe.Error, match="'table33000' needs a larger buffer"):
            session.run(inputs)


def test_the_host_waits_around_each_allocation(monkeypatch):
    mend, waits = vulkan.mend_launches, []

    def watched(module, *arguments):
        notices = mend(module, *arguments)
        for function in inside(module.operation, "util.func"):
            for first, second in itertools.pairwise(op for block in function.regions[0] for op in block):
                if second.name == "hal.device.queue.alloca":
                    waits.append((first.name, first.operands[0] == second.operands[2]))
                if first.name == "hal.device.queue.dealloca":
                    waits.append((second.name, second.operands[0] == first.operands[3]))
        return notices

    monkeypatch.setattr(vulkan, "mend_launches", watched)
    net = Net()
    model = net.model(net.Softmax(net.CumSum(net.input("x", [4, 8]), np.int32(1))))
    assert_right(started(model), model, {"x": np.ones((4, 8), np.float32)})
    assert len(waits) >= 3 and set(waits) == {("util.call", True)}


@pytest.mark.long
def test_a_call_with_many_allocations_keeps_the_device(tmp_path):
    write_checkpoint(tmp_path, config_of("qwen3", vocab_size=6000))
    generator = pyqpipe.Generator(pyqpipe.compile(pyqpipe.load(tmp_path), "vulkan", cache="int8"), context=300)
    first = generator.feed(ids := np.arange(100))
    for _ in range(30):
        generator.reset()
        np.testing.assert_array_equal(generator.feed(ids), first)
