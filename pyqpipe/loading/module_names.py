"""Names nodes and weights after the PyTorch modules that they came from, in place of an exporter's numbers."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs, structure
from qpipe_passes.graph import FORMER

_WEIGHT_AT = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}


def scopes_in_metadata(model: onnx.ModelProto) -> dict[str, str]:
    """The module of each node of `torch.export`, whose scopes end with the op's own name."""
    return {
        node.name: ast.literal_eval(entry.value)[-2:][0]
        for node in model.graph.node
        for entry in node.metadata_props
        if entry.key == "pkg.torch.onnx.name_scopes" and entry.value.count(",")
    }


def scopes_in_names(graph: ir.Graph) -> dict[str, str]:
    """The same for TorchScript's exporter, whose names are like /layers/layers.0/dense/MatMul."""
    scopes = {}
    for name in (str(node.name) for node in graph if str(node.name).startswith("/")):
        parts = list(itertools.takewhile(lambda part: not _is_op(part), name.split("/")[1:-1]))
        own = (part for part, after in itertools.pairwise([*parts, ""]) if not after.startswith(f"{part}."))
        scopes[name] = ".".join(own)
    return scopes


def _is_op(part: str) -> bool:
    """LayerNorm is a module, and LayerNormalization an op."""
    return onnx.defs.has(part.partition("_")[0])


def _weight(node: ir.Node) -> ir.Value | None:
    value = node.inputs[_WEIGHT_AT[node.op_type]] if node.op_type in _WEIGHT_AT else None
    tensor = value.const_value if value is not None else None
    return value if tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) > 1 else None


def name_by_modules(graph: ir.Graph, scopes: Mapping[str, str], parameters: Collection[str] | None = None) -> None:
    """A module's one node with a weight, or its only node, gets its name. Others get `module/OpType`.

    A weight that the exporter has transposed gets its name back, if that is among any known `parameters`.
    """
    members = defaultdict(list)
    for node in graph:
        name, weight = str(node.name), _weight(node)
        scope = scopes.get(name) or scopes.get(name.partition("/")[0])  # cleaning names new nodes after old ones
        if node.op_type == "Conv" and weight and str(weight.name).endswith(".weight"):
            scope = str(weight.name).removesuffix(".weight")  # and not the batch norm that was folded into it
        if scope:
            members[scope].append(node)
    for scope, nodes in members.items():
        weighted = [node for node in nodes if _weight(node)]
        [leader] = only if len(only := weighted or nodes) == 1 else [None]
        for node in nodes:
            weight, wanted = _weight(node), f"{scope}.weight"
            if parameters is not None and node.op_type in _WEIGHT_AT:
                node.meta[FORMER] = [str(node.name), *([str(weight.name)] if weight else [])]
            node.name = scope if node is leader else f"{scope}/{node.op_type}"
            is_free = wanted not in graph.initializers and (parameters is None or wanted in parameters)
            if node is leader and weight and "." not in str(weight.name) and is_free and graphs.only_consumer(weight):
                weight.name = wanted
    structure.make_names_unique(graph)
