"""Turns the IR, op by op, back into an ONNX graph. Values keep their names."""

import json
from typing import Any

import numpy as np
import onnx
import onnx_ir
from torch_mlir import ir
from torch_mlir.dialects import torch

from pyqpipe.model import header
from pyqpipe.model.onnx_export import attention
from pyqpipe.model.onnx_export.builder import Builder
from pyqpipe.model.onnx_export.dynamic import dynamic_dequantize, dynamic_quantize, round_blocks
from pyqpipe.model.onnx_export.weights import WeightExporter, least_opset
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import kind, name_of, node_name
from qpipe_passes.numerics.narrow_floats import E4M3, NarrowFloat
from qpipe_passes.plan.records import RANGES
from qpipe_passes.program import Program

OPSET = 21  # the first with blocks in DequantizeLinear
_GRAPH_ATTRIBUTES = {"If": ("else_branch", "then_branch"), "Loop": ("body",), "Scan": ("body",)}


def described(value: onnx_ir.Value, dtype: Any, shape: Any) -> onnx_ir.Value:
    value.type = onnx_ir.TensorType(onnx_ir.DataType.from_numpy(np.dtype(dtype)))
    value.shape = onnx_ir.Shape([None if size == "?" else size for size in shape])
    return value


def _attributes(op: onnx_ops.OnnxOp, opset: int) -> dict[str, Any]:
    """An empty list says nothing of its type, so that comes from the schema."""
    attributes = {}
    for name, value in op.onnx_attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx_ir.tensor(value)
        elif value == ():
            declared = onnx.defs.get_schema(op.op_type, opset).attributes[name].type
            value = onnx_ir.Attr(name, onnx_ir.AttributeType[str(declared).rpartition(".")[2]], ())
        attributes[name] = value
    return attributes


