"""Each large kernel has enough units of work for 32 threads."""

import numpy as np
import pytest

from programs import Cases, window
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import tensor_type
from qpipe_passes import pipeline
from qpipe_passes.lower.cpu import attention, kernel, shares
from qpipe_passes.lower.lower import Lower

LAYERS = [  # the input, the columns and the window of the layers of ResNet-50 and BERT that have the fewest units
    ((1, 56, 56, 64), 64, 3),
    ((1, 28, 28, 128), 128, 3),
    ((1, 14, 14, 256), 256, 3),
    ((1, 7, 7, 512), 512, 3),
    ((1, 14, 14, 1024), 256, 1),
    ((1, 7, 7, 2048), 512, 1),
    ((1, 1, 128, 384), 384, 1),
    ((1, 1, 1, 768), 3072, 1),
]


@pytest.mark.parametrize("isa", ["avx2", "avx512-vnni"])
@ir_context()
def test_units_of_work(monkeypatch, isa):
    with Cases() as cases:
        for number, (shape, columns, size) in enumerate(LAYERS):
            weight = cases.affine(np.ones((columns, shape[-1], size, size), np.int8), [1, 0, 0, 0])
            source, coding = cases.input(shape, np.uint8), cases.quantization(np.uint8, 0.01)
            cases.add(str(number), cases.contraction(source, weight, (), coding, window((size,) * 2, 1, 1, size // 2)))
        heads, kind = cases.input((1, 12, 128, 32)), tensor_type((1, 12, 128, 32), np.float32)
        op = ops.Attention(heads, heads, heads, None, to_attribute(1.0), to_attribute([False] * 4), kind)
        cases.add("attention", op.output)
    counts = []
    for module in attention, shares:
        monkeypatch.setattr(module, "share", lambda units: (counts.append(units), kernel.share(units))[1])
    pipeline.run(cases.program, Lower(isa))
    assert len(counts) == len(LAYERS) + 1
    assert min(counts) >= 32
