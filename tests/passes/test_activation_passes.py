"""The passes that plan, rewrite, fuse and lay out activations.

A case builds a small graph. Its docstring holds FileCheck lines for the IR after each stage: PLAN, REWRITE, FUSE and
LAYOUT. All cases together are one model, which is compiled once and compared with ONNX Runtime on the unfused export.
"""

import numpy as np
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from quantized import file_check, quantize, rounded, simulated, w8a8

CASES = {}
OVERRIDES = [
    {"name": "dynamic*", "activations": {"scales": "dynamic"}},
    {"name": "product*", "activations": {"products": True}},
    {"name": "symmetric*", "activations": {"symmetric": True}},
    {"name": "blocks*", "weights": {"granularity": "block", "block_size": 8}},
    {"name": "uneven*", "weights": {"symmetric": False}},
    {"name": "float*", "weights": "none", "activations": "none"},
]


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
    """
    PLAN: "onnx.Relu"{{.*}}qpipe.result = "[[SHORTCUT:[^"]+]]"
    PLAN: "onnx.Conv"{{.*}}qpipe.covered_by = "[[END:[^"]+]]"{{.*}}qpipe.operands = ["[[SHORTCUT]]", unit, unit]
    PLAN-NEXT: "onnx.Add"{{.*}}qpipe.covered_by = "[[END]]"
    PLAN-NEXT: "onnx.Relu"{{.*}}qpipe.result = "[[END]]"
    REWRITE: "onnx.Add"
    REWRITE-NEXT: "onnx.Relu"
    REWRITE-NEXT: "qpipe.quantize"
    REWRITE-NEXT: "qpipe.dequantize"
    REWRITE-NOT: quantize"(
    REWRITE: "onnx.Conv"
    LAYOUT: [[FIRST:%[0-9]+]] = "qpipe.conv"
    LAYOUT-NOT: onnx.
    LAYOUT: "qpipe.conv"([[FIRST]], {{.*}}, [[FIRST]]) {{.*}}"add_residual", [], #qpipe.quant{{[^#]*}}#{{.*}}"quantize"
    LAYOUT-NOT: onnx.
    LAYOUT: "qpipe.conv"
    LAYOUT-NEXT: "onnx.Transpose"
    LAYOUT-NEXT: return
    """
    first = net.Relu(conv(net, image(net)))
    return conv(net, net.Relu(net.Add(first, conv(net, first, size=3))))


