"""What `build` decides for its user: the recipe, and which samples are held out."""

from typing import NamedTuple

from pyqpipe.model import Model
from pyqpipe.model.summary import multiplies
from pyqpipe.samples import Batch, Samples
from pyqpipe.samples.raw import spread
from pyqpipe.samples.reservoir import singles
from qpipe_dialect import ops
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant
from qpipe_passes.lower.generation import is_language_model

MOST = 200  # samples, unless the user says


class Pick(NamedTuple):
    recipe: str
    reason: str


@ir_context()
def pick_recipes(model: Model, *, has_samples: bool, has_budget: bool) -> list[Pick]:
    """The fastest first. A later one is for when validation fails."""
    every = model.program.all_ops()
    closer = [Pick("w8", "it rounds only the weights, to 8 bits")] * has_samples
    if has_budget:
        return [Pick("w4a8", "its weights can each take the bits that fill a given size")]
    if any(isinstance(op, (*ops.CONSTEXPR, ops.Quantize, ops.DynamicQuantize)) for op in every):
        return [Pick("float", "the model is compressed already, and this adds nothing to that")]
    if is_language_model(model.program):
        return [Pick("w4a8", "a language model generates as fast as its weights can be read"), *closer]
    if has_samples:
        return [Pick("w8a8", "8-bit integers are the fastest, and there are samples to calibrate on"), *closer]
    weighted = [op for op in every if isinstance(op, onnx_ops.Contraction) and is_constant(op.weight)]
    convolved = sum(multiplies(op) for op in weighted if isinstance(op, onnx_ops.Convolution))
    if 2 * convolved < sum(map(multiplies, weighted)):
        return [Pick("w8a8-dynamic", "without --data, it is the one that still multiplies matrices in integers")]
    return [Pick("w8", "convolutions need samples to run in integers. With --data it is w8a8, and much faster")]


def hold_out(model: Model, samples: Samples, most: int | None) -> tuple[list[Batch], list[Batch]]:
    """The samples that calibrate, and those that validate. They take turns, in case they are sorted."""
    specs, found, step = model.signature.inputs, {}, max(1, (samples.total or 0) // most) if most else 1
    for at, each in enumerate(one for batch in samples for one in singles(batch, specs)):
        if not at % step:  # and a sample that is there twice must not land on both sides
            found[tuple((array.shape, array.tobytes()) for array in each.inputs.values())] = each
    if len(chosen := spread(list(found.values()), most)) < 2:
        raise Error("The data gives only one sample, and build needs others to validate on. Give about 100.")
    one_in = 8 if is_language_model(model.program) else 4  # a window of text is judged on each of its tokens
    return [each for at, each in enumerate(chosen) if at % one_in != 1], chosen[1::one_in]
