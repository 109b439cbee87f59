"""Each op is valid as given here, survives printing, and is refused with the rule that one change breaks."""

import numpy as np
import pytest
from torch_mlir import ir

from qpipe_dialect import ops, weight_ops
from qpipe_dialect.attributes import Qpipe
from qpipe_dialect.context import first_diagnostic, ir_context
from qpipe_dialect.records import Quantization, Step, Window
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH
from single_ops import One, Packed, Type, f16, f32, i8, i64, printed, u8, u16

CODES = Quantization("uint8", 0.5, 3)
TO_CODES = Step("quantize", quantization=CODES)
WINDOW = Window((3,), (2,), (1,), (1,), (0,))
DEEP = MAX_INTEGER_DEPTH + 1


def packed(bits, *shape):
    return Packed(np.zeros(shape, np.uint8), bits)


def channels(*shape):
    rest = [1] * (len(shape) - 1)
    block = [1, *[0] * len(rest)]
    return One(ops.AffineDequantize, codes=i8(*shape), scale=f32(shape[0], *rest), block=block, output=f32(*shape))


VALID = {
    "weight": One(ops.Weight, key="w", bits=4, output=u8(3, 5)),
    "affine": channels(4, 7) | {"scale": f16(4, 3), "zero_point": i8(4, 3), "block": [1, 3], "mask": packed(1, 4, 7)},
    "table": One(
        weight_ops.LutToDense,
        indices=packed(2, 3, 4),
        table=f16(1, 2, 4, 2),
        block=[0, 2],
        vector_axis=0,
        output=f32(5, 4),
    ),
    "sparse": One(weight_ops.SparseToDense, mask=packed(1, 3, 4), values=i8(5), output=i8(3, 4)),
    "cast": One(weight_ops.Cast, input=f16(3), output=f32(3)),
    "quantize": One(ops.Quantize, input=f32(None, 3), quantization=CODES, output=u8(2, 3)),
    "dequantize": One(ops.Dequantize, input=u8(3), quantization=CODES, output=f32(3)),
    "dynamic_quantize": One(ops.DynamicQuantize, input=f32(2, 3), codes=u8(2, 3), scale=f32(2), zero_point=u8(2)),
    "dynamic_dequantize": One(ops.DynamicDequantize, codes=u8(2, 3), scale=f32(), zero_point=u8(), output=f32(2, 3)),
    "round_blocks": One(ops.RoundBlocks, input=f32(None, 40), block=32, output=f32(None, 40)),
    "gather": One(ops.Gather, table=f32(9, 4), indices=i64(2, None), output=f32(2, None, 4)),
    "matmul": One(
        ops.MatMul, input=u8(2, 7), weight=channels(4, 7), transposed=True, quantization=CODES, output=f32(2, 4)
    ),
    "conv": One(ops.Conv, input=f32(1, 8, 6), weight=f32(4, 3, 3), window=WINDOW, groups=2, output=f32(1, 4, 4)),
    "batch_matmul": One(
        ops.BatchMatMul,
        left=u8(5, 2, 3),
        right=u8(5, 3, 4),
        left_quantization=CODES,
        right_quantization=CODES,
        output=f32(5, 2, 4),
    ),
    "elementwise": One(
        ops.Elementwise,
        input=f32(2, 3),
        vectors=[f32(3)],
        residual=u8(2, 3),
        epilogue=[Step("mul"), Step("add_residual", quantization=CODES), TO_CODES],
        output=u8(2, 3),
    ),
    "causal_attention": One(
        ops.CausalAttention,
        query=f32(1, 5, 16),
        key=f32(1, 5, 8),
        value=f32(1, 5, 8),
        rotation=[f32(1, 5, 2), f32(1, 5, 2)],
        positions=Type((1, 5), "int32"),
        cache=i8(None, 2, 2, 8),
        heads=4,
        scale=0.5,
        window=0,
        output=f32(1, 5, 16),
        updated=i8(None, 2, 2, 8),
    ),
    "max_pool": One(ops.MaxPool, input=i8(1, 8, 6), window=WINDOW, output=i8(1, 4, 6)),
    "layer_norm": One(
        ops.LayerNorm,
        input=f32(2, 3),
        scale=f32(3),
        bias=f32(3),
        epsilon=1e-5,
        quantization=CODES,
        output=f32(2, 3),
        codes=u8(2, 3),
    ),
    "attention": One(
        ops.Attention,
        query=f32(1, 5, 2, 4),
        key=f32(1, 2, 6, 4),
        value=f32(1, 2, 6, 3),
        mask=f32(1, 1, 5, 6),
        scale=0.5,
        tokens_first=[True, False, False, True],
        output=f32(1, 5, 2, 3),
    ),
}
RUN_TIME = {"quantization": None, "input_scale": f32(2), "input_zero_point": u8(2)}
BROKEN = {  # for each op, a rule and the change that breaks it
    "round_blocks": [
        ("the block must be positive", {"block": 0}),
        ("the last axis must be fixed", {"input": f32(2, None)}),
    ],
    "weight": [
        ("must have a fixed shape", {"output": u8(None, 5)}),
        ("packed, into 1 to 7 bits", {"bits": 8}),
        ("only bytes are packed", {"output": f32(3, 5)}),
    ],
    "affine": [
        ("the scale must be float16 or float32", {"scale": i8(4, 3)}),
        ("the scale must have shape [4, 3]", {"scale": f16(4, 2)}),
        ("one size of 0 or more for each axis", {"block": [1]}),
        ("one size of 0 or more for each axis", {"block": [1, -3]}),
        ("the zero point must have the type of the codes", {"zero_point": u8(4, 3)}),
        ("the zero point must have shape", {"zero_point": i8(4, 1)}),
        ("a uint8 weight of 1 bit", {"mask": u8(4, 7)}),
        ("the mask must have shape", {"mask": packed(1, 7, 4)}),
        ("the result must be float32", {"output": f16(4, 7)}),
        ("the result must have shape", {"output": f32(7, 4)}),
    ],
    "table": [
        ("vector_axis must be an axis", {"vector_axis": 2}),
        ("the table must be float16 or float32", {"table": i8(1, 2, 4, 2)}),
        ("two more axes", {"table": f16(4, 2)}),
        ("a block must hold whole vectors", {"block": [3, 2]}),
        ("the indices must be a uint8 weight", {"indices": u8(3, 4)}),
        ("the table must have shape [1, 2, 8, 2]", {"indices": packed(3, 3, 4)}),
        ("the indices must have shape [3, 4]", {"indices": packed(2, 5, 4)}),
    ],
    "sparse": [
        ("a uint8 weight of 1 bit", {"mask": packed(2, 3, 4)}),
        ("one axis, and not be empty", {"values": i8(0)}),
        ("the type of the values", {"output": f32(3, 4)}),
    ],
    "cast": [("the input must be float16", {"input": f32(3)}), ("the result must have shape", {"output": f32(4)})],
    "quantize": [
        ("the input must be float32", {"input": f16(2, 3)}),
        ("the result must be uint8, not int8", {"output": i8(2, 3)}),
        ("the result must have shape", {"output": u8(2, 4)}),
        ("8-bit or 16-bit integers", {"quantization": Quantization("int32", 1.0, 0)}),
        *(
            ("positive and finite", {"quantization": Quantization("uint8", bad, 0)})
            for bad in (0.0, -1.0, 1e-40, np.inf, np.nan)
        ),
        ("the zero point must lie in 0..255", {"quantization": Quantization("uint8", 1.0, -1)}),
    ],
    "dequantize": [("the input must be uint8", {"input": i8(3)}), ("the result must be float32", {"output": f16(3)})],
    "dynamic_quantize": [
        ("the codes must have shape", {"codes": u8(2, 4)}),
        ("are uint8", {"codes": i8(2, 3)}),
        ("the scale must have shape [2]", {"scale": f32(3)}),
        ("the zero point must have shape [2]", {"zero_point": u8()}),
    ],
    "dynamic_dequantize": [
        ("the scale must be float32", {"scale": f16()}),
        ("the result must have shape", {"output": f32(6)}),
    ],
    "gather": [
        ("signed integers", {"indices": u8(2, 3)}),
        ("the table must have two axes", {"table": f32(9)}),
        ("the result must have shape", {"output": f32(2, None, 9)}),
    ],
    "matmul": [
        ("the weight must have two axes", {"weight": f32(4, 7, 1)}),
        ("last axis must have length 4", {"transposed": None}),
        ("last axis must have length 7", {"input": u8(2, None)}),
        ("the result must have shape", {"output": f32(3, 4)}),
        ("the input must be float32", {"quantization": None}),
        ("must be a #qpipe.quant", {"quantization": "uint8"}),
        (
            "an integer accumulator takes 8-bit input",
            {"input": u16(2, 7), "quantization": Quantization("uint16", 1.0, 0)},
        ),
        ("a scale per channel", {"weight": VALID["affine"]}),
        ("a scale per channel", {"weight": f32(4, 7)}),
        ("could overflow int32", {"input": u8(2, DEEP), "weight": channels(4, DEEP)}),
        ("comes with its zero point", RUN_TIME | {"input_zero_point": None}),
        ("either fixed or computed", RUN_TIME | {"quantization": CODES}),
        ("the last 1 axes must share one scale", RUN_TIME | {"input_scale": f32(2, 7), "input_zero_point": u8(2, 7)}),
    ],
    "conv": [
        ("must match the window", {"weight": f32(4, 3, 2)}),
        ("groups must divide", {"groups": 3}),
        ("groups must divide", {"groups": 0}),
        ("must have 6 channels, last", {"input": f32(1, 6, 8)}),
        ("the result must have shape [1, 4, 4]", {"output": f32(1, 5, 4)}),
        ("a positive size, stride and dilation", {"window": Window((3,), (0,), (1,), (1,), (0,))}),
        ("paddings of 0 or more", {"window": Window((3,), (2,), (1,), (-1,), (2,))}),
        ("each spatial axis needs paddings", {"window": Window((3,), (2,), (1,), (1, 0), ())}),
    ],
    "batch_matmul": [
        ("each operand must be uint8", {"right": i8(5, 3, 4)}),
        ("matrices of 8-bit codes", {"left": u8(3)}),
        ("the right operand must have shape", {"right": u8(1, 3, 4)}),
        ("could overflow int32", {"left": u8(5, 2, DEEP), "right": u8(5, DEEP, 4)}),
        ("takes 1 vectors, not 0", {"epilogue": [Step("add")]}),
    ],
    "elementwise": [
        ("the input needs an axis", {"input": f32()}),
        ("a step must be one of", {"epilogue": [Step("cosine")]}),
        ("a step must be one of", {"epilogue": ["relu"]}),
        ("clip takes 2 numbers", {"epilogue": [Step("clip", (0.0,))]}),
        ("clip takes 2 numbers", {"epilogue": [Step("clip", ("low", "high"))]}),
        ("only round and quantize steps have", {"epilogue": [Step("relu", quantization=CODES)]}),
        ("only round and quantize steps have", {"epilogue": [Step("round")]}),
        ("only the last step may quantize", {"epilogue": [TO_CODES, Step("relu")]}),
        ("the result must be uint8", {"output": f32(2, 3)}),
        ("takes 1 vectors, not 2", {"vectors": [f32(3), f32(3)]}),
        ("a vector must have shape [3]", {"vectors": [f32(2)]}),
        ("exactly one step that takes it", {"residual": None}),
        ("the residual must be uint8", {"residual": f32(2, 3)}),
        ("the residual must have shape", {"residual": u8(1, 3)}),
    ],
    "causal_attention": [
        ("tensors are [1, token, width]", {"query": f32(2, 5, 16)}),
        ("the heads must form groups", {"key": f32(1, 5, 12)}),
        ("must not be negative", {"window": -1}),
        ("cosines and sines", {"rotation": [f32(1, 5, 2)]}),
        ("a tensor must have shape [1, 5, 8]", {"value": f32(1, 4, 8)}),
        ("a cache has positions and a result", {"positions": None}),
        ("the cache must have shape [None, 2, 2, 4]", {"cache": f16(None, 2, 2, 8)}),
        ("positions are int32", {"positions": i64(1, 5)}),
    ],
    "max_pool": [
        ("channels must be fixed", {"input": i8(1, 8, None)}),
        ("the input's type", {"output": u8(1, 4, 6)}),
        ("the result must have shape", {"output": i8(1, 3, 6)}),
    ],
    "layer_norm": [
        ("the last axis must be fixed", {"input": f32(2, None)}),
        ("the bias must have shape [3]", {"bias": f32(1)}),
        ("the factors must have shape [3]", {"factors": f32(2)}),
        ("need a quantization", {"factors": f32(3), "quantization": None, "codes": None}),
        ("a second with a quantization", {"codes": None}),
        ("the result must be uint8", {"codes": i8(2, 3)}),
    ],
    "attention": [
        ("tokens_first needs an entry", {"tokens_first": [True]}),
        ("the last one fixed", {"value": f32(1, 2, 6, None)}),
        ("tensor 1 must have shape", {"key": f32(1, 2, 6, 5)}),
        ("tensor 3 must have shape", {"output": f32(1, 2, 5, 3)}),
        ("each operand must be float32", {"mask": i64(1, 1, 5, 6)}),
        ("the mask must have shape", {"mask": f32(1, 3, 5, 6)}),
        ("the mask must have four axes", {"mask": f32(1, 1)}),
    ],
}


def test_every_op_is_here():
    assert {one.kind for one in VALID.values()} == set(Qpipe.operations)
    assert BROKEN.keys() == VALID.keys()


@pytest.mark.parametrize("name", VALID)
def test_a_valid_op_survives_printing(name):
    text = printed(VALID[name])
    with ir_context():
        assert str(ir.Module.parse(text)) == text


@pytest.mark.parametrize(("name", "rule", "change"), [(name, *each) for name in BROKEN for each in BROKEN[name]])
def test_a_broken_rule_is_named(name, rule, change):
    with pytest.raises(ir.MLIRError) as error:
        printed(VALID[name] | change)
    assert rule in first_diagnostic(error.value)
    assert VALID[name].kind.OPERATION_NAME in first_diagnostic(error.value)


def test_parsing_verifies_too():
    text = printed(VALID["quantize"]).replace("3 : i64", "300 : i64")
    with ir_context(), pytest.raises(ir.MLIRError, match="the zero point must lie in"):
        ir.Module.parse(text)
