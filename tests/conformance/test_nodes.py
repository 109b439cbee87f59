"""A sample of ONNX's node tests. `make test-nodes` runs them all."""

import pytest

from conformance import node_cases, nodes
from conformance.judging import RIGHT, Verdict

# All have one opset, so that they share a compile.
OPS = ("ArgMax", "Gather", "GatherND", "Gemm", "Hardmax", "Slice", "Softmax", "Tile")


@pytest.mark.parametrize("sizes", nodes.SIZES)
def test_a_sample_is_right(sizes):
    tests = [test for test in node_cases.of_ops(OPS) if test.model.opset_import[0].version == 13]
    tests = sorted((test for test in tests if "_expanded" not in test.name), key=lambda test: test.name)[::3]
    assert len(tests) >= 12
    assert {name: each for name, each in nodes.run(tests, sizes).items() if each.kind != RIGHT} == {}


@pytest.mark.long
def test_forms_that_only_the_node_tests_have():
    names = (
        "col2im",
        "gemm_high_rank_transpose",
        "gemm_linear_vector_bias",
        "logsoftmax_small_log_probability_float32_axis_0",
    )
    tests = [test for test in node_cases.of_ops(("Col2Im", "Gemm", "LogSoftmax")) if test.name in names]
    assert nodes.run(tests, "fixed") == dict.fromkeys(names, Verdict(RIGHT))
