"""Spells the fused ops of ONNX Runtime's optimizer in standard ones, which the passes fuse in their own way.

It happens within `simplify`, where the operands' shapes are known.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, dims
from pyqpipe.loading.onnx_input.writer import MICROSOFT, Writer
from qpipe_dialect.errors import Error

_ACTIVATION_ATTRIBUTES = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def is_known(node: ir.Node) -> bool:
    return node.op_type in _SPELLINGS and node.domain == (
        "" if node.op_type == "SimplifiedLayerNormalization" else MICROSOFT
    )


def spell_out(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes that now stand for `node`."""
    w = Writer(node)
    try:
        _SPELLINGS[node.op_type](w, *node.inputs)
    except NotImplementedError as error:
        raise Error(
            f"{graphs.describe(node)} has {error}, which is not supported. "
            "Give the model from before ONNX Runtime optimized it."
        ) from None
    except (TypeError, ValueError, LookupError, AssertionError, AttributeError, ZeroDivisionError) as error:
        raise Error(
            f"{graphs.describe(node)} has inputs or attributes that do not fit it. Export the model again."
        ) from error
    return w.added if node.graph is None else [*w.added, node]


def _padded(inputs: tuple[Any, ...], count: int) -> list[Any]:
    return [*inputs, *[None] * count][:count]


def _ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def _like(x: ir.Value, number: float) -> np.ndarray:
    assert x.dtype is not None
    return np.array(number, x.dtype.numpy())


def _sum(w: Writer, x: ir.Value, *others: ir.Value | None) -> ir.Value:
    for other in others:
        x = x if other is None else w.op("Add", x, other)
    return x


def _own_attributes(w: Writer) -> dict[str, Any]:
    return {name: attr for name, attr in w.node.attributes.items() if not name.startswith("activation")}


def _activate(w: Writer, x: ir.Value, numbers: list[float]) -> None:
    op_type = attribute(w.node, "activation")
    if op_type == "Clip":
        w.finish(op_type, x, *map(np.float32, numbers))
    elif op_type in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", *_ACTIVATION_ATTRIBUTES):
        w.finish(op_type, x, **dict(zip(_ACTIVATION_ATTRIBUTES.get(op_type, ()), numbers, strict=False)))
    else:
        raise NotImplementedError(f"the activation {op_type!r}")


def _conv(w: Writer, x: Any, weight: Any, bias: Any = None, residual: Any = None) -> None:
    w.give_name(result := w.op("Conv", x, weight, bias, **_own_attributes(w)))
    if attribute(w.node, "activation"):
        _activate(w, _sum(w, result, residual), attribute(w.node, "activation_params", []))
    else:
        w.replace(_sum(w, result, residual))


def _gemm(w: Writer, *inputs: Any) -> None:
    w.give_name(result := w.op("Gemm", *inputs, **_own_attributes(w)))
    numbers = (attribute(w.node, f"activation_{name}") for name in ("alpha", "beta"))
    _activate(w, result, [number for number in numbers if number is not None])


