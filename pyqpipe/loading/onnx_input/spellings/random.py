"""Spells the ops that draw random numbers with RandomUniformLike."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.writer import FLOAT, FormError, Spelling, Writer, dtype_of, ints


def _uniform(w: Writer, x: ir.Value) -> ir.Value:
    seed = w.attribute("seed")
    return w.op("RandomUniformLike", x, dtype=FLOAT, **({} if seed is None else {"seed": float(seed)}))


def _bernoulli(w: Writer, chances: ir.Value) -> None:
    """ONNX's own function body gives a 1 with the chance of a 0."""
    values = w.to_float(chances)
    w.finish("Cast", w.op("Less", _uniform(w, values), values), to=w.attribute("dtype", int(dtype_of(chances))))


def _multinomial(w: Writer, logits: ir.Value) -> None:
    # The last bound, which may fall just short of 1, is left out, so that no draw lies beyond it.
    bounds = w.op("CumSum", w.op("Softmax", w.to_float(logits), axis=-1), np.int64(1))
    bounds = w.unsqueeze(w.op("Slice", bounds, ints(0), ints(-1), ints(1)), 1)
    draws = _uniform(w, w.op("Expand", np.float32(0), w.shape(w.size(logits, 0), w.attribute("sample_size", 1), 1)))
    passed = w.cast(w.op("LessOrEqual", bounds, draws), w.attribute("dtype", int(ir.DataType.INT32)))
    w.finish("ReduceSum", passed, ints(2), keepdims=0)


def _dropout(w: Writer, x: ir.Value, ratio: ir.Value | None = None, training: ir.Value | None = None) -> None:
    if training is None or graphs.scalar(training) == 0 or graphs.scalar(ratio) == 0:
        w.ignore("seed")
        if len(w.node.outputs) == 1:
            w.finish("Identity", x)
        else:
            w.replace(x, w.op("Expand", np.True_, w.op("Shape", x)))
        return
    if graphs.scalar(training):
        raise FormError("its training mode on", "Export the model in evaluation mode.")
    share = w.op("Where", training, np.float32(0.5) if ratio is None else w.to_float(ratio), np.float32(0))
    kept = w.op("GreaterOrEqual", _uniform(w, w.to_float(x)), share)
    factor = w.op("Div", w.to_float(kept), w.op("Sub", np.float32(1), share))
    w.replace(w.op("Mul", x, w.cast(factor, dtype_of(x))), kept)


SPELLINGS: dict[str, Spelling] = {"Bernoulli": _bernoulli, "Dropout": _dropout, "Multinomial": _multinomial}