@case
def shortcut_from_a_pool(net):
    """
    LAYOUT: [[POOL:%[0-9]+]] = "qpipe.max_pool"{{.*}}-> !torch.vtensor<[2,3,3,8],ui8>
    LAYOUT-NOT: onnx.Add
    LAYOUT: "qpipe.conv"([[POOL]], {{.*}}, [[POOL]]) {{.*}}"add_residual"
    LAYOUT-NOT: onnx.Add
    """
    pool = net.MaxPool(net.Relu(conv(net, image(net))), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    return conv(net, net.Relu(net.Add(conv(net, pool), pool)))


@case
def two_convolutions_meet(net):
    """
    FUSE-COUNT-1: "add_residual"
    FUSE-NOT: add_residual
    FUSE-NOT: onnx.Add
    """
    x = image(net, batch="batch")
    return conv(net, net.Add(conv(net, x), conv(net, x, size=3)))


@case
def shortcut_from_an_input(net):
    """
    FUSE: "qpipe.conv"{{.*}}"add_residual", [], unit>, #qpipe.step<"relu"
    """
    x = image(net)
    return net.Relu(net.Add(x, conv(net, x)))


@case
def sum_of_shared_results(net):
    """
    LAYOUT: "qpipe.elementwise"{{.*}}"add_residual", [], #qpipe.quant{{.*}}-> !torch.vtensor<[2,6,6,8],ui8>
    LAYOUT-NOT: dequantize"(
    """
    x = image(net)
    left, right = conv(net, x), conv(net, x)
    return [conv(net, each) for each in (left, right, net.Relu(net.Add(left, right)))]


@case
def activations(net):
    """
    FUSE: "silu"
    FUSE: "clip", [-5.0
    FUSE: "leaky_relu", [2.5
    FUSE: "hard_swish"
    FUSE: "gelu"
    FUSE: "tanh"
    """
    x = conv(net, image(net))
    x = net.Clip(conv(net, net.Mul(x, net.Sigmoid(x))), -0.5, -0.1)
    x = net.HardSwish(conv(net, net.LeakyRelu(conv(net, x), alpha=0.25)))
    return net.Tanh(conv(net, net.Gelu(conv(net, x))))


@case
def symmetric_codes_keep_the_relu(net):
    """
    FUSE: "relu", [], unit>, #qpipe.step<"quantize", [], #qpipe.quant<"int8"
    """
    return conv(net, net.Relu(conv(net, image(net), kind="symmetric")), kind="symmetric")


@case
def users_that_want_other_codes(net):
    """
    FUSE: "qpipe.elementwise"{{.*}}epilogue = [#qpipe.step<"quantize"
    """
    x = conv(net, image(net))
    return [conv(net, x), conv(net, x, kind="symmetric")]


@case
def concat_of_results(net):
    """
    PLAN: "onnx.Relu"{{.*}}qpipe.result = "[[GROUP:[^"]+]]"
    PLAN: "onnx.Conv"{{.*}}qpipe.result = "[[GROUP]]"
    PLAN: "onnx.Concat"{{.*}}qpipe.operands = ["[[GROUP]]", "[[GROUP]]"], qpipe.result = "[[GROUP]]"
    LAYOUT: [[A:%[0-9]+]] = "qpipe.conv"
    LAYOUT: [[B:%[0-9]+]] = "qpipe.conv"
    LAYOUT-NEXT: "onnx.Concat"([[A]], [[B]]) {{.*}}axis = 3{{.*}}-> !torch.vtensor<[2,6,6,16],ui8>
    LAYOUT-NOT: "qpipe.quantize"
    """
    x = image(net)
    return conv(net, net.Concat(net.Relu(conv(net, x)), conv(net, x), axis=1), 16)


@case
def concat_of_an_output_a_constant_and_an_input(net):
    """
    FUSE: "onnx.Concat"{{.*}}-> !torch.vtensor<[2,32,6,6],ui8>
    """
    x = image(net)
    output = conv(net, x)
    return [output, conv(net, net.Concat(output, net.weight(2, 8, 6, 6), x, conv(net, x), axis=1), 32)]


@case
def data_movers(net):
    """
    PLAN: "onnx.MatMul"{{.*}}qpipe.result = "[[GROUP:[^"]+]]"
    PLAN: "onnx.Transpose"{{.*}}qpipe.covered_by = "[[GROUP]]"{{.*}}qpipe.result = "[[GROUP]]"
    FUSE: "qpipe.matmul"{{.*}}"quantize"
    FUSE-NOT: f32>{{$}}
    FUSE: [[SLICE:%[0-9]+]] = torch.operator "onnx.Slice"{{.*}}ui8>
    FUSE: "qpipe.matmul"([[SLICE]],
    """
    x = net.Transpose(net.Reshape(dense(net, rows(net, 4, 16)), [4, 4, 4]), perm=[2, 0, 1])
    return dense(net, net.Slice(net.Flatten(x), [1], [3], [0]))


@case
def quantize_rises_above_movers(net):
    """
    FUSE: "qpipe.quantize"(%arg0)
    FUSE: "qpipe.quantize"(%arg1)
    FUSE: "onnx.Concat"{{.*}}ui8>
    FUSE-NEXT: "onnx.Transpose"{{.*}}ui8>
    """
    return dense(net, net.Transpose(net.Concat(rows(net, 8, 4), rows(net, 8, 4), axis=0), perm=[1, 0]))


@case
def split_resize_and_pad(net):
    """
    LAYOUT: "onnx.Split"{{.*}}axis = 3{{.*}}-> (!torch.vtensor<[2,6,6,4],ui8>
    LAYOUT: "onnx.Resize"{{.*}}-> !torch.vtensor<[2,4,12,12],ui8>
    LAYOUT: "onnx.Pad"{{.*}}-> !torch.vtensor<[2,8,6,6],ui8>
    """
    left, right = net.Split(conv(net, image(net)), [4, 4], axis=1, outputs=2)
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    larger = net.Resize(left, "", np.array([1, 1, 2, 2], np.float32), **nearest)
    return [conv(net, larger, 4), conv(net, net.Pad(right, [0, 1, 0, 0, 0, 3, 0, 0]))]


@case
def averages(net):
    """
    LAYOUT-NOT: Average
    LAYOUT: "qpipe.conv"{{.*}}groups = 8{{.*}}window<[3, 3]{{.*}}-> !torch.vtensor<[2,3,3,8],ui8>
    LAYOUT-NOT: Average
    LAYOUT: "qpipe.conv"{{.*}}groups = 8{{.*}}window<[3, 3]{{.*}}-> !torch.vtensor<[2,1,1,8],ui8>
    """
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "count_include_pad": 1}
    x = net.GlobalAveragePool(net.Relu(conv(net, net.AveragePool(conv(net, image(net)), **window))))
    return net.Gemm(net.Flatten(x), net.weight(5, 8), net.weight(5), transB=1)


