"""Which ops are in the core set, and how each of the others is spelled."""

import onnx_ir as ir

from pyqpipe.loading.onnx_input import forms
from pyqpipe.loading.onnx_input.spellings import (
    definitions,
    elementwise,
    fused,
    fused_attention,
    grouped_attention,
    indexing,
    normalization,
    products,
    random,
    recurrent,
    signals,
)
from pyqpipe.loading.onnx_input.writer import MICROSOFT, Spelling
from qpipe_passes.lower.onnx.forms import LOWERINGS

CORE = frozenset((*LOWERINGS, "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"))
"""The ops of a clean model."""

_STANDARD: dict[str, Spelling] = {
    **elementwise.SPELLINGS,
    **indexing.SPELLINGS,
    **normalization.SPELLINGS,
    **products.SPELLINGS,
    **random.SPELLINGS,
    **recurrent.SPELLINGS,
    **signals.SPELLINGS,
}
LENIENT = ("Einsum", "Range", "STFT")
"""Real files have forms of these that ONNX's inference refuses, so they are spelled before it sees them."""
_ONNX_RUNTIMES: dict[tuple[str, str], Spelling] = {
    **{
        (MICROSOFT, name): spelling
        for family in (fused, fused_attention, grouped_attention)
        for name, spelling in family.SPELLINGS.items()
    },
    ("", "SimplifiedLayerNormalization"): normalization.root_mean_square,
}


def is_onnx_runtimes(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _ONNX_RUNTIMES


def spell_out(node: ir.Node, opset: int) -> list[ir.Node]:
    """Returns the nodes that now stand for `node`, or none if it stays. The operands' ranks must be known."""
    if any(value is not None and (value.shape is None or value.type is None) for value in node.inputs):
        return []
    if spelling := _ONNX_RUNTIMES.get((node.domain, node.op_type)):
        return forms.apply(spelling, node, "Give the model from before ONNX Runtime optimized it.")
    spelling = None if node.domain else _STANDARD.get(node.op_type)
    if spelling and (changed := forms.apply(spelling, node, "Export the model without that.")):
        return changed
    return [] if node.op_type in CORE else definitions.spell_out(node, opset)
