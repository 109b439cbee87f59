"""Refuses, before any other work, a graph so large or so deep that reading it would not end in good time."""

from collections.abc import Iterable

import onnx

from qpipe_dialect.errors import Error

MAX_NODES = 200_000  # with each call of a local function counted in full
MAX_NESTING = 24  # of subgraphs and calls together
MAX_RANK = 16


def check_rank(subject: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise Error(f"{subject} has {rank} dimensions, and the limit is {MAX_RANK}. Merge some with a reshape.")


def check_size(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """The number of nodes, and of the levels below them."""
        count = levels = 0
        for node in nodes if depth <= MAX_NESTING else ():
            inner = [measure(attr.g.node, depth + 1) for attr in node.attribute if attr.HasField("g")]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                measured[key] = measured.get(key) or measure(functions[key].node, depth + 1)
                inner.append(measured[key])
            count += 1 + sum(size for size, _ in inner)
            levels = max([levels, *(below + 1 for _, below in inner)])
            if count > MAX_NODES:
                raise Error(f"it has more than {MAX_NODES:,} nodes, which is the limit. Split the model into parts.")
        if depth + levels > MAX_NESTING:
            raise Error(
                f"its subgraphs and functions nest more than {MAX_NESTING} deep, which is the limit, or a function "
                "calls itself. Export the model with less nesting."
            )
        return count, levels

    measure(model.graph.node, 0)
    for value in model.graph.input:
        check_rank(f"the input {value.name!r}", len(value.type.tensor_type.shape.dim))
    for tensor in model.graph.initializer:
        check_rank(f"the initializer {tensor.name!r}", len(tensor.dims))