class Exporter:
    floats: tuple[NarrowFloat, ...] = (E4M3,)  # ONNX Runtime has no float4 on the CPU

    def __init__(self, program: Program) -> None:
        self.program, self.signature = program, header.signature_of(program)
        self.source_opset = read(program.main, header.OPSET)
        attends = any(isinstance(op, ops.CausalAttention) for op in program.ops())
        self.opset = max(self.source_opset, attention.OPSET if attends else OPSET, least_opset(program, self.floats))
        self.start()

    def start(self) -> None:
        """Begins an empty graph."""
        graph = onnx_ir.Graph([], [], nodes=[], opset_imports={"": self.opset}, name="main")
        self.builder = Builder(graph, (spec.name for spec in (*self.signature.inputs, *self.signature.outputs)))
        self.values: dict[ir.Value, onnx_ir.Value] = {}
        self.weights = WeightExporter(self.builder, self.program, self.floats)
        self.notices: list[str] = []
        self.ranges: dict[str, object] = {}

    def parameters(self, name: str, quantization: Quantization) -> list[onnx_ir.Value]:
        return [
            self.builder.tensor(f"{name}.scale", quantization.scale, np.float32),
            self.builder.tensor(f"{name}.zero_point", quantization.zero_point, quantization.dtype),
        ]

    def operands(self, op: ir.OpView) -> list[onnx_ir.Value | None]:
        """With None for those that are left out."""
        return [self.values.get(operand) for operand in op.operands]

    def onnx_op(self, op: onnx_ops.OnnxOp) -> list[onnx_ir.Value]:
        inputs, attributes, builder = self.operands(op), _attributes(op, self.opset), self.builder
        if isinstance(op, onnx_ops.GroupNormalization) and self.source_opset < 21:  # later, a scale for each channel
            channels = shape_of(op.input)[1] or 0
            groups = builder.tensor("groups", np.arange(channels) * op.num_groups // channels)
            inputs[1:] = [builder.apply("Gather", each, groups) for each in inputs[1:]]
        for name, region in zip(_GRAPH_ATTRIBUTES.get(op.op_type, ()), op.regions, strict=True):
            attributes[name] = self.subgraph(region.blocks[0], name)
        return list(builder.node(op.op_type, node_name(op), inputs, attributes, len(op.results)))

    def convert(self, op: ir.OpView) -> list[onnx_ir.Value]:
        name = node_name(op)
        if isinstance(op, torch.ConstantNoneOp):
            return []
        if isinstance(op, onnx_ops.Constant):
            return [self.builder.tensor(name_of(op.result) or name, self.program.array(op.result))]
        if (value := self.weights.convert(op, self.values)) is not None:
            return [value]
        if isinstance(op, ops.Quantize | ops.Dequantize):
            op_type = "QuantizeLinear" if isinstance(op, ops.Quantize) else "DequantizeLinear"
            inputs = [self.values[op.input], *self.parameters(name, op.quantization)]
            return list(self.builder.node(op_type, f"{name}/{op_type}", inputs))
        if isinstance(op, ops.DynamicQuantize):
            return dynamic_quantize(self.builder, op, self.values[op.input])
        if isinstance(op, ops.DynamicDequantize):
            return [dynamic_dequantize(self.builder, op, [self.values[each] for each in op.operands])]
        if isinstance(op, ops.CausalAttention):
            return [attention.causal_attention(self.builder, op, self.operands(op))]
        if isinstance(op, ops.RoundBlocks):
            return [round_blocks(self.builder, op, self.values[op.input])]
        if isinstance(op, onnx_ops.OnnxOp):
            return self.onnx_op(op)
        raise Error(f"{name} is a {kind(op)}, which has no form in ONNX. Use the model from before the fuse stage.")

    def add(self, op: ir.OpView) -> None:
        if ranges := read(op, RANGES):
            self.ranges[node_name(op)] = ranges
        for result, value in zip(op.results, self.convert(op), strict=False):
            if not is_tensor(result):
                value.name = ""
                continue
            self.values[result] = value
            if not value.is_initializer():
                value.name = self.builder.fresh(name_of(result) or f"{value.name}.result")
                described(value, dtype_of(result), shape_of(result))

    def block(self, block: ir.Block) -> list[onnx_ir.Value]:
        *body, terminator = map(onnx_ops.view, block)
        for op in body:
            self.add(op)
        return [self.values[each] for each in terminator.operands]

    def output(self, value: onnx_ir.Value, spec: TensorSpec) -> onnx_ir.Value:
        """A graph's output must be a result of one of its own nodes, and no other output."""
        node = value.producer()
        if value.name != spec.name and (not node or node.graph is not self.builder.graph or value.is_graph_output()):
            value = self.builder.apply("Identity", value)
        value.name = spec.name
        self.builder.graph.outputs.append(described(value, spec.dtype, spec.shape))
        return value

    def subgraph(self, block: ir.Block, name: str) -> onnx_ir.Graph:
        outer, builder = self.builder.graph, self.builder
        builder.graph = graph = onnx_ir.Graph([], [], nodes=[], name=name)
        for argument in block.arguments:
            value = onnx_ir.Value(name=builder.fresh(name_of(argument) or "input"))
            self.values[argument] = described(value, dtype_of(argument), shape_of(argument))
            graph.inputs.append(value)
        for value, result in zip(self.block(block), block.operations[-1].operands, strict=True):
            shape = tuple("?" if size is None else size for size in shape_of(result))
            self.output(value, TensorSpec(builder.fresh(f"{name}.output"), dtype_of(result).name, shape))
        builder.graph = outer
        return graph

    def export(self) -> onnx_ir.Model:
        graph = self.builder.main
        for argument, spec in zip(self.program.body.arguments, self.signature.inputs, strict=True):
            self.values[argument] = described(onnx_ir.Value(name=spec.name), spec.dtype, spec.shape)
            graph.inputs.append(self.values[argument])
        for value, spec in zip(self.block(self.program.body), self.signature.outputs, strict=True):
            self.output(value, spec)
        return self.model()

    def model(self) -> onnx_ir.Model:
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        about = {"qpipe.format": "1"} | ({RANGES: json.dumps(self.ranges)} if self.ranges else {})
        return onnx_ir.Model(self.builder.main, ir_version=version, producer_name="pyqpipe", metadata_props=about)