def _matmul(w: Writer, *inputs: Any) -> None:
    operands = []
    for x, side in zip(inputs, "AB", strict=True):
        order = list(range(len(dims(x))))
        if attribute(w.node, f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(w.node, f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        operands.append(x if order == sorted(order) else w.op("Transpose", x, perm=order))
    w.give_name(result := w.op("MatMul", *operands))
    alpha = attribute(w.node, "alpha", 1)
    w.replace(result if alpha == 1 else w.op("Mul", result, _like(inputs[0], alpha)))


def _gelu(w: Writer, x: Any, bias: Any = None) -> None:
    w.finish("Gelu", _sum(w, x, bias), approximate="tanh" if w.node.op_type == "FastGelu" else "none")


def _quick_gelu(w: Writer, x: Any) -> None:
    alpha = attribute(w.node, "alpha", 1.702)
    w.finish("Mul", x, w.op("Sigmoid", x if alpha == 1 else w.op("Mul", x, _like(x, alpha))))


def _root_mean_square(w: Writer, x: ir.Value, like: ir.Value, gain: Any, axes: np.ndarray, epsilon: float) -> ir.Value:
    x = w.to_float(x)
    mean = w.op("Add", w.op("ReduceMean", w.op("Mul", x, x), axes), np.float32(epsilon))
    return w.op("Mul", w.op("CastLike", w.op("Div", x, w.op("Sqrt", mean)), like), gain)


def _simplified_norm(w: Writer, x: Any, gain: Any) -> None:
    axes = _ints(*range(len(dims(x)))[attribute(w.node, "axis", -1) :])
    w.replace(_root_mean_square(w, x, gain, gain, axes, attribute(w.node, "epsilon", 1e-5)))


def _skip_norm(w: Writer, x: Any, skip: Any, gain: Any, offset: Any = None, bias: Any = None) -> None:
    total, epsilon = _sum(w, x, bias, skip), attribute(w.node, "epsilon", 1e-12)
    w.replace(w.op("LayerNormalization", total, gain, offset, axis=-1, epsilon=epsilon), None, None, total)


def _skip_simplified_norm(w: Writer, x: Any, skip: Any, gain: Any, bias: Any = None) -> None:
    total, epsilon = _sum(w, x, bias, skip), attribute(w.node, "epsilon", 1e-12)
    w.replace(_root_mean_square(w, total, gain, gain, _ints(-1), epsilon), None, None, total)


def _count_to(w: Writer, x: ir.Value, axis: int) -> ir.Value:
    return w.op("Range", np.int64(0), w.op("Gather", w.op("Shape", x), np.int64(axis)), np.int64(1))


def _embeddings(w: Writer, *inputs: Any) -> None:
    ids, segments, words, positions, kinds, gain, offset, mask, places = _padded(inputs, 9)
    rows = [w.op("Gather", words, ids), w.op("Gather", positions, places or _count_to(w, ids, 1))]
    total = _sum(w, *rows, segments and w.op("Gather", kinds, segments))
    result = w.op("LayerNormalization", total, gain, offset, axis=-1, epsilon=attribute(w.node, "epsilon", 1e-12))
    w.replace(result, w.op("ReduceSum", mask or w.op("Sub", ids, ids), _ints(1), keepdims=0), total)


def _heads(w: Writer, x: ir.Value) -> ir.Value:
    return w.op("Transpose", w.op("Reshape", x, _ints(0, 0, attribute(w.node, "num_heads"), -1)), perm=[0, 2, 1, 3])


def _visible(w: Writer, mask: ir.Value, keys: ir.Value) -> ir.Value:
    """Which keys a query may see, from lengths, or from ones and zeros. It broadcasts against the scores."""
    if len(dims(mask)) in (2, 3):
        axes = _ints(1, 2) if len(dims(mask)) == 2 else _ints(1)
        return w.op("Unsqueeze", w.op("Greater", mask, _like(mask, 0)), axes)
    sizes = dims(mask), dims(graphs.operand(w.node, 0))[:1]
    if len(dims(mask)) != 1 or (all(isinstance(size[0], int) for size in sizes) and sizes[0] != sizes[1]):
        raise NotImplementedError(f"a mask of shape {mask.shape}")
    lengths = w.op("Cast", w.op("Reshape", mask, _ints(-1, 1, 1, 1)), to=int(ir.DataType.INT64))
    return w.op("Less", _count_to(w, keys, 2), lengths)


def _attend(w: Writer, q: ir.Value, k: ir.Value, v: ir.Value, width: Any, mask: Any, bias: Any) -> ir.Value:
    like, hidden = graphs.operand(w.node, 0), attribute(w.node, "mask_filter_value", -10000.0)
    scale = attribute(w.node, "scale") or (width // attribute(w.node, "num_heads")) ** -0.5
    scores = w.op("Mul", w.op("MatMul", q, w.op("Transpose", k, perm=[0, 1, 3, 2])), _like(like, scale))
    masks = [] if mask is None else [_visible(w, mask, k)]
    if attribute(w.node, "unidirectional"):
        past = w.op("Sub", w.op("Shape", k, start=2, end=3), w.op("Shape", q, start=2, end=3))
        own = w.op("Unsqueeze", w.op("Add", _count_to(w, q, 2), past), _ints(1))
        masks.append(w.op("LessOrEqual", _count_to(w, k, 2), own))
    if masks:
        visible = w.op("And", *masks) if len(masks) == 2 else masks[0]
        bias = _sum(w, w.op("Where", visible, _like(like, 0), _like(like, hidden)), bias)
    context = w.op("MatMul", w.op("Softmax", _sum(w, scores, bias), axis=-1), v)
    return w.op("Reshape", w.op("Transpose", context, perm=[0, 2, 1, 3]), _ints(0, 0, -1))


def _attention(w: Writer, *inputs: Any) -> None:
    x, weight, bias, mask, past, score_bias = _padded(inputs, 6)
    for name in ("do_rotary", "past_present_share_buffer"):
        if attribute(w.node, name):
            raise NotImplementedError(name)
    columns: Any = dims(weight)[1]
    widths = attribute(w.node, "qkv_hidden_sizes") or [columns // 3] * 3
    product = w.op("MatMul", x, weight)
    q, k, v = (_heads(w, part) for part in w.several(3, "Split", _sum(w, product, bias), _ints(*widths), axis=2))
    if past is not None:
        k, v = (w.op("Concat", w.op("Gather", past, np.int64(side)), new, axis=2) for side, new in enumerate((k, v)))
    present = (
        w.op("Concat", *(w.op("Unsqueeze", each, _ints(0)) for each in (k, v)), axis=0)
        if widths[1] == widths[2]
        else None
    )
    result = _attend(w, q, k, v, widths[0], mask, score_bias)
    w.give_name(product)
    w.replace(result, present)


def _multi_head_attention(w: Writer, *inputs: Any) -> None:
    *parts, bias, mask, score_bias, past_keys, past_values, shared = _padded(inputs, 9)
    if None in parts or any(len(dims(part)) != 3 for part in parts) or shared is not None:
        raise NotImplementedError("packed operands, or a shared buffer for the past")
    widths: list[Any] = [dims(part)[2] for part in parts]
    offsets = [None] * 3 if bias is None else w.several(3, "Split", bias, _ints(*widths))
    q, k, v = (_heads(w, _sum(w, part, offset)) for part, offset in zip(parts, offsets, strict=True))
    if past_keys is not None:
        k, v = w.op("Concat", past_keys, k, axis=2), w.op("Concat", past_values, v, axis=2)
    w.replace(_attend(w, q, k, v, widths[0], mask, score_bias), k, v)


_SPELLINGS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    "Attention": _attention,
    "EmbedLayerNormalization": _embeddings,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": _quick_gelu,
    "SimplifiedLayerNormalization": _simplified_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_simplified_norm,
}
