"""Spells ONNX Runtime's Attention and MultiHeadAttention, as its kernels for the CPU compute them."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.writer import INT64, FormError, Maybe, Spelling, Writer, dtype_of, ints, like

HEADS_FIRST = [0, 2, 1, 3]


def fixed_size(x: ir.Value, axis: int) -> int:
    if not isinstance(size := dims(x)[axis], int):
        raise FormError(f"an operand of shape {x.shape}, whose width is not fixed", "Fix it with --shape.")
    return size


def split_heads(w: Writer, x: ir.Value, count: int) -> ir.Value:
    return w.transpose(w.op("Reshape", x, ints(0, 0, count, -1)), HEADS_FIRST)


def join_heads(w: Writer, x: ir.Value) -> ir.Value:
    return w.op("Reshape", w.transpose(x, HEADS_FIRST), ints(0, 0, -1))


def scores_of(w: Writer, q: ir.Value, k: ir.Value, head_size: int) -> ir.Value:
    scale = like(graphs.operand(w.node, 0), w.attribute("scale") or head_size**-0.5)
    return w.op("Mul", w.op("MatMul", q, w.transpose(k, [0, 1, 3, 2])), scale)


def lowest(x: ir.Value) -> np.ndarray:
    return like(x, float(dtype_of(x).min))


def _visible(w: Writer, mask: ir.Value, keys: ir.Value) -> ir.Value:
    """Which keys a query may see, from lengths, or from ones and zeros. It broadcasts against the scores."""
    if len(dims(mask)) in (2, 3):
        return w.unsqueeze(w.op("Greater", mask, like(mask, 0)), *((1, 2) if len(dims(mask)) == 2 else (1,)))
    source = graphs.operand(w.node, 0)
    sizes = dims(mask), dims(source)[:1]
    if len(dims(mask)) != 1 or (all(isinstance(size[0], int) for size in sizes) and sizes[0] != sizes[1]):
        raise FormError(f"a mask of shape {mask.shape}")
    # With free sizes, this reshape is what refuses a longer list, which would also hold the starts.
    lengths = w.cast(w.reshape(mask, w.size(source, 0), 1, 1, 1), INT64)
    return w.op("Less", w.count_to(w.size(keys, 2)), lengths)


def _attend(
    w: Writer, q: ir.Value, k: ir.Value, v: ir.Value, head_size: int, mask: Maybe, bias: Maybe, past: Maybe
) -> ir.Value:
    """`past` holds the keys that came before the first query."""
    source = graphs.operand(w.node, 0)
    scores, zero = scores_of(w, q, k, head_size), like(source, 0)
    hidden = like(source, w.attribute("mask_filter_value", -10000.0))
    penalty = mask and w.op("Where", _visible(w, mask, k), zero, hidden)
    if w.attribute("unidirectional"):
        queries, keys = w.size(q, 2), w.size(k, 2)
        rows = w.unsqueeze(w.count_to(queries), 1)
        # The last query sees all keys, even where there are more of them than the queries and the past.
        is_last = w.op("Equal", w.op("Add", rows, np.int64(1)), queries)
        seen = w.op(
            "LessOrEqual", w.count_to(keys), w.op("Where", is_last, keys, w.sum(rows, past and w.size(past, -2)))
        )
        penalty = w.op("Where", seen, penalty or zero, lowest(source))
    weights = w.op("Softmax", w.sum(scores, w.sum(penalty, bias) if penalty else bias), axis=-1)
    return join_heads(w, w.op("MatMul", weights, v))


def _attention(
    w: Writer,
    x: ir.Value,
    weight: ir.Value,
    bias: Maybe = None,
    mask: Maybe = None,
    past: Maybe = None,
    score_bias: Maybe = None,
) -> None:
    heads, widths = w.attribute("num_heads"), w.attribute("qkv_hidden_sizes") or [fixed_size(weight, 1) // 3] * 3
    product = w.op("MatMul", x, weight)
    q, k, v = (
        split_heads(w, part, heads) for part in w.several(3, "Split", w.sum(product, bias), ints(*widths), axis=2)
    )
    if past is not None:
        k, v = (w.op("Concat", w.op("Gather", past, np.int64(side)), new, axis=2) for side, new in enumerate((k, v)))
    present = w.op("Concat", w.unsqueeze(k, 0), w.unsqueeze(v, 0), axis=0) if widths[1] == widths[2] else None
    result = _attend(w, q, k, v, widths[0] // heads, mask, score_bias, past)
    w.give_name(product)
    w.replace(result, present)


def _multi_head_attention(
    w: Writer,
    query: ir.Value,
    key: Maybe = None,
    value: Maybe = None,
    bias: Maybe = None,
    mask: Maybe = None,
    score_bias: Maybe = None,
    past_keys: Maybe = None,
    past_values: Maybe = None,
) -> None:
    heads = w.attribute("num_heads")

    def unpacked(x: ir.Value, count: int) -> list[ir.Value]:
        """From [batch, token, head, part, feature]."""
        return [w.op("Reshape", w.op("Gather", x, np.int64(part), axis=3), ints(0, 0, -1)) for part in range(count)]

    if key is None:
        parts, widths = unpacked(query, 3), [heads * fixed_size(query, 4)] * 3
    elif value is None:
        parts, widths = [query, *unpacked(key, 2)], [fixed_size(query, 2)] * 3
    else:
        parts = [query, key, value]
        widths = [fixed_size(query, 2)] * 2 + [fixed_size(value, -1) * (heads if len(dims(value)) == 4 else 1)]
    offsets = [None] * 3 if bias is None else w.several(3, "Split", bias, ints(*widths))
    # Keys and values of rank 4 are the cache of a cross attention, and have their bias already.
    q, k, v = (
        part if part.shape is not None and len(part.shape) == 4 else split_heads(w, w.sum(part, offset), heads)
        for part, offset in zip(parts, offsets, strict=True)
    )
    if past_keys is not None:
        k, v = w.op("Concat", past_keys, k, axis=2), w.op("Concat", past_values, v, axis=2)
    w.replace(_attend(w, q, k, v, widths[0] // heads, mask, score_bias, past_keys), k, v)


SPELLINGS: dict[str, Spelling] = {"Attention": _attention, "MultiHeadAttention": _multi_head_attention}
