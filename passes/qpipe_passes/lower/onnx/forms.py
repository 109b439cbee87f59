"""Who lowers an ONNX op: IREE, pyqpipe, or nobody.

IREE's own lowering ignores attributes and misreads types without a word, so it gets only the forms in the table, each
of which a test has shown right. docs/onnx.md has the same table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qpipe_dialect.tensors import is_float32, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import producer
from qpipe_passes.lower.onnx import (  # noqa: F401 (they register their lowerings)
    control_flow,
    determinant,
    elementwise,
    indexing,
    movement,
    noise,
    products,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    windows,
)
from qpipe_passes.lower.onnx.node import LOWERINGS as LOWERINGS
from qpipe_passes.onnx_ops import OnnxOp


@dataclass(frozen=True)
class Form:
    """All forms have one result, and data in float32 of fixed sizes that are not 0."""

    attributes: tuple[str, ...] = ()
    data: int | None = None  # how many operands are data, if the others are constant lists
    holds: Callable[[OnnxOp], bool] = lambda _: True


def _same_batch(op: OnnxOp) -> bool:
    left, right = map(shape_of, op.operands)
    return min(len(left), len(right)) >= 2 and left[:-2] == right[:-2]


IREE_FORMS = {
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), Form()),
    "Concat": Form(("axis",)),
    "Flatten": Form(("axis",)),
    "MatMul": Form(holds=_same_batch),
    "Reshape": Form(("allowzero",), data=1),
    "Squeeze": Form(data=1, holds=lambda op: len(op.operands) == 2),
    "Transpose": Form(("perm",)),
    "Unsqueeze": Form(data=1),
}


def is_left_to_iree(op: OnnxOp) -> bool:
    form, operands = IREE_FORMS.get(op.op_type), list(op.operands)
    if form is None or not op.onnx_attributes.keys() <= set(form.attributes) or not all(map(is_tensor, operands)):
        return False
    data = [*operands[: form.data], *op.results]
    lists = operands[len(data) - 1 :]
    plain = all(is_float32(value) and shape_of(value) and all(shape_of(value)) for value in data)
    return plain and all(isinstance(producer(value), onnx_ops.Constant) for value in lists) and form.holds(op)


def why_refused(op_type: str, attributes: Mapping[str, object]) -> str | None:
    """The part of an op's form that has no lowering. An attribute that nothing reads is such a part."""
    if op_type == "Constant":
        return None
    if op_type not in LOWERINGS:
        return "pyqpipe has no such op"
    for name, value in attributes.items():
        allowed = LOWERINGS[op_type].attributes.get(name)
        if allowed is None:
            return f"pyqpipe does not read its attribute {name!r}"
        if allowed and value not in allowed:
            return f"its {name} is {value!r}, and not one of {', '.join(map(str, allowed))}"
    return None
