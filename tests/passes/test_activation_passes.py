"""The passes that plan, rewrite, fuse and lay out activations.

A case builds a small graph. All cases together are one model, which is compiled once and compared with ONNX Runtime on
the unfused export. The `.mlir` files check the IR that each pass leaves.
"""

import numpy as np
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.calibration.probe import returning
from qpipe_dialect.context import ir_context
from quantized import computing_ops, quantize, rounded, simulated, w8a8

CASES = {}
OVERRIDES = [
    {"name": "dynamic*", "activations": {"scales": "dynamic"}},
    {"name": "product*", "activations": {"products": True}},
    {"name": "symmetric*", "activations": {"symmetric": True}},
    {"name": "blocks*", "weights": {"granularity": "block", "block_size": 8}},
    {"name": "uneven*", "weights": {"symmetric": False}},
    {"name": "float*", "weights": "none", "activations": "none"},
]
OPS = {  # what each case comes to, after all stages; T is a Transpose
    "residual_block": "Q T conv conv conv T",
    "shortcut_from_a_pool": "Q T conv max_pool conv conv T",
    "two_convolutions_meet": "Q T conv conv conv T",
    "shortcut_from_an_input": "Q T T conv T",
    "sum_of_shared_results": "Q T conv conv elementwise conv T conv T conv T",
    "activations": "Q T conv conv conv conv conv conv T",
    "symmetric_codes_keep_the_relu": "Q T conv conv T",
    "users_that_want_other_codes": "Q T conv elementwise conv T conv T",
    "concat_of_results": "Q T conv conv Concat conv T",
    "concat_of_an_output_a_constant_and_an_input": "Q T conv T conv T Q T Q Concat T conv T",
    "data_movers": "Q matmul Reshape T Flatten Slice matmul",
    "quantize_rises_above_movers": "Q Q Concat T matmul",
    "split_resize_and_pad": "Q T conv Split Resize conv T Pad conv T",
    "averages": "Q T conv conv conv conv T Flatten matmul",
    "average_of_a_varying_count": "Q T conv T AveragePool Q T conv T",
    "mean_in_float": "Q T conv Exp Sub ReduceMean",
    "transposed_upsampling": "Q T conv Shape Mul Concat Reshape T Shape Mul Concat Reshape T",
    "transposed_overlapping": "Q T conv Reshape T Reshape Slice T",
    "transposed_grouped_and_dilated": "Q T conv Reshape T Reshape Slice T",
    "transposed_with_gaps": "dynamic_quantize T conv Reshape T",
    "transposed_in_float": "T conv Reshape T Reshape Slice T",
    "gemms": "Q T matmul Expand matmul Q Unsqueeze matmul Squeeze",
    "attention_in_float": "Q matmul Reshape matmul Reshape matmul Reshape attention Reshape matmul",
    "attention_on_codes": (
        "Q matmul Reshape T matmul Reshape T matmul Reshape T"
        " batch_matmul Div Add Softmax Q batch_matmul T Reshape matmul"
    ),
    "embedding_and_layer_norm": "gather layer_norm matmul",
    "run_time_scales_of_rows": "dynamic_quantize matmul matmul",
    "run_time_scales_of_samples": "dynamic_quantize T conv dynamic_quantize conv T",
    "run_time_scale_of_a_transposed_input": "dynamic_quantize T matmul",
    "weights_in_blocks": "Q DQ matmul",
    "imported_pair_before_the_add": "Q T conv DQ T",
    "imported_elementwise_regions": "Q elementwise T T elementwise DQ T",
    "imported_dequantize_sinks": "Q Q T batch_matmul",
}


def case(build):
    CASES[build.__name__] = build
    return build


def image(net, channels=8, size=6, batch=2):
    return net.input(f"x{len(net.inputs)}", [batch, channels, size, size])


def rows(net, *shape):
    return net.input(f"x{len(net.inputs)}", shape)


