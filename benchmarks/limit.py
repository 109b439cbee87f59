"""One core's limit: the speed of a loop that does nothing but int8 dot products in registers."""

import sys
import time
from dataclasses import dataclass

import numpy as np
import onnx

import pyqpipe
from pyqpipe.compiler.targets import find_target
from qpipe_passes.graph import before, kind, replace
from qpipe_passes.lower.control import fold
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.cpu.kernel import Kernel
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.program import Program

TURNS, CHAINS = 1 << 19, 12

_MODEL = '<ir_version: 10, opset_import: ["": 20]> limit (float[512] x) => (float[512] y) { y = Relu(x) }'


@dataclass(frozen=True)
class _Spin(Kernel):
    name = "spin"

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        [source], [result], dot, lanes = inputs, outputs, self.isa.dot, self.isa.lanes
        weights = source.view(dot.weight_type).load(0, lanes * dot.depth)
        starts = [source.view(np.int32).load(chain * lanes, lanes) for chain in range(CHAINS)]
        # Each sum is its own next operand, or the compiler would move the products out of the loop.
        sums = fold(
            0,
            TURNS,
            1,
            starts,
            lambda _, sums: [dot.multiply(self.isa, x, x.view(dot.row_type), weights) for x in sums],
        )
        for chain, total in enumerate(sums):
            result[chain * lanes] = total


def multiplies_per_second(target: str = "cpu") -> float:
    isa = ISAS[find_target(target).isa]

    def plant(program: Program) -> None:
        [op] = (op for op in program.ops() if kind(op) == "Relu")
        with before(op):
            [result] = _Spin(isa).launch(Lowering(program), [Tensor.of(op.operands[0])], [((512,), np.float32)], work=0)
            replace(op.result, result.to_graph(op.result))

    model = pyqpipe.run_passes(onnx.parser.parse_model(_MODEL), plant)
    session = pyqpipe.Session(pyqpipe.compile(model, target), 1)
    times = []
    for _ in range(300):
        start = time.perf_counter()
        session.run({"x": np.ones(512, np.float32)})
        times.append(time.perf_counter() - start)
    return TURNS * CHAINS * isa.lanes * isa.dot.depth / min(times)


if __name__ == "__main__":
    print(f"{multiplies_per_second(*sys.argv[1:]) / 1e9:.0f} billion multiplies a second")
