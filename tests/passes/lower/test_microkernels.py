"""Each contraction's record of its accumulation, and the microkernel that it leads to."""

import numpy as np
import pytest

from programs import Cases, window
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Accumulation
from qpipe_passes.lower import microkernel
from qpipe_passes.lower.cpu import products
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.gpu import packing
from qpipe_passes.lower.lower import KERNEL_SETS
from qpipe_passes.lower.matrices import weights_of
from qpipe_passes.lower.state import Lowering

SHAPE = (16, 64)
MACHINES = [(products.MICROKERNELS, ISAS[name]) for name in ("avx2", "avx512-vnni")]
MACHINES += [(packing.MICROKERNELS, KERNEL_SETS["sm_80"].lanes)]


def codes(cases, dtype, bits, block, shape=SHAPE):
    return cases.affine(cases.random(shape, dtype) >> 9 - bits, block, bits=bits)


# The weight, the record, and the layout on each machine or the reason why there is none.
CASES = {
    "float": (
        lambda cases: cases.weight(cases.random(SHAPE, np.float32)),
        Accumulation("float32", "float32", 32, 0, "float32"),
        ["Panels", "Panels", "Dense"],
    ),
    "w8a8": (
        lambda cases: codes(cases, np.int8, 8, (1, 0)),
        Accumulation("uint8", "int8", 8, 0, "int32"),
        ["QuadPanels", "Panels", "Dense"],
    ),
    "four_bit_integers": (
        lambda cases: codes(cases, np.int8, 4, (1, 0)),
        Accumulation("int8", "int8", 4, 0, "int32"),
        ["StreamPanels", "StreamPanels", "integer products take whole bytes"],
    ),
    "w4": (
        lambda cases: codes(cases, np.uint8, 4, (1, 32)),
        Accumulation("float32", "uint8", 4, 32, "float32"),
        ["AffinePanels", "AffinePanels", "Affine"],
    ),
    "table": (
        lambda cases: cases.table(SHAPE, (0, 0), 4),
        Accumulation("float32", "float16", 16, 0, "float32"),
        ["ByteTablePanels", "WordTablePanels", "Table"],
    ),
    "table_with_block_scales": (
        lambda cases: cases.affine(cases.table(SHAPE, (0, 0), 4, np.float32), (1, 16)),
        Accumulation("float32", "float32", 32, 16, "float32"),
        ["ByteTablePanels", "WordTablePanels", "ScaledTable"],
    ),
    "scales_for_each_tap": (
        lambda cases: codes(cases, np.int8, 8, (1, 0, 1), (*SHAPE, 3)),
        Accumulation("float32", "int8", 8, 64, "float32"),
        ["its scales change from tap to tap"] * 3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_accumulation_and_the_stored_form_choose_the_microkernel(name):
    make, accumulation, layouts = CASES[name]
    with ir_context(), Cases() as cases:
        coding = cases.quantization(accumulation.input, 0.1) if accumulation.accumulator == "int32" else None
        win = window((3,)) if "tap" in name else None
        source = cases.input((1, 4, 64), accumulation.input)
        cases.add(name, result := cases.contraction(source, make(cases), coding=coding, win=win, transposed=not win))
        assert result.owner.accumulation == accumulation
        weights = weights_of(Lowering(cases.program), result.owner)
        chosen = [microkernel.pack(*machine, weights) for machine in MACHINES]
        assert [each if isinstance(each, str) else type(each.layout).__name__ for each in chosen] == layouts
