"""A fused op refuses free sizes that disagree. Its kernel would read past the shorter tensor."""

import numpy as np
import pytest

import pyqpipe
from programs import Cases
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Step


@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_attention_refuses_a_mask_of_another_length(isa):
    with ir_context(), Cases() as cases:
        x, mask = cases.input((1, 2, 5, 4), dynamic=(2,)), cases.input((1, 1, 1, 5), dynamic=(3,))
        attributes, steps = map(to_attribute, (0.5, [False] * 4)), to_attribute([Step("relu")])
        cases.add("y", ops.Attention(x, x, x, mask, *attributes, x.type, epilogue=steps).output)
    session = pyqpipe.Session(cases.compile(isa), 1)
    np.testing.assert_allclose(session.run(cases.inputs)["y"], cases.expected()["y"], atol=1e-5)
    with pytest.raises(pyqpipe.Error, match=r"differs? in size"):
        session.run(cases.inputs | {"input1": cases.inputs["input1"][..., :3]})
