"""A rough model of the time on a CPU with VNNI. The unit is one int8 multiply in a large matmul."""

import math
from collections.abc import Sequence

from qpipe_dialect.tensors import static_shape
from qpipe_passes import onnx_ops
from qpipe_passes.numerics.effects import Effect
from qpipe_passes.patterns import Contraction

FLOAT = 4  # one multiply in float32
ELEMENT = 10  # one result of an epilogue, or of an op that is no contraction
SOFTMAX = 40

_PASS = 32  # reading one float32, and writing its code
_RANGE = 12  # and finding its row's range before that
_RESCALE = 8  # applying its row's scale and zero point to one result
_IMAGE = 2.5  # times as long a pass takes over a convolution's input, which leaves the cache between its steps
_PATCHES = 0.1  # for each multiply in a window: with run-time scales, patches are copied, and Winograd does not serve
_READ = 6  # fetching one weight from memory
_DEPTHWISE, _FLOAT_DEPTHWISE = 3, 6  # one multiply


def multiplies(layer: Contraction, effect: Effect) -> float:
    if isinstance(layer.op, onnx_ops.ConvTranspose):
        return effect.input_size * math.prod(static_shape(layer.weight)[1:])
    return effect.result_size * layer.depth


def _time(layer: Contraction, effect: Effect, samples: int, each: tuple[float, float]) -> float:
    is_depthwise = layer.op.group > 1 and static_shape(layer.weight)[1] == 1
    fetching = _READ * samples * math.prod(static_shape(layer.weight))
    return multiplies(layer, effect) * each[is_depthwise] + ELEMENT * effect.result_size + fetching


def in_integers(layer: Contraction, effect: Effect, samples: int) -> float:
    return _time(layer, effect, samples, (1, _DEPTHWISE))


def in_float(layer: Contraction, effect: Effect, samples: int) -> float:
    return _time(layer, effect, samples, (FLOAT, _FLOAT_DEPTHWISE)) + ELEMENT * effect.input_size


def own_pass(layer: Contraction, effect: Effect) -> float:
    """Over the layer's input, to write its codes."""
    return _PASS * effect.input_size * (_IMAGE if len(static_shape(layer.weight)) > 2 else 1)


def run_time_scales(readers: Sequence[tuple[Contraction, Effect]]) -> float:
    """Besides `own_pass`."""
    windowed = sum(multiplies(*pair) for pair in readers if math.prod(static_shape(pair[0].weight)[2:]) > 1)
    results = sum(effect.result_size for _, effect in readers)
    return own_pass(*readers[0]) * _RANGE / _PASS + _RESCALE * results + _PATCHES * windowed
