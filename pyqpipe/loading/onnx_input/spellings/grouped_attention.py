"""Spells ONNX Runtime's GroupQueryAttention and RotaryEmbedding, as its kernels for the CPU compute them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.spellings.fused_attention import fixed_size, join_heads, lowest, scores_of, split_heads
from pyqpipe.loading.onnx_input.spellings.indexing import look_up
from pyqpipe.loading.onnx_input.spellings.normalization import scale_by_root_mean_square
from pyqpipe.loading.onnx_input.writer import INT64, FormError, Maybe, Spelling, Writer, ints, like

_ZERO, _ONE = np.int64(0), np.int64(1)


def _rotate(
    w: Writer, x: ir.Value, head_size: int, width: int, places: ir.Value, tables: Sequence[ir.Value], interleaved: bool
) -> ir.Value:
    """Turns the first `width` features of [batch, head, token, feature]. `places` is [batch or 1, token]."""
    cos, sin = (
        w.unsqueeze(w.op("Slice", look_up(w, table, places), ints(0), ints(width // 2), ints(2)), 1) for table in tables
    )
    cuts = ((0, width, 2), (1, width, 2)) if interleaved else ((0, width // 2, 1), (width // 2, width, 1))
    a, b = (w.op("Slice", x, ints(start), ints(end), ints(3), ints(step)) for start, end, step in cuts)
    parts = [
        w.op("Sub", w.op("Mul", a, cos), w.op("Mul", b, sin)),
        w.op("Add", w.op("Mul", b, cos), w.op("Mul", a, sin)),
    ]
    if interleaved:
        parts = [
            w.op("Reshape", w.op("Concat", *(w.unsqueeze(part, 4) for part in parts), axis=4), ints(0, 0, 0, width))
        ]
    if width < head_size:
        parts.append(w.op("Slice", x, ints(width), ints(head_size), ints(3)))
    return w.op("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]


def _rotary_embedding(w: Writer, x: ir.Value, places: ir.Value, cos: ir.Value, sin: ir.Value) -> None:
    heads, width = w.attribute("num_heads"), w.attribute("rotary_embedding_dim")
    if w.attribute("scale", 1.0) != 1:
        raise FormError("a scale other than 1", "Put the scale into the tables of cosines and sines.")
    is_flat = len(dims(x)) == 3
    head_size = fixed_size(x, 3) if not is_flat else fixed_size(x, 2) // heads if width else 2 * fixed_size(cos, 1)
    values = split_heads(w, x, fixed_size(x, 2) // head_size) if is_flat else x
    if len(dims(places)) < 2:  # the place of the first token
        places = w.op("Add", w.reshape(places, 1, 1), w.count_to(w.size(values, 2)))
    result = _rotate(w, values, head_size, width or head_size, places, (cos, sin), w.attribute("interleaved"))
    w.replace(join_heads(w, result) if is_flat else result)


def _appended(w: Writer, past: Maybe, new: ir.Value, starts: ir.Value, total: ir.Value) -> ir.Value:
    """The cache, with `new` written at each row's own start and zeros after it. It is at least `total` long."""
    if past is None:
        return new
    stored, count = w.size(past, 2), w.size(new, 2)
    length = w.op("Max", stored, total)
    pool = w.op("Pad", w.op("Concat", past, new, axis=2), ints(0, 0, 0, 0, 0, 0, 1, 0))
    places = w.count_to(length)
    fresh = w.op("Add", w.op("Min", w.op("Sub", places, starts), count), stored)
    sources = w.unsqueeze(w.op("Where", w.op("Less", places, starts), places, fresh), 1, 3)
    shape = w.shape(w.op("Shape", new, end=2), length, w.size(new, 3))
    return w.op("GatherElements", pool, w.op("Expand", sources, shape), axis=2)


def _softmax(w: Writer, source: ir.Value, scores: ir.Value, sinks: Maybe) -> ir.Value:
    """A sink is one more score for each head, which takes its share and has no value."""
    if w.attribute("smooth_softmax") != 1 and sinks is None:
        return w.op("Softmax", scores, axis=-1)
    sink = like(source, 0) if sinks is None else w.unsqueeze(sinks, 1, 2)
    scores = w.op("Concat", scores, w.op("Expand", sink, w.shape(w.op("Shape", scores, end=3), 1)), axis=3)
    return w.op("Slice", w.op("Softmax", scores, axis=-1), ints(0), ints(-1), ints(3))


