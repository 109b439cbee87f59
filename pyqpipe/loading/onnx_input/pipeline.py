"""The order of the steps from a file to a clean model."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import (
    activations,
    attention,
    checks,
    convolution,
    layer_norm,
    linear,
    narrow_floats,
    opset,
    structure,
)
from pyqpipe.loading.onnx_input.input_shapes import fix_input_shapes
from pyqpipe.loading.onnx_input.quantized.canonical import make_canonical
from pyqpipe.loading.onnx_input.quantized.operators import spell_out
from pyqpipe.loading.onnx_input.reading import read_source
from pyqpipe.loading.onnx_input.simplify import simplify
from pyqpipe.loading.onnx_input.spellings import normalization
from qpipe_dialect.errors import Error


@dataclass(frozen=True)
class CleanModel:
    """A model at opset 20 or later, sorted, with unique names, a type and rank on every value, and every constant
    an initializer. Its arrays may be read-only. `quantized.canonical` lists the quantized ops that it may have."""

    model: ir.Model
    source_digest: str
    """Identifies the source's graph and weights, however they were stored and whatever shapes were fixed."""
    source_bytes: int
    """The size of the file and its external data."""
    notices: list[str]


def read_model(
    source: str | os.PathLike[str] | onnx.ModelProto, shapes: Mapping[str, Sequence[int]] | None = None
) -> CleanModel:
    """Read and clean a model. `shapes` fixes the dimensions of inputs, by name. A proto is left as it was."""
    label = "The ONNX model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    try:
        with _quiet_onnx_ir():
            model, digest, size = read_source(source)
            notices = _clean(model, shapes or {})
    except Error as error:
        raise Error(f"{label}: {error}") from error.__cause__
    return CleanModel(model, digest, size, notices)


def _clean(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    checks.check_connections(model)
    structure.inline_functions(model)
    structure.sort(model.graph)
    notices = structure.drop_constant_inputs(model)
    structure.make_names_unique(model.graph)
    structure.remove_unused(model.graph)
    checks.check_ops(model)
    structure.lift_constants(model.graph)
    fix_input_shapes(model.graph, shapes)
    opset.upgrade(model)
    # Before folding, so that a tied weight that was stored twice is seen to be shared.
    structure.merge_equal_weights(model.graph)
    notices += spell_out(model.graph)
    notices += simplify(model)
    checks.check_values(model.graph)
    notices += narrow_floats.widen(model)
    notices += make_canonical(model)
    if attention.tidy(model.graph):
        simplify(model)
    for fuse in (layer_norm.fuse, activations.fuse, activations.fuse_log_softmax, convolution.fuse, linear.fuse):
        fuse(model.graph)
        structure.remove_unused(model.graph)
    if normalization.spell_batch_norms(model.graph):
        simplify(model)
    checks.check_core(model.graph)
    structure.make_names_unique(model.graph)
    return notices


@contextlib.contextmanager
def _quiet_onnx_ir() -> Iterator[None]:
    """What it warns of is either mended or raised as an `Error` here."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
