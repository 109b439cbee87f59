"""Refuses what cannot be compiled, in the user's terms."""

from collections import defaultdict
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import limits
from pyqpipe.loading.onnx_input.graphs import all_graphs, all_nodes, describe, own_values
from pyqpipe.loading.onnx_input.quantized import operators
from pyqpipe.loading.onnx_input.spellings import definitions, table
from qpipe_dialect.errors import Error


def list_ops(nodes: Mapping[str, list[str]], shown: int = 3) -> str:
    """Each op type, with the names of its first nodes."""
    parts = []
    for op_type, names in nodes.items():
        more = f" and {len(names) - shown} more" if len(names) > shown else ""
        parts.append(f"{op_type} (node{'s' * (len(names) > 1)} {', '.join(map(repr, names[:shown]))}{more})")
    return ", ".join(parts)


def check_connections(model: ir.Model) -> None:
    """The graph has outputs, and every value that is read is defined."""
    if not model.graph.outputs:
        raise Error("the graph has no outputs. Export the model again, with at least one.")
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        defined = {value for graph in all_graphs(root) for value in own_values(graph)}
        for graph in all_graphs(root):
            for node in graph:
                for value in node.inputs:
                    if value is not None and value not in defined:
                        raise Error(
                            f"{describe(node)} reads {value.name!r}, which nothing defines. Export the model again."
                        )
            for value in graph.outputs:
                if value not in defined:
                    raise Error(f"nothing computes the output {value.name!r}. Export the model again.")


def _is_onnx_runtimes(node: ir.Node, version: int) -> bool:
    early = not node.domain and node.op_type == "LayerNormalization" and 11 <= version < 17  # before ONNX had it
    return early or operators.is_known(node) or table.is_onnx_runtimes(node)


def check_ops(model: ir.Model) -> None:
    """Every op is one of ONNX Runtime's that can be read, or a standard one with attributes of the right types."""
    version, newest = model.opset_imports.get("", 0), onnx.defs.onnx_opset_version()
    if version > newest:
        raise Error(
            f"its opset, {version}, is newer than the onnx package knows. Export it at opset {newest} or lower."
        )
    unknown: dict[str, list[str]] = defaultdict(list)
    nodes = [node for node in all_nodes(model.graph) if not _is_onnx_runtimes(node, version)]
    for node in nodes:
        if not definitions.has_preview_definition(node) and (node.domain or not onnx.defs.has(node.op_type, version)):
            unknown[f"{node.domain}.{node.op_type}" if node.domain else node.op_type].append(str(node.name))
    if unknown:
        raise Error(
            f"these ops are not in standard ONNX{f' at opset {version}' if version else ''}: {list_ops(unknown)}. "
            "Export the model with standard ops only, before any runtime has optimized it."
        )
    for node in nodes:
        declared = onnx.defs.get_schema(node.op_type, version, node.domain).attributes if node.attributes else {}
        for name, attr in node.attributes.items():
            expected = declared[name].type.value if name in declared else None  # type: ignore[attr-defined]
            if attr.type != expected or attr.value is None or isinstance(attr.value, bytes):  # text that is not UTF-8
                raise Error(f"{describe(node)} has an invalid attribute, {name!r}. Export the model again.")


def check_values(root: ir.Graph) -> None:
    """Every value is a tensor of numbers with a known rank."""
    for graph in all_graphs(root):
        for value in own_values(graph):
            node = value.producer()
            subject = f"the output {value.name!r} of {describe(node)}" if node else repr(value.name)
            if node is None and (readers := value.consumers()):
                subject += f", which {describe(readers[0])} reads,"
            if value.type is not None and (kind := unsupported_kind(value.type)):
                raise Error(
                    f"{subject} is {kind}. Only tensors of numbers can be compiled: export the model without it."
                )
            if value.type is None or value.shape is None:
                raise Error(
                    f"the rank of {subject} cannot be inferred. Fix the inputs' dimensions with --shape, or export "
                    "the model so that no rank depends on the data."
                )
            limits.check_rank(subject, len(value.shape))


def check_core(root: ir.Graph) -> None:
    """Every op has been spelled in the core set."""
    left: dict[str, list[str]] = defaultdict(list)
    for node in all_nodes(root):
        if node.op_type not in table.CORE:
            left[node.op_type].append(str(node.name))
    if left:
        raise Error(
            f"these ops cannot be compiled: {list_ops(left)}. Do their work before or after the model, and export "
            "it without them."
        )


def unsupported_kind(type: ir.TypeProtocol) -> str | None:
    """What a type is, unless it is a tensor of numbers."""
    if isinstance(type, ir.TensorType):
        return "a tensor of strings" if type.dtype == ir.DataType.STRING else None
    if isinstance(type, ir.SequenceType):
        return "a sequence"
    return "an optional" if isinstance(type, ir.OptionalType) else "not a dense tensor"