def _group_query_attention(
    w: Writer,
    query: ir.Value,
    key: Maybe,
    value: Maybe,
    past_keys: Maybe,
    past_values: Maybe,
    last_places: ir.Value,
    total: ir.Value,
    cos: Maybe = None,
    sin: Maybe = None,
    given_places: Maybe = None,
    bias: Maybe = None,
    sinks: Maybe = None,
    key_scale: Maybe = None,
    value_scale: Maybe = None,
    query_gain: Maybe = None,
    key_gain: Maybe = None,
) -> None:
    if key_scale or value_scale:
        raise FormError("a quantized cache", "Export the model with a float cache.")
    heads, shared = w.attribute("num_heads"), w.attribute("kv_num_heads")
    head_size = fixed_size(query, 2) // (heads if key else heads + 2 * shared)
    counts = heads, shared, shared
    parts = (query, key, value) if key and value else w.several(3, "Split", query, ints(*counts) * head_size, axis=2)
    q, k, v = (split_heads(w, part, count) for part, count in zip(parts, counts, strict=True))
    epsilons = [w.attribute(f"{side}_norm_epsilon", w.attribute("qk_norm_epsilon", 1e-6)) for side in "qk"]
    q, k = (
        scale_by_root_mean_square(w, x, gain, ints(-1), epsilon) if gain else x
        for x, gain, epsilon in zip((q, k), (query_gain, key_gain), epsilons, strict=True)
    )

    tokens, total = w.size(query, 1), w.reshape(w.cast(total, INT64))
    lengths = w.op("Add", w.op("Reshape", w.cast(last_places, INT64), ints(-1, 1)), _ONE)
    is_first = w.op("Equal", tokens, total)  # A first prompt starts at 0, and its shorter rows end in padding.
    starts = w.op("Where", is_first, _ZERO, w.op("Sub", lengths, tokens))
    places = w.op("Add", starts, w.count_to(tokens))
    interleaved = w.attribute("rotary_interleaved")
    if w.attribute("do_rotary"):
        assert cos is not None and sin is not None
        turns = places
        if given_places is not None:  # A first prompt counts on from the very first of them.
            first = w.op("Gather", w.op("Reshape", given_places, ints(-1)), _ZERO)
            turns = w.op("Where", is_first, w.op("Add", first, places), given_places)
        q, k = (_rotate(w, x, head_size, 2 * fixed_size(cos, 1), turns, (cos, sin), interleaved) for x in (q, k))
    present = [_appended(w, past, new, starts, total) for past, new in ((past_keys, k), (past_values, v))]

    k, v = (w.op("Slice", each, ints(0), w.shape(total), ints(2)) for each in present) if bias else present
    if heads != shared:
        k, v = (w.op("Gather", each, np.arange(heads) // (heads // shared), axis=1) for each in (k, v))
    scores = scores_of(w, q, k, head_size)
    if cap := w.attribute("softcap"):
        scores = w.op("Mul", w.op("Tanh", w.op("Div", scores, like(query, cap))), like(query, cap))
    keys, own = w.count_to(w.size(k, 2)), w.unsqueeze(places, 1, 3)
    seen = w.op("Less", keys, w.unsqueeze(lengths, 1, 3))
    if w.attribute("causal", 1):
        seen = w.op("And", seen, w.op("LessOrEqual", keys, own))
    if (window := w.attribute("local_window_size", -1)) >= 0:
        seen = w.op("And", seen, w.op("Greater", keys, w.op("Sub", own, np.int64(window))))
        seen = w.op("Or", seen, w.op("Equal", keys, own))  # Padding that saw nothing could give NaN in float16.
    scores = w.op("Add", scores, w.op("Where", seen, bias or like(query, 0), lowest(query)))
    w.replace(join_heads(w, w.op("MatMul", _softmax(w, query, scores, sinks), v)), *present)


SPELLINGS: dict[str, Spelling] = {"GroupQueryAttention": _group_query_attention, "RotaryEmbedding": _rotary_embedding}
