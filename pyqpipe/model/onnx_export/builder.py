"""Adds nodes and tensors to an ONNX graph, under names that no other has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike, DTypeLike


class Builder:
    def __init__(self, graph: onnx_ir.Graph, reserved: Iterable[str]) -> None:
        self.main = self.graph = graph
        self._taken = {"value": set(reserved), "node": set[str]()}

    def fresh(self, name: str, what: str = "value") -> str:
        taken, unique = self._taken[what], name
        while unique in taken:
            unique = f"{name}.{len(taken)}" if unique == name else f"{unique}'"
        taken.add(unique)
        return unique

    def tensor(self, name: str, array: ArrayLike, dtype: DTypeLike | None = None) -> onnx_ir.Value:
        tensor = onnx_ir.Tensor(np.require(array, dtype, "C"), name=self.fresh(name))
        value = onnx_ir.Value(
            name=tensor.name, const_value=tensor, shape=tensor.shape, type=onnx_ir.TensorType(tensor.dtype)
        )
        self.main.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[onnx_ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        outputs: int = 1,
    ) -> Sequence[onnx_ir.Value]:
        node = onnx_ir.node(op_type, inputs, attributes or {}, num_outputs=outputs, name=self.fresh(name, "node"))
        for output in node.outputs:
            output.name = self.fresh(f"{name}.{op_type}")
        self.graph.append(node)
        return node.outputs

    def apply(self, op_type: str, *inputs: onnx_ir.Value | None, **attributes: object) -> onnx_ir.Value:
        """A helper node, named after its first input."""
        return self.node(op_type, f"{inputs[0].name if inputs[0] else ''}/{op_type}", inputs, attributes)[0]
