"""The typed views of ONNX's ops."""

import inspect

import numpy as np
import onnx
import pytest

import pyqpipe
from models import Net
from pyqpipe.loading.onnx_input.opset import OPSET
from qpipe_dialect.context import ir_context
from qpipe_passes import onnx_ops
from qpipe_passes.graph import before, only_user, producer, rebuild
from qpipe_passes.onnx_views import PREFIX, Attribute, Operand, OptionalOperand

VIEWS = [
    view
    for _, view in inspect.getmembers(onnx_ops, inspect.isclass)
    if issubclass(view, onnx_ops.OnnxOp) and not view.__subclasses__()
]


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.__name__)
def test_fields_agree_with_the_schema(view):
    schema = onnx.defs.get_schema(view.__name__, OPSET)
    for name, field in inspect.getmembers_static(view):
        if isinstance(field, Attribute):
            formal = schema.attributes.get(field.name.removeprefix(PREFIX))
            assert formal or name in vars(onnx_ops.Contraction), name
            if formal and formal.default_value.type:
                default = onnx.helper.get_attribute_value(formal.default_value)
                assert field.default == (default.decode() if isinstance(default, bytes) else pytest.approx(default))
        elif isinstance(field, Operand | OptionalOperand) and field.index < len(schema.inputs):
            is_optional = schema.inputs[field.index].option == schema.FormalParameterOption.Optional
            assert is_optional == isinstance(field, OptionalOperand) or name == "input", name


@ir_context()
def test_every_way_to_an_op_gives_its_class():
    net = Net()
    x = net.Conv(net.input("x", [1, 4, 5, 5]), net.weight(4, 2, 3, 3), group=2)
    program = pyqpipe.load(net.model(net.Sin(net.Clip(x, "", np.float32(0.5))))).program
    sine = producer(program.terminator.operands[0])
    clip = producer(sine.input)
    conv = producer(clip.input)
    assert (type(sine), sine.op_type, sine.onnx_attributes) == (onnx_ops.OnnxOp, "Sin", {})
    assert isinstance(clip, onnx_ops.Clamp) and clip.low is None and program.scalar(clip.high) == 0.5
    assert (conv.group, conv.bias, conv.auto_pad) == (2, None, "NOTSET")
    assert {type(op) for op in (conv, *program.ops(), *program.all_ops()) if op == conv} == {onnx_ops.Conv}
    assert type(only_user(conv.result)) is onnx_ops.Clip
    with before(conv):
        copy = rebuild(conv, conv.operands, [conv.result.type])
    copy.strides = (2, 1)
    assert copy.onnx_attributes["strides"] == (2, 1) and "strides = [2 : si64, 1 : si64]" in str(copy)
