"""The blocks that language models share, as IR. Nodes and weights keep the checkpoint's names."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch_mlir import ir

from pyqpipe.loading.checkpoints.files import Stored
from qpipe_dialect import ops
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import Shape, shape_of, tensor_type
from qpipe_passes.graph import POSITIONS, literal, name_of, onnx_op, set_name, transpose

_ONNX_FLOAT32 = 1
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
ACTIVATIONS = ("silu", "swish", "relu", *_GELUS)


def _named(name: str, build: Callable[[], ir.Value]) -> ir.Value:
    with ir.Location.name(name):
        set_name(value := build(), name)
    return value


def node(
    name: str,
    op_type: str,
    *operands: ir.Value | np.ndarray | np.generic,
    shape: Shape | None = None,
    dtype: type = np.float32,
    **attributes: object,
) -> ir.Value:
    """Without a `shape`, the result has that of the first operand."""
    values = [each if isinstance(each, ir.Value) else literal(np.asarray(each)) for each in operands]
    kind = tensor_type(shape_of(values[0]) if shape is None else shape, dtype)
    return _named(name, lambda: onnx_op(op_type, values, kind, **attributes))


def width_of(x: ir.Value) -> int:
    return shape_of(x)[-1] or 0


def add(x: ir.Value, update: ir.Value) -> ir.Value:
    return node(f"{name_of(update)}/residual", "Add", x, update)


def activate(name: str, x: ir.Value, kind: str) -> ir.Value:
    if kind in _GELUS:
        return node(name, "Gelu", x, approximate=_GELUS[kind])
    return node(name, "Relu", x) if kind == "relu" else node(name, "Mul", x, node(f"{name}/Sigmoid", "Sigmoid", x))


def positions(ids: ir.Value) -> ir.Value:
    sizes = node(f"{POSITIONS}/Shape", "Shape", ids, shape=(2,), dtype=np.int64)
    count = node(f"{POSITIONS}/count", "Gather", sizes, np.int64(1), shape=(), dtype=np.int64)
    row = node(f"{POSITIONS}/Range", "Range", np.int64(0), count, np.int64(1), shape=shape_of(ids)[1:], dtype=np.int64)
    return node(POSITIONS, "Unsqueeze", row, np.array([0]), shape=shape_of(ids), dtype=np.int64)


def rotation(places: ir.Value, frequencies: np.ndarray, factor: float) -> list[ir.Value]:
    """The cosines and the sines, which all layers share."""
    floats = node("rotary/Cast", "Cast", places, to=_ONNX_FLOAT32)
    column = node("rotary/Unsqueeze", "Unsqueeze", floats, np.array([2]), shape=(*shape_of(places), 1))
    angles = node("rotary/angles", "Mul", column, frequencies, shape=(*shape_of(places), len(frequencies)))
    waves = [node(f"rotary/{op_type}", op_type, angles) for op_type in ("Cos", "Sin")]
    return waves if factor == 1 else [node(f"{name_of(x)}/scaled", "Mul", x, np.float32(factor)) for x in waves]


def attention(
    name: str, inputs: Sequence[ir.Value], heads: int, scale: float, turns: Sequence[ir.Value] = (), window: int = 0
) -> ir.Value:
    return _named(name, lambda: ops.CausalAttention(*inputs, turns, heads, scale, window, inputs[0].type).output)


class Layers:
    """The blocks that have weights. Those stay in the checkpoint's files until a pass asks for them."""

    def __init__(self, tensors: Mapping[str, Stored], store: WeightStore) -> None:
        self.tensors, self.store, self.unread = tensors, store, set(tensors)
        self._values: dict[str, ir.Value] = {}

    def stored(self, key: str, shape: tuple[int, ...]) -> Stored:
        """A checkpoint of the model without its head has no first part in its names."""
        found = self.tensors.get(key) or self.tensors.get(key.partition(".")[2])
        if found is None:
            raise Error(f"it has no tensor {key}. Check that config.json and all the weights are of one model.")
        found.check(shape)
        self.unread.discard(found.key)
        return found

    def _weight(self, key: str, shape: tuple[int, ...], read: Callable[[], np.ndarray] | None = None) -> ir.Value:
        if key not in self._values:
            self.store.add(key, read or self.stored(key, shape).read)
            self._values[key] = _named(key, lambda: ops.Weight(key, tensor_type(shape, np.float32)).output)
        return self._values[key]

    def embed(self, name: str, ids: ir.Value, rows: int, width: int) -> ir.Value:
        return node(name, "Gather", self._weight(f"{name}.weight", (rows, width)), ids, shape=(*shape_of(ids), width))

    def _product(self, name: str, x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
        product = node(name, "MatMul", x, weight, shape=(*shape_of(x)[:-1], width_of(weight)))
        return product if bias is None else node(f"{name}/Add", "Add", product, bias)

    def linear(self, name: str, x: ir.Value, width: int, bias: bool = False, *, like: str = "") -> ir.Value:
        """With `like`, it has that layer's weight."""
        weight = self._weight(f"{like or name}.weight", (width, width_of(x)))
        turned = _named(f"{name}/Transpose", lambda: transpose(weight, (1, 0)))
        return self._product(name, x, turned, self._weight(f"{name}.bias", (width,)) if bias else None)

    def conv1d(self, name: str, x: ir.Value, width: int, parts: Sequence[str] = ("",)) -> list[ir.Value]:
        """GPT-2's linear layer, whose weight is [inputs, outputs]. Each of its `parts` becomes a layer."""

        def columns(part: str, kind: str, *rows: int) -> ir.Value:
            whole, start = self.stored(f"{name}.{kind}", (*rows, len(parts) * width)), parts.index(part) * width
            return self._weight(f"{name}{part}.{kind}", (*rows, width), lambda: whole.read()[..., start:][..., :width])

        return [
            self._product(name + part, x, columns(part, "weight", width_of(x)), columns(part, "bias")) for part in parts
        ]

    def head(self, x: ir.Value, rows: int, table: str, tied: bool) -> ir.Value:
        """A tied one may be stored as a copy of the embedding table."""
        if tied and "lm_head.weight" in self.tensors:
            own, shared = (self.stored(f"{name}.weight", (rows, width_of(x))) for name in ("lm_head", table))
            if not np.array_equal(own.read(), shared.read()):
                raise Error(
                    f"config.json has tie_word_embeddings, but lm_head.weight differs from {table}.weight. "
                    "Set it to false."
                )
        return self.linear("lm_head", x, rows, like=table if tied else "")

    def layer_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        gain, bias = (self._weight(f"{name}.{kind}", (width_of(x),)) for kind in ("weight", "bias"))
        return node(name, "LayerNormalization", x, gain, bias, axis=-1, epsilon=float(epsilon))

    def rms_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        square = node(f"{name}/square", "Mul", x, x)
        mean = node(f"{name}/mean", "ReduceMean", square, np.array([-1]), shape=(*shape_of(x)[:-1], 1))
        root = node(f"{name}/Sqrt", "Sqrt", node(f"{name}/Add", "Add", mean, np.float32(epsilon)))
        return node(name, "Mul", node(f"{name}/Div", "Div", x, root), self._weight(f"{name}.weight", (width_of(x),)))

    def head_norm(self, name: str, x: ir.Value, features: int, epsilon: float) -> ir.Value:
        """An RMS norm of each head."""
        sizes = (width_of(x) // features, features)
        heads = node(f"{name}/heads", "Reshape", x, np.array([1, -1, *sizes]), shape=(*shape_of(x)[:2], *sizes))
        normal = self.rms_norm(name, heads, epsilon)
        return node(f"{name}/joined", "Reshape", normal, np.array([1, -1, width_of(x)]), shape=shape_of(x))
