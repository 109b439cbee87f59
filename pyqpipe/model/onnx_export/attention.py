"""Causal attention in ONNX's own ops."""

from collections.abc import Sequence

import numpy as np
import onnx_ir

from pyqpipe.model.onnx_export.builder import Builder
from qpipe_dialect import ops
from qpipe_passes.graph import node_name

OPSET = 23  # the first with Attention and RotaryEmbedding


def _window(builder: Builder, query: onnx_ir.Value | None, length: int) -> onnx_ir.Value:
    zero, one, reach = (builder.tensor("window", number, np.int64) for number in (0, 1, length))
    keys = builder.apply("Range", zero, builder.apply("Gather", builder.apply("Shape", query), one), one)
    behind = builder.apply("Sub", builder.apply("Unsqueeze", keys, builder.tensor("axes", [1], np.int64)), keys)
    return builder.apply("Less", behind, reach)


def causal_attention(
    builder: Builder, op: ops.CausalAttention, inputs: Sequence[onnx_ir.Value | None]
) -> onnx_ir.Value:
    query, key, value, *rotation = inputs
    if rotation:
        query = builder.apply("RotaryEmbedding", query, *rotation, num_heads=op.heads)
        key = builder.apply("RotaryEmbedding", key, *rotation, num_heads=op.key_heads)
    mask = [_window(builder, query, op.window)] if op.window else []
    attributes = {"q_num_heads": op.heads, "kv_num_heads": op.key_heads, "scale": op.scale, "is_causal": 1}
    return builder.node("Attention", node_name(op), [query, key, value, *mask], attributes)[0]
