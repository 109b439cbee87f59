"""Runs a spelling, and refuses a node that has an input or an attribute which the spelling did not read."""

import functools
import inspect

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input.graphs import describe
from pyqpipe.loading.onnx_input.writer import MICROSOFT, FormError, Spelling, Writer
from qpipe_dialect.errors import Error


class UnsupportedError(Error):
    """The node is valid, but pyqpipe cannot spell it."""


def apply(spelling: Spelling, node: ir.Node, remedy: str) -> list[ir.Node]:
    """Returns the nodes that now stand for `node`, or none if the spelling left it as it was."""
    w, subject, op, inputs = Writer(node), describe(node), (node.domain, node.op_type), list(node.inputs)
    try:
        count = _input_count(spelling)
        for index, value in list(enumerate(inputs))[len(inputs) if count is None else count :]:
            if value is not None:
                raise FormError(f"the input {value.name!r}, at position {index}")
        spelling(w, *inputs[:count])
        if not w.wrote:
            return []
        for name, attr in w.unread.items():
            if not _is_default(*op, attr):
                raise FormError(f"{name}={attr.value!r}"[:100])
    except FormError as error:
        raise UnsupportedError(
            f"{subject} has {error.form}, which is not supported. {error.remedy or remedy}"
        ) from None
    except (TypeError, ValueError, LookupError, AssertionError, AttributeError, ZeroDivisionError) as error:
        raise Error(f"{subject} has inputs or attributes that do not fit it. Export the model again.") from error
    return w.added if node.graph is None else [*w.added, node]


@functools.cache
def _input_count(spelling: Spelling) -> int | None:
    parameters = inspect.signature(spelling).parameters.values()
    return None if any(each.kind == each.VAR_POSITIONAL for each in parameters) else len(parameters) - 1


def _is_default(domain: str, op_type: str, attr: ir.Attr) -> bool:
    if domain == MICROSOFT or not onnx.defs.has(op_type, domain):  # ONNX Runtime's options are off at these values.
        return attr.value in (0, "", "NONE")
    declared = onnx.defs.get_schema(op_type, domain=domain).attributes.get(attr.name)
    if declared is None or not declared.default_value.type:
        return False
    return bool(attr.value == ir.serde.deserialize_attribute(declared.default_value).value)
