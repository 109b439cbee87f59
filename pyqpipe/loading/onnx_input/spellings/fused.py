"""Spells the fused ops of ONNX Runtime's optimizer in standard ones, which the passes fuse in their own way."""

import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import dims
from pyqpipe.loading.onnx_input.spellings.normalization import scale_by_root_mean_square
from pyqpipe.loading.onnx_input.writer import FormError, Maybe, Spelling, Writer, ints, like

_ACTIVATION_ATTRIBUTES = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _activate(w: Writer, x: ir.Value, op_type: str, numbers: list[float]) -> None:
    if op_type == "Clip":
        source = w.node.inputs[0]
        assert source is not None
        w.finish(op_type, x, *(like(source, number) for number in numbers))
    elif op_type in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", *_ACTIVATION_ATTRIBUTES):
        w.finish(op_type, x, **dict(zip(_ACTIVATION_ATTRIBUTES.get(op_type, ()), numbers, strict=False)))
    else:
        raise FormError(f"the activation {op_type!r}")


def _conv(w: Writer, x: ir.Value, weight: ir.Value, bias: Maybe = None, residual: Maybe = None) -> None:
    activation, numbers = w.attribute("activation"), w.attribute("activation_params", [])
    w.give_name(result := w.op("Conv", x, weight, bias, **w.other_attributes()))
    if activation:
        _activate(w, w.sum(result, residual), activation, numbers)
    else:
        w.replace(w.sum(result, residual))


def _gemm(w: Writer, a: ir.Value, b: ir.Value, bias: Maybe = None) -> None:
    activation, *numbers = (w.attribute(f"activation{name}") for name in ("", "_alpha", "_beta"))
    w.ignore("activation_gamma")  # Only Selu has one, and that is refused.
    w.give_name(result := w.op("Gemm", a, b, bias, **w.other_attributes()))
    if numbers[0] is None and numbers[1] is not None:
        raise FormError("activation_beta without activation_alpha")
    _activate(w, result, activation, [number for number in numbers if number is not None])


def _matmul(w: Writer, a: ir.Value, b: ir.Value) -> None:
    operands = []
    for x, side in ((a, "A"), (b, "B")):
        order = list(range(len(dims(x))))
        if w.attribute(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if w.attribute(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        operands.append(w.transpose(x, order))
    w.give_name(result := w.op("MatMul", *operands))
    alpha = w.attribute("alpha", 1)
    w.replace(result if alpha == 1 else w.op("Mul", result, like(a, alpha)))


def _gelu(w: Writer, x: ir.Value, bias: Maybe = None) -> None:
    w.finish("Gelu", w.sum(x, bias), approximate="tanh" if w.node.op_type == "FastGelu" else "none")


def _quick_gelu(w: Writer, x: ir.Value) -> None:
    alpha = w.attribute("alpha", 1.702)
    w.finish("Mul", x, w.op("Sigmoid", x if alpha == 1 else w.op("Mul", x, like(x, alpha))))


def _skip_norm(
    w: Writer, x: ir.Value, skip: ir.Value, gain: ir.Value, offset: Maybe = None, bias: Maybe = None
) -> None:
    total, epsilon = w.sum(x, bias, skip), w.attribute("epsilon", 1e-12)
    w.replace(w.op("LayerNormalization", total, gain, offset, axis=-1, epsilon=epsilon), None, None, total)


def _skip_simplified_norm(w: Writer, x: ir.Value, skip: ir.Value, gain: ir.Value, bias: Maybe = None) -> None:
    total, epsilon = w.sum(x, bias, skip), w.attribute("epsilon", 1e-12)
    w.replace(scale_by_root_mean_square(w, total, gain, ints(-1), epsilon), None, None, total)


def _embeddings(
    w: Writer,
    ids: ir.Value,
    segments: Maybe,
    words: ir.Value,
    positions: ir.Value,
    kinds: Maybe,
    gain: ir.Value,
    offset: ir.Value,
    mask: Maybe = None,
    places: Maybe = None,
) -> None:
    w.ignore("mask_index_type")  # It says whether the second output is of use.
    rows = [w.op("Gather", words, ids), w.op("Gather", positions, places or w.count_to(w.size(ids, 1)))]
    total = w.sum(*rows, segments and w.op("Gather", kinds, segments))
    result = w.op("LayerNormalization", total, gain, offset, axis=-1, epsilon=w.attribute("epsilon", 1e-12))
    w.replace(result, w.op("ReduceSum", mask or w.op("Sub", ids, ids), ints(1), keepdims=0), total)


SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    "EmbedLayerNormalization": _embeddings,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_simplified_norm,
}
