"""Causal attention as plain attention, in which the query heads that share a key head count as more queries.

The cache is [token, head, key or value, feature], and the four bytes of their scale follow int8 features.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import tensor_type
from qpipe_passes.lower import cache, iree_ops
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, minimum, select
from qpipe_passes.lower.tensor import Tensor, generate, reduced

Heads = Callable[[Expr, Expr, Expr], Expr]  # by token, head and feature


def _heads(source: Tensor, features: int, rotation: Sequence[Tensor] = ()) -> Heads:
    def element(token: Expr, head: Expr, feature: Expr) -> Expr:
        own, half = source[0, token, head * features + feature], features // 2
        if not rotation:
            return own
        cosine, sine = (each[0, token, feature % half] for each in rotation)
        partner = source[0, token, head * features + (feature + half) % features]
        return own * cosine + select(feature < half, -partner, partner) * sine

    return element


def _entries(key: Heads, value: Heads, shape: Sequence[Index], features: int, dtype: np.dtype) -> Tensor:
    def element(at: list[Expr]) -> Expr:
        return select(at[2].equals(0), key(at[0], at[1], at[3]), value(at[0], at[1], at[3]))

    if dtype.kind == "f":
        return generate(shape, dtype, lambda at: element(at).astype(dtype))
    floats = generate((*shape[:3], features), np.float32, element)
    largest = reduced(floats, 3, lambda x, so_far: maximum(abs(x), so_far))

    def byte(at: list[Expr]) -> Expr:
        scale, shift = cache.scale_for(largest[at[:3]]), (maximum(at[3] - features, 0) * 8).astype(np.int32)
        code = cache.codes_of(floats[(*at[:3], minimum(at[3], features - 1))], scale)
        return select(at[3] < features, code, (scale.view(np.int32) >> shift).astype(np.int8))

    return generate(shape, dtype, byte)


def _cached(stored: Tensor, which: int, features: int) -> Heads:
    def element(token: Expr, head: Expr, feature: Expr) -> Expr:
        number = stored[token, head, which, feature].astype(np.float32)
        if stored.dtype.kind == "f":
            return number
        first, *rest = ((stored[token, head, which, features + at].astype(np.int32) & 255) << 8 * at for at in range(4))
        return number * sum(rest, first).view(np.float32)

    return element


def _in_graph(tensor: Tensor) -> ir.Value:
    kind = tensor_type([size if isinstance(size, int) else None for size in tensor.shape], tensor.dtype)
    return iree_ops.create("torch_c.from_builtin_tensor", [tensor.value], [kind]).result


def expand_causal_attention(op: ops.CausalAttention) -> list[ir.Value]:
    source, rotation = Tensor.of(op.query), [Tensor.of(each) for each in op.rotation]
    tokens, features, group = source.shape[1], op.features, op.heads // op.key_heads
    query, key = _heads(source, features, rotation), _heads(Tensor.of(op.key), features, rotation)
    value, length, updated = _heads(Tensor.of(op.value), features), tokens, []
    if op.cache is not None and op.positions is not None:
        stored, start = Tensor.of(op.cache), Tensor.of(op.positions)[0, 0].astype(INDEX)
        entries = _entries(key, value, (tokens, *stored.shape[1:]), features, stored.dtype)
        stored, length = stored.with_part((start, 0, 0, 0), entries), start + tokens
        key, value, updated = _cached(stored, 0, features), _cached(stored, 1, features), [stored.to_graph(op.cache)]

    def mask(at: list[Expr]) -> Expr:
        behind = index(length) - tokens + at[2] // group - at[3]
        is_seen = (behind >= 0) & (behind < op.window) if op.window else behind >= 0
        return select(is_seen, constant(0, np.float32), float(np.finfo(np.float32).min))

    def by_head(rows: Index, element: Heads) -> ir.Value:
        shape = (1, op.key_heads, rows, features)
        return _in_graph(generate(shape, np.float32, lambda at: element(at[2], at[1], at[3])))

    queries = by_head(tokens * group, lambda row, head, at: query(row // group, head * group + row % group, at))
    masks = _in_graph(generate((1, 1, tokens * group, length), np.float32, mask))
    operands = queries, by_head(length, key), by_head(length, value), masks
    mixed = Tensor.of(ops.Attention(*operands, op.scale, [False] * 4, queries.type).output)

    def result(at: list[Expr]) -> Expr:
        head = at[2] // features
        return mixed[0, head // group, at[1] * group + head % group, at[2] % features]

    return [generate(source.shape, np.float32, result).to_graph(op.output), *updated]
