"""bfloat16 and the smaller float types, against ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import pyqpipe
from driver.loading.onnx_input.onnx_cases import build, random, run
from pyqpipe.loading.onnx_input import read_model

bf16 = ml_dtypes.bfloat16
TYPES = ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", TYPES)
def test_a_cast_rounds(name, saturate):
    """At every value of bfloat16, at the tie above each, and on each side of both."""
    dtype = ir.DataType[name]
    bits = np.arange(2**17, dtype=np.uint32) << 15
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    body = f"n = Cast<to = {int(dtype)}, saturate = {saturate}>(x) y = Cast<to = 1>(n)"
    (actual,) = run(ir.to_proto(read_model(build(f"(float[N] x) => (float[] y) {{ {body} }}", 23)).model), {"x": x})
    top = float(ml_dtypes.finfo(dtype.numpy()).max)
    with np.errstate(all="ignore"):
        expected = (np.clip(x, -top, top) if saturate and dtype.bitwidth == 8 else x).astype(dtype.numpy())
    np.testing.assert_array_equal(actual, expected.astype(np.float32))


def test_a_bfloat16_model_takes_and_gives_its_type():
    x, w = random(2, 64).astype(bf16), random(64, 48).astype(bf16)
    model = pyqpipe.load(build("(bfloat16[2, 64] x) => (bfloat16[] y) { p = MatMul(x, w) y = Relu(p) }", w=w))
    assert "bfloat16 are stored and computed in float32" in model.notices[0]
    assert "qpipe.constexpr_affine_dequantize" in str(pyqpipe.compress(model, "w8"))
    actual = pyqpipe.Session(pyqpipe.compile(model), threads=1).run({"x": x})["y"]
    expected = np.maximum(x.astype(np.float64) @ w.astype(np.float64), 0).astype(bf16)
    np.testing.assert_array_equal(actual, expected, strict=True)