@case
def average_of_a_varying_count(net):
    """
    FUSE: "onnx.AveragePool"{{.*}}f32>
    """
    return conv(net, net.AveragePool(conv(net, image(net)), kernel_shape=[3, 3], pads=[1] * 4))


@case
def mean_in_float(net):
    """
    LAYOUT: "qpipe.conv"
    LAYOUT-NOT: onnx.Transpose
    LAYOUT: "onnx.Exp"{{.*}}[2,6,6,8],f32>
    LAYOUT-NOT: onnx.Transpose
    LAYOUT: "onnx.ReduceMean"
    LAYOUT-NEXT: return
    """
    x = net.Sub(net.Exp(conv(net, image(net))), net.weight(8, 6, 1))
    return net.ReduceMean(x, [2, 3], keepdims=0)


def transposed_case(name, size=(2, 2), inputs=4, outputs=6, group=1, kind="up", batch=2, **window):
    def build(net):
        """
        FUSE-NOT: ConvTranspose
        FUSE: "qpipe.conv"{{.*}}"relu"
        FUSE-NOT: ConvTranspose
        """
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
    """
    FUSE: "qpipe.matmul"{{.*}}"mul"{{.*}}"add"
    FUSE: "qpipe.matmul"{{.*}}"add_residual"
    FUSE: "qpipe.matmul"{{.*}}-> !torch.vtensor<[16],f32>
    """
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
    """
    PLAN: "onnx.MatMul"{{.*}}qpipe.skip = "both operands are computed at run time
    REWRITE-COUNT-1: "qpipe.quantize"(%arg0)
    REWRITE-NOT: "qpipe.quantize"(%arg0)
    FUSE: "qpipe.attention"{{.*}}"quantize"{{.*}}tokens_first = [true, true, true, true]
    FUSE-NOT: onnx.Transpose
    """
    return attention(net, "scores")


@case
def attention_on_codes(net):
    """
    FUSE-NOT: qpipe.attention
    FUSE: "qpipe.batch_matmul"{{.*}}-> !torch.vtensor<[2,2,5,5],f32>
    FUSE: "onnx.Softmax"
    FUSE: "qpipe.batch_matmul"{{.*}}-> !torch.vtensor<[2,2,5,8],ui8>
    FUSE-NOT: "qpipe.quantize"
    """
    return attention(net, "product")


@case
def embedding_and_layer_norm(net):
    """
    FUSE: "qpipe.gather"
    FUSE: [[NORM:%[0-9]+]]:2 = "qpipe.layer_norm"
    FUSE: "qpipe.matmul"([[NORM]]#1, {{.*}}, [[NORM]]#0)
    """
    tokens = net.Gather(net.weight(2, 16), net.input(f"x{len(net.inputs)}", [3, 4], np.int64))
    normal = net.LayerNormalization(tokens, net.weight(16))
    return net.Add(dense(net, normal), normal)


@case
def run_time_scales_of_rows(net):
    """
    PLAN: "onnx.MatMul"{{.*}}qpipe.dynamic = 2
    REWRITE: [[Q:%[0-9]+]]:3 = "qpipe.dynamic_quantize"(%arg0){{.*}}!torch.vtensor<[?,3],f32>
    REWRITE-NOT: qpipe.dynamic_quantize
    FUSE: [[Q:%[0-9]+]]:3 = "qpipe.dynamic_quantize"
    FUSE-COUNT-2: "qpipe.matmul"([[Q]]#0, {{.*}}, [[Q]]#1, [[Q]]#2)
    """
    x = rows(net, "batch", 3, 16)
    return [net.Gelu(dense(net, x, kind="dynamic")), dense(net, x, kind="dynamic")]


