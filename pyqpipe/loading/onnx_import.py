"""Turns a cleaned ONNX model into IR.

The ops are those of torch-mlir's importer. That one puts every tensor into the IR, where Python cannot read it, and
keeps no names of values; here weights go to the store, unread, and names stay. Quantized ops become the dialect's.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.loading.onnx_input import CleanModel
from pyqpipe.loading.onnx_input.checks import list_ops
from pyqpipe.loading.onnx_input.narrow_floats import DECLARED
from pyqpipe.loading.onnx_input.quantized import parameters
from pyqpipe.model import header
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import pack
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import tensor_type
from qpipe_dialect.weight_ops import LutToDense
from qpipe_passes.graph import (
    BROADCASTS,
    FORMER,
    NAMES,
    ONNX_ATTRIBUTE,
    dequantize,
    literal,
    node_name,
    quantize,
    set_name,
)
from qpipe_passes.lower.onnx.forms import why_refused
from qpipe_passes.numerics.narrow_floats import NarrowFloat, as_small_as_exact
from qpipe_passes.onnx_ops import OnnxOp
from qpipe_passes.program import Program
from qpipe_passes.rewrite.remove_redundant_pairs import RemoveRedundantPairs

# IREE must see shapes, axes, scales and the like as constants in the IR. They are never longer than this.
_LITERAL_FLOATS, _LITERAL_INTEGERS = 16, 256


def _type(value: Any) -> ir.Type:
    if not value.name:  # an optional result that is left out
        return ir.Type.parse("!torch.none")
    try:
        return tensor_type([size if isinstance(size, int) else None for size in value.shape], value.dtype.numpy())
    except Error as error:
        raise Error(f"{value.name!r}: {error}") from None


def _spec(value: Any) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else size.value or "?" for size in value.shape)
    return TensorSpec(
        value.name, value.dtype.numpy().name, shape, declared=value.graph.meta.get(DECLARED, {}).get(value.name)
    )


class Importer:
    def __init__(self, body: ir.Block, store: WeightStore) -> None:
        self.body, self.store = body, store
        self.values: dict[onnx_ir.Value | None, ir.Value] = {}
        self.codes: dict[onnx_ir.Value, ir.Value] = {}
        self.decoded: dict[object, ir.Value] = {}
        with ir.InsertionPoint.at_block_begin(body):
            self.values[None] = ir.Operation.create("torch.constant.none", [ir.Type.parse("!torch.none")]).result
        self.top = ir.InsertionPoint(self.values[None].owner)

    def value(self, value: Any) -> ir.Value:
        """Constants go to the top of the function, also those of an If or a Loop, so that passes find them all."""
        if value not in self.values:
            tensor = value.const_value
            size, floats = math.prod(tensor.shape), tensor.dtype.is_floating_point()
            with self.top, ir.Location.name(value.name):
                kind = _type(value)
                if size > (_LITERAL_FLOATS if floats else _LITERAL_INTEGERS) or (
                    floats and size and len(tensor.shape) > 1
                ):
                    self.values[value] = ops.Weight(to_attribute(self.store.add(value.name, tensor.numpy)), kind).output
                else:
                    self.values[value] = literal(np.array(tensor.numpy()))
            set_name(self.values[value], value.name)
        return self.values[value]

    def stored(self, name: str, array: np.ndarray, bits: int | None = None) -> ir.Value:
        key = self.store.add(name, pack(array, bits) if bits else np.ascontiguousarray(array))
        op = ops.Weight(to_attribute(key), tensor_type(array.shape, array.dtype))
        write(op, "bits", bits)
        return op.output

    def narrow_floats(self, codes: Any, kind: NarrowFloat) -> ir.Value:
        indices, rank = kind.nearest(codes.const_value.numpy() * np.float32(kind.step)), len(codes.shape)
        operands = (
            self.stored(codes.name, indices, kind.bits if kind.bits < 8 else None),
            self.stored(f"{codes.name}.{kind.name}", kind.table.reshape(*(1,) * rank, -1, 1)),
        )
        return LutToDense(*operands, (0,) * rank, 0, tensor_type(indices.shape, np.float32)).output

    def compressed_weight(self, node: Any, scale: np.ndarray, zero_point: np.ndarray) -> ir.Value:
        codes, block = node.inputs[0], parameters.block_of(node)
        name, counts = codes.name, block_counts(codes.shape, block)
        bits, dtype = codes.const_value.meta.get(parameters.BITS), codes.dtype.numpy()
        key = codes, block, scale.tobytes(), zero_point.tobytes()
        if key not in self.decoded:
            with self.top, ir.Location.name(name):
                if kind := codes.const_value.meta.get(parameters.NARROW):
                    scale, self.codes[codes] = scale / np.float32(kind.step), self.narrow_floats(codes, kind)
                    scale = as_small_as_exact(scale)
                elif codes not in self.codes:
                    self.codes[codes] = self.stored(name, codes.const_value.numpy(), bits)
                scale = scale.reshape(counts).astype(np.float16 if scale.dtype == np.float16 else np.float32)
                zero_point = zero_point.reshape(counts).astype(dtype)
                self.decoded[key] = ops.AffineDequantize(
                    self.codes[codes],
                    self.stored(f"{name}.scale", scale),
                    self.stored(f"{name}.zero_point", zero_point, bits) if zero_point.any() else None,
                    to_attribute(block),
                    _type(node.outputs[0]),
                ).output
        return self.decoded[key]

    def rounding(self, node: Any) -> Sequence[ir.Value]:
        x, result = node.inputs[0], node.outputs[0]
        if node.op_type == "DynamicQuantizeLinear":
            types = _type(result), tensor_type((), np.float32), tensor_type((), np.uint8)
            codes, scale, zero_point = ops.DynamicQuantize(self.value(x), *types).results
            self.decoded[result] = ops.DynamicDequantize(codes, scale, zero_point, _type(x)).output
            return codes, scale, zero_point
        if parameters.is_dynamic(node):
            return [self.decoded[x]]
        rounds = node.op_type == "QuantizeLinear"
        if not rounds and x.const_value is not None and (fixed := parameters.fixed_parameters(node)):
            return [self.compressed_weight(node, *fixed)]
        quantization = parameters.quantization_of(node, (result if rounds else x).dtype)
        assert quantization is not None
        return [(quantize if rounds else dequantize)(self.value(x), quantization)]

    def node(self, node: Any) -> None:
        if node.op_type in (*parameters.ROUNDINGS, "DynamicQuantizeLinear"):
            for output, result in zip(node.outputs, self.rounding(node), strict=True):
                self.values[output] = result
                set_name(result, output.name)
            return
        graphs = sorted(name for name, each in node.attributes.items() if each.type == onnx_ir.AttributeType.GRAPH)
        attributes = {"name": to_attribute(f"onnx.{node.op_type}")}
        for name, each in node.attributes.items():
            if name not in graphs:
                content = each.value.numpy() if each.type == onnx_ir.AttributeType.TENSOR else each.value
                attributes[ONNX_ATTRIBUTE + name] = to_attribute(content, signed=True)
        inputs, outputs = list(node.inputs), list(node.outputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        while not outputs[-1].name:
            outputs.pop()
        operands, results = [self.value(each) for each in inputs], [_type(each) for each in outputs]
        op = ir.Operation.create("torch.operator", results, operands, attributes, regions=len(graphs))
        write(op, BROADCASTS, node.meta.get(BROADCASTS) or None)
        write(op, FORMER, node.meta.get(FORMER))
        write(op, NAMES, [each.name or "" for each in outputs])
        self.values.update(zip(outputs, op.results, strict=True))
        for name, region in zip(graphs, op.regions, strict=True):
            graph = node.attributes[name].value
            block = region.blocks.append(*map(_type, graph.inputs), arg_locs=_locations(graph.inputs))
            self.graph(graph, block, "torch.operator_terminator")

    def nodes(self, graph: onnx_ir.Graph) -> None:
        for node in graph:
            with ir.Location.name(str(node.name)):
                self.node(node)

    def graph(self, graph: Any, block: ir.Block, terminator: str) -> None:
        self.values.update(zip(graph.inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            self.nodes(graph)
            ir.Operation.create(terminator, [], [self.value(output) for output in graph.outputs])


def _locations(values: Sequence[Any]) -> list[ir.Location]:
    return [ir.Location.name(value.name) for value in values]


def _check_forms(program: Program) -> None:
    refused: dict[tuple[str, str], list[str]] = defaultdict(list)
    for op in program.all_ops():
        if isinstance(op, OnnxOp) and (reason := why_refused(op.op_type, op.onnx_attributes)):
            refused[op.op_type, reason].append(node_name(op))
    if refused:
        listed = "; ".join(f"{list_ops({op_type: names})}: {reason}" for (op_type, reason), names in refused.items())
        raise Error(f"Cannot compile {listed}. Replace such ops in the model, or export it without them.")


def import_model(clean: CleanModel) -> Program:
    graph, module = clean.model.graph, ir.Module.create()
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([*map(_type, graph.inputs)], [*map(_type, graph.outputs)]))
    main.attributes[header.OPSET] = to_attribute(clean.model.opset_imports[""], signed=True)
    importer = Importer(main.add_entry_block(_locations(graph.inputs)), WeightStore())
    importer.graph(graph, importer.body, "func.return")
    program = Program(module.operation.clone(ip=False), importer.store, list(clean.notices))
    signature = Signature(tuple(map(_spec, graph.inputs)), tuple(map(_spec, graph.outputs)))
    write(program.module, header.SIGNATURE, signature.to_json())
    write(program.module, header.SOURCE, clean.source_digest)
    write(program.module, header.SOURCE_BYTES, clean.source_bytes)
    RemoveRedundantPairs()(program)
    program.sweep()
    _check_forms(program)
    return program
