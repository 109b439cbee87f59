"""Many small models side by side in one, since most of a small compile's time is a fixed cost."""

import onnx
from onnx import helper


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def values_in(graph):
    return (*graph.input, *graph.output, *graph.value_info)


def prefix(index):
    return f"case{index}_"


def _renamed(root, start):
    """A copy that shares no name of a value, node or size with the copies that have another start."""
    copy = onnx.GraphProto()
    copy.CopyFrom(root)
    for graph in graphs_in(copy):
        for value in (*values_in(graph), *graph.initializer):
            value.name = start + value.name
        for value in values_in(graph):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param = start + dim.dim_param
        for number, node in enumerate(graph.node):
            node.name = start + (node.name or f"{node.op_type}_{number}")
            node.input[:] = [name and start + name for name in node.input]
            node.output[:] = [name and start + name for name in node.output]
    return copy


def merge(models):
    """The models must have the same opsets, and no local functions."""
    whole = onnx.GraphProto()
    for index, model in enumerate(models):
        whole.MergeFrom(_renamed(model.graph, prefix(index)))
    version = max(model.ir_version for model in models)
    return helper.make_model(whole, opset_imports=models[0].opset_import, ir_version=version)
