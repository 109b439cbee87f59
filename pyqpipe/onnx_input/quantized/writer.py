"""Writes the nodes that stand for one quantized op. The next sweep of `simplify` types them, and folds what it can."""

from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.onnx_input import graphs

FLOAT = int(ir.DataType.FLOAT)
Operand = ir.Value | np.ndarray | np.generic | None


class Writer:
    def __init__(self, node: ir.Node) -> None:
        self.node = node

    def _values(self, operands: tuple[Operand, ...]) -> list[Any]:
        return [
            graphs.add_constant(self.node, "constant", np.asarray(each))
            if isinstance(each, np.ndarray | np.generic)
            else each
            for each in operands
        ]

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return graphs.add_before(self.node, op_type, op_type, self._values(operands), **attributes).outputs[0]

    def finish(self, op_type: str, *operands: Operand, **attributes: Any) -> None:
        """The node itself becomes the last op, so that its result keeps its name."""
        graphs.become(self.node, op_type, self._values(operands), **attributes)
        self.node.domain = ""

    def give_name(self, value: ir.Value) -> None:
        """Hands the node's name to the op that does its work, which is the one that recipes and reports mean."""
        worker = value.producer()
        assert worker is not None
        worker.name, self.node.name = self.node.name, f"{self.node.name}/result"

    def to_float(self, value: Operand) -> ir.Value:
        return self.op("Cast", value, to=FLOAT)

    def dequantize(self, codes: Operand, scale: Operand, zero_point: Operand = None, axis: int = 1) -> ir.Value:
        return self.op("DequantizeLinear", codes, scale, zero_point, axis=axis, output_dtype=FLOAT)
