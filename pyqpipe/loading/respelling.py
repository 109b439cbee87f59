"""Rewrites the ops in a program that have no lowering, as loading would have. An earlier release's files have some."""

import onnx_ir
from torch_mlir import ir

from pyqpipe.loading.onnx_import import Importer
from pyqpipe.loading.onnx_input import read_model
from pyqpipe.model.onnx_export.graph import Exporter, described
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import before, node_name, onnx_op, producer, replace
from qpipe_passes.lower.onnx.forms import why_refused
from qpipe_passes.onnx_ops import OnnxOp
from qpipe_passes.program import Program, walk


def _read_from_outside(op: OnnxOp) -> list[ir.Value]:
    inner = [each for region in op.regions for each in walk(region.blocks[0])]
    own = {value for each in inner for value in each.results}
    own |= {value for each in (op, *inner) for region in each.regions for value in region.blocks[0].arguments}
    values = dict.fromkeys(value for each in (op, *inner) for value in each.operands)
    return [value for value in values if is_tensor(value) and value not in own]


def _respell(program: Program, op: OnnxOp) -> None:
    """The op goes through the loader as a model of its own."""
    exporter, fed = Exporter(program), []
    graph = exporter.builder.main
    for value in _read_from_outside(op):
        if isinstance(constant := producer(value), onnx_ops.Constant):
            exporter.values[value] = exporter.builder.tensor("constant", constant.value)
        else:
            argument = onnx_ir.Value(name=exporter.builder.fresh(f"{node_name(op)}/input"))
            exporter.values[value] = described(argument, dtype_of(value), shape_of(value))
            graph.inputs.append(argument)
            fed.append(value)
    results = []
    for result, output in zip(op.results, exporter.convert(op), strict=True):
        if is_tensor(result):
            results.append(result)
            graph.outputs.append(described(output, dtype_of(result), shape_of(result)))
        else:
            output.name = ""
    clean = read_model(onnx_ir.to_proto(onnx_ir.Model(graph, ir_version=10))).model.graph
    importer = Importer(program.body, program.store)
    importer.values.update(zip(clean.inputs, fed, strict=True))
    with before(op):
        importer.nodes(clean)
    for old, output in zip(results, clean.outputs, strict=True):
        new = importer.value(output)
        with before(op):
            replace(old, new if new.type == old.type else onnx_op("Identity", [new], old.type))


def respell(program: Program) -> None:
    """A pass. Inner ops go first, so that none is rewritten after its subgraph was."""
    for op in reversed(program.all_ops()):
        if isinstance(op, OnnxOp) and why_refused(op.op_type, op.onnx_attributes):
            _respell(program, op)