@case
def run_time_scales_of_samples(net):
    """
    LAYOUT: [[FIRST:%[0-9]+]] = "qpipe.conv"
    LAYOUT-NEXT: "qpipe.dynamic_quantize"([[FIRST]]){{.*}}!torch.vtensor<[2],f32>
    LAYOUT-NOT: onnx.Transpose
    LAYOUT: "qpipe.conv"
    """
    return conv(net, net.Relu(conv(net, image(net), size=3, kind="dynamic")), kind="dynamic")


@case
def run_time_scale_of_a_transposed_input(net):
    """
    FUSE: "qpipe.matmul"{{.*}}!torch.vtensor<[],f32>, !torch.vtensor<[],ui8>)
    """
    return net.Gemm(rows(net, 16, 3), net.weight(16, 8), transA=1, name=f"dynamic{len(net.nodes)}")


@case
def weights_in_blocks(net):
    """
    FUSE: [[ROUNDED:%[0-9]+]] = "qpipe.dequantize"
    FUSE: "qpipe.matmul"([[ROUNDED]]
    """
    return dense(net, rows(net, 3, 16), kind="blocks")


@case
def imported_rounding_before_the_add(net):
    """
    FUSE: "qpipe.conv"{{.*}}"round"{{.*}}"add_residual"{{.*}}"quantize"
    FUSE-NOT: qpipe.elementwise
    """
    x = rounded(net, image(net), 0.03)
    result = rounded(net, net.Conv(x, coded_weight(net, 8, 8, 1, 1)), 0.03, 128, np.uint8)
    return rounded(net, net.Add(result, x), 0.05)


@case
def imported_elementwise_regions(net):
    """
    FUSE: "qpipe.elementwise"{{.*}}"sigmoid"
    FUSE: "qpipe.elementwise"{{.*}}"mul_residual"{{.*}}"add"{{.*}}-> !torch.vtensor<[2,6,6,8],si8>
    """
    x = rounded(net, image(net), 0.03)
    gate = rounded(net, net.Sigmoid(x), 1 / 255, 0, np.uint8)
    return rounded(net, net.Add(net.Mul(x, gate), net.weight(8, 1, 1)), 0.04)


@case
def imported_dequantize_sinks(net):
    """
    FUSE: "onnx.Transpose"{{.*}}si8>
    FUSE: "qpipe.batch_matmul"
    """
    left, right = (rounded(net, rows(net, 2, 4, 8), 0.03) for _ in range(2))
    return net.MatMul(left, net.Transpose(right, perm=[0, 2, 1]))


def build(*names):
    net, outputs = Net(), {}
    for name in names:
        result = CASES[name](net)
        outputs[name] = [result] if isinstance(result, str) else result
    return net.model(*(output for each in outputs.values() for output in each)), outputs


@pytest.mark.parametrize("name", CASES)
def test_structure(name):
    model, checks = quantize(build(name)[0], w8a8(overrides=used_overrides(name)), plan_only=True), CASES[name].__doc__
    assert any(f"{stage}:" in checks or f"{stage}-" in checks for stage in ("FUSE", "LAYOUT"))
    for stage in "PLAN", "REWRITE", "FUSE", "LAYOUT":
        model = model if stage == "PLAN" else pyqpipe.run_passes(model, stage.lower())
        if stage in checks:
            file_check(model, checks, stage)


def used_overrides(*names):
    nodes = [node.name for node in build(*names)[0].graph.node]
    return [each for each in OVERRIDES if any(node.startswith(each["name"][:-1]) for node in nodes)]


@pytest.fixture(scope="module")
def results():
    proto, outputs = build(*CASES)
    samples = random_inputs(proto, 2, batch=3)
    model = quantize(proto, w8a8(overrides=OVERRIDES), samples)
    compiled = pyqpipe.Session(pyqpipe.compile(model)).run(samples[0])
    return outputs, run_onnx(proto, samples[0]), simulated(model, samples[0]), compiled


@pytest.mark.parametrize("name", CASES)
def test_numbers(results, name):
    outputs, original, simulation, compiled = results
    for output in outputs[name]:
        assert snr(simulation[output], original[output]) > 25
        assert snr(compiled[output], simulation[output]) > 55  # room for a tie, and far above any rounding's noise