def conv(net, x, inputs=8, outputs=8, size=1, kind="conv"):
    weight, bias = net.weight(outputs, inputs, size, size), net.weight(outputs)
    return net.Conv(x, weight, bias, pads=[size // 2] * 4, name=f"{kind}{len(net.nodes)}")


def dense(net, x, inputs=16, outputs=16, kind="dense"):
    return net.MatMul(x, net.weight(inputs, outputs), name=f"{kind}{len(net.nodes)}")


def coded_weight(net, *shape):
    codes = net.constant(net.rng.integers(-127, 128, shape), np.int8)
    return net.DequantizeLinear(codes, np.full(shape[0], 0.004, np.float32), np.zeros(shape[0], np.int8), axis=0)


@case
def residual_block(net):
    first = net.Relu(conv(net, image(net)))
    return conv(net, net.Relu(net.Add(first, conv(net, first, size=3))))


@case
def shortcut_from_a_pool(net):
    pool = net.MaxPool(net.Relu(conv(net, image(net))), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    return conv(net, net.Relu(net.Add(conv(net, pool), pool)))


@case
def two_convolutions_meet(net):
    x = image(net, batch="batch")
    return conv(net, net.Add(conv(net, x), conv(net, x, size=3)))


@case
def shortcut_from_an_input(net):
    x = image(net)
    return net.Relu(net.Add(x, conv(net, x)))


@case
def sum_of_shared_results(net):
    x = image(net)
    left, right = conv(net, x), conv(net, x)
    return [conv(net, each) for each in (left, right, net.Relu(net.Add(left, right)))]


@case
def activations(net):
    x = conv(net, image(net))
    x = net.Clip(conv(net, net.Mul(x, net.Sigmoid(x))), -0.5, -0.1)
    x = net.HardSwish(conv(net, net.LeakyRelu(conv(net, x), alpha=0.25)))
    return net.Tanh(conv(net, net.Gelu(conv(net, x))))


@case
def symmetric_codes_keep_the_relu(net):
    return conv(net, net.Relu(conv(net, image(net), kind="symmetric")), kind="symmetric")


@case
def users_that_want_other_codes(net):
    x = conv(net, image(net))
    return [conv(net, x), conv(net, x, kind="symmetric")]


@case
def concat_of_results(net):
    x = image(net)
    return conv(net, net.Concat(net.Relu(conv(net, x)), conv(net, x), axis=1), 16)


@case
def concat_of_an_output_a_constant_and_an_input(net):
    x = image(net)
    output = conv(net, x)
    return [output, conv(net, net.Concat(output, net.weight(2, 8, 6, 6), x, conv(net, x), axis=1), 32)]


@case
def data_movers(net):
    x = net.Transpose(net.Reshape(dense(net, rows(net, 4, 16)), [4, 4, 4]), perm=[2, 0, 1])
    return dense(net, net.Slice(net.Flatten(x), [1], [3], [0]))


@case
def quantize_rises_above_movers(net):
    return dense(net, net.Transpose(net.Concat(rows(net, 8, 4), rows(net, 8, 4), axis=0), perm=[1, 0]))


@case
def split_resize_and_pad(net):
    left, right = net.Split(conv(net, image(net)), [4, 4], axis=1, outputs=2)
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    larger = net.Resize(left, "", np.array([1, 1, 2, 2], np.float32), **nearest)
    return [conv(net, larger, 4), conv(net, net.Pad(right, [0, 1, 0, 0, 0, 3, 0, 0]))]


@case
def averages(net):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "count_include_pad": 1}
    x = net.GlobalAveragePool(net.Relu(conv(net, net.AveragePool(conv(net, image(net)), **window))))
    return net.Gemm(net.Flatten(x), net.weight(5, 8), net.weight(5), transB=1)


@case
def average_of_a_varying_count(net):
    return conv(net, net.AveragePool(conv(net, image(net)), kernel_shape=[3, 3], pads=[1] * 4))


@case
def mean_in_float(net):
    x = net.Sub(net.Exp(conv(net, image(net))), net.weight(8, 6, 1))
    return net.ReduceMean(x, [2, 3], keepdims=0)


def transposed_case(name, size=(2, 2), inputs=4, outputs=6, group=1, kind="up", batch=2, **window):
    def build(net):
        x = rows(net, batch, inputs, *(5, 4, 3)[: len(size)])
        weight, bias = net.weight(inputs, outputs // group, *size), net.weight(outputs)
        return net.Relu(net.ConvTranspose(x, weight, bias, group=group, name=f"{kind}{len(net.nodes)}", **window))

    CASES[f"transposed_{name}"] = build


transposed_case("upsampling", strides=[2, 2], batch="batch")
transposed_case("overlapping", (4, 3), strides=[2, 2], pads=[1, 1, 1, 0], output_padding=[0, 1], kind="uneven")
transposed_case("grouped_and_dilated", (3, 2), group=2, strides=[3, 1], dilations=[2, 2], pads=[2, 0, 3, 1])
transposed_case("with_gaps", (1,), strides=[3], output_padding=[2], kind="dynamic")
transposed_case("in_float", (3, 3), strides=[2, 1], kind="float")


@case
def gemms(net):
    x = net.Gemm(rows(net, 16, 3), net.weight(8, 16), net.weight(8), alpha=0.5, beta=2.0, transA=1, transB=1)
    return [net.Gemm(x, net.weight(8, 4), rows(net, 3, 1)), dense(net, rows(net, 16))]


def attention(net, kind):
    x = rows(net, 2, 5, 16)
    query, key, value = (
        net.Transpose(net.Reshape(dense(net, x), [2, 5, 2, 8]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.Add(net.Div(net.MatMul(query, key, name=f"{kind}{len(net.nodes)}"), 8**0.5), rows(net, 2, 1, 1, 5))
    mixed = net.MatMul(net.Softmax(scores), value, name=f"{kind}{len(net.nodes)}")
    return dense(net, net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 5, 16]))


@case
def attention_in_float(net):
    return attention(net, "scores")


@case
def attention_on_codes(net):
    return attention(net, "product")


@case
def embedding_and_layer_norm(net):
    tokens = net.Gather(net.weight(2, 16), net.input(f"x{len(net.inputs)}", [3, 4], np.int64))
    normal = net.LayerNormalization(tokens, net.weight(16))
    return net.Add(dense(net, normal), normal)


@case
def run_time_scales_of_rows(net):
    x = rows(net, "batch", 3, 16)
    return [net.Gelu(dense(net, x, kind="dynamic")), dense(net, x, kind="dynamic")]


@case
def run_time_scales_of_samples(net):
    return conv(net, net.Relu(conv(net, image(net), size=3, kind="dynamic")), kind="dynamic")


@case
def run_time_scale_of_a_transposed_input(net):
    return net.Gemm(rows(net, 16, 3), net.weight(16, 8), transA=1, name=f"dynamic{len(net.nodes)}")


@case
def weights_in_blocks(net):
    return dense(net, rows(net, 3, 16), kind="blocks")


@case
def imported_pair_before_the_add(net):
    x = rounded(net, image(net), 0.03)
    result = rounded(net, net.Conv(x, coded_weight(net, 8, 8, 1, 1)), 0.03, 128, np.uint8)
    return rounded(net, net.Add(result, x), 0.05)


@case
def imported_elementwise_regions(net):
    x = rounded(net, image(net), 0.03)
    gate = rounded(net, net.Sigmoid(x), 1 / 255, 0, np.uint8)
    return rounded(net, net.Add(net.Mul(x, gate), net.weight(8, 1, 1)), 0.04)


@case
def imported_dequantize_sinks(net):
    left, right = (rounded(net, rows(net, 2, 4, 8), 0.03) for _ in range(2))
    return net.MatMul(left, net.Transpose(right, perm=[0, 2, 1]))


def build(*names):
    net, outputs = Net(), {}
    for name in names:
        result = CASES[name](net)
        outputs[name] = [result] if isinstance(result, str) else result
    return net.model(*(output for each in outputs.values() for output in each)), outputs


@pytest.fixture(scope="module")
def quantized():
    proto, outputs = build(*CASES)
    samples = random_inputs(proto, 2, batch=3)
    return proto, outputs, samples[0], quantize(proto, w8a8(overrides=OVERRIDES), samples)


@pytest.fixture(scope="module")
def results(quantized):
    proto, outputs, sample, model = quantized
    compiled = pyqpipe.Session(pyqpipe.compile(model)).run(sample)
    return outputs, run_onnx(proto, sample), simulated(model, sample), compiled


@pytest.fixture(scope="module")
def laid_out(quantized):
    return pyqpipe.run_passes(quantized[3], "fuse,layout")


@pytest.mark.parametrize("name", CASES)
def test_fusion_takes_in_what_the_plan_meant_it_to(quantized, laid_out, name):
    with ir_context():
        case_alone = pyqpipe.Model(returning(laid_out.program, quantized[1][name]))
    assert computing_ops(case_alone).replace("qpipe.", "").replace("Transpose", "T") == OPS[name]


@pytest.mark.parametrize("name", CASES)
def test_numbers(results, name):
    outputs, original, simulation, compiled = results
    for output in outputs[name]:
        assert snr(simulation[output], original[output]) > 25
        assert snr(compiled[output], simulation[output]) > 55  # room for a tie, and far above any rounding's noise
