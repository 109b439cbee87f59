"""Writes the nodes that stand for one op. The next sweep of `simplify` types them, and folds what it can."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs

MICROSOFT = "com.microsoft"
FLOAT = int(ir.DataType.FLOAT)
Operand = ir.Value | np.ndarray | np.generic | None


class Writer:
    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.added: list[ir.Node] = []

    def constant(self, array: np.ndarray | np.generic) -> ir.Value:
        return graphs.add_constant(self.node, "constant", np.asarray(array))

    def _values(self, operands: tuple[Operand, ...]) -> list[Any]:
        return [self.constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in operands]

    def several(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        role = f"{op_type}_{len(self.added)}" if any(node.op_type == op_type for node in self.added) else op_type
        self.added.append(graphs.add_before(self.node, role, op_type, self._values(operands), count, **attributes))
        return self.added[-1].outputs

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *operands, **attributes)[0]

    def finish(self, op_type: str, *operands: Operand, **attributes: Any) -> None:
        """The node itself becomes the last op, so that its result keeps its name."""
        graphs.become(self.node, op_type, self._values(operands), **attributes)
        self.node.domain = ""

    def replace(self, *results: ir.Value | None) -> None:
        """Removes the node. New values take over its outputs and their names; a missing one must not be in use."""
        for old, new in itertools.zip_longest(self.node.outputs, results[: len(self.node.outputs)]):
            if graphs.is_used(old):
                if new is None:
                    raise NotImplementedError(f"the output {old.name!r}")
                if new.producer() not in self.added:
                    new = self.op("Identity", new)
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        graphs.erase(self.node)

    def give_name(self, value: ir.Value) -> None:
        """Hands the node's name to the op that does its work, which is the one that recipes and reports mean."""
        worker = value.producer()
        assert worker is not None
        worker.name, self.node.name = self.node.name, f"{self.node.name}/result"

    def to_float(self, value: Operand) -> ir.Value:
        return self.op("Cast", value, to=FLOAT)

    def dequantize(self, codes: Operand, scale: Operand, zero_point: Operand = None, axis: int = 1) -> ir.Value:
        return self.op("DequantizeLinear", codes, scale, zero_point, axis=axis, output_dtype=FLOAT)
