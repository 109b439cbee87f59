"""The blocks that architectures share, as IR. Nodes and weights keep the checkpoint's names."""

import re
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
    if kind in ("relu", "tanh"):
        return node(name, kind.title(), x)
    return node(name, "Mul", x, node(f"{name}/Sigmoid", "Sigmoid", x))


def turned(name: str, x: ir.Value, order: Sequence[int]) -> ir.Value:
    return _named(name, lambda: transpose(x, tuple(order)))


def to_float(name: str, x: ir.Value) -> ir.Value:
    return node(name, "Cast", x, to=_ONNX_FLOAT32)


def positions(ids: ir.Value) -> ir.Value:
    """One row, which serves the whole batch."""
    sizes = node(f"{POSITIONS}/Shape", "Shape", ids, shape=(2,), dtype=np.int64)
    count = node(f"{POSITIONS}/count", "Gather", sizes, np.int64(1), shape=(), dtype=np.int64)
    row = node(f"{POSITIONS}/Range", "Range", np.int64(0), count, np.int64(1), shape=shape_of(ids)[1:], dtype=np.int64)
    return node(POSITIONS, "Unsqueeze", row, np.array([0]), shape=(1, shape_of(ids)[1]), dtype=np.int64)


def rotation(places: ir.Value, frequencies: np.ndarray, factor: float) -> list[ir.Value]:
    """The cosines and the sines, which all layers share."""
    floats = to_float("rotary/Cast", places)
    column = node("rotary/Unsqueeze", "Unsqueeze", floats, np.array([2]), shape=(*shape_of(places), 1))
    angles = node("rotary/angles", "Mul", column, frequencies, shape=(*shape_of(places), len(frequencies)))
    waves = [node(f"rotary/{op_type}", op_type, angles) for op_type in ("Cos", "Sin")]
    return waves if factor == 1 else [node(f"{name_of(x)}/scaled", "Mul", x, np.float32(factor)) for x in waves]


def attention(
    name: str, inputs: Sequence[ir.Value], heads: int, scale: float, turns: Sequence[ir.Value] = (), window: int = 0
) -> ir.Value:
    return _named(name, lambda: ops.CausalAttention(*inputs, turns, heads, scale, window, inputs[0].type).output)


def lowest_where_zero(name: str, x: ir.Value) -> ir.Value:
    """And 0 where `x` is 1."""
    return node(f"{name}/lowest", "Mul", node(f"{name}/Sub", "Sub", x, np.float32(1)), np.finfo(np.float32).max)


def hiding(mask: ir.Value) -> ir.Value:
    """What to add to the scores of attention, so that it skips the padding."""
    rows, tokens = shape_of(mask)
    lowered = lowest_where_zero("mask", to_float("mask/Cast", mask))
    return node("mask", "Unsqueeze", lowered, np.array([1, 2]), shape=(rows, 1, 1, tokens))


def full_attention(name: str, inputs: Sequence[ir.Value], heads: int, mask: ir.Value) -> ir.Value:
    """Each token sees all others. It is spelt as exporters do, and fused with theirs."""
    (rows, tokens, _), features = shape_of(inputs[0]), width_of(inputs[0]) // heads

    def split(part: str, x: ir.Value, order: Sequence[int]) -> ir.Value:
        sizes, shape = np.array([0, 0, heads, features]), (rows, tokens, heads, features)
        return turned(f"{name}/{part}", node(f"{name}/{part}/heads", "Reshape", x, sizes, shape=shape), order)

    orders = (0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)
    query, key, value = map(split, ("query", "key", "value"), inputs, orders)
    scores = node(f"{name}/scores", "MatMul", query, key, shape=(rows, heads, tokens, tokens))
    masked = node(f"{name}/Add", "Add", node(f"{name}/Mul", "Mul", scores, np.float32(features**-0.5)), mask)
    mixed = node(name, "MatMul", node(f"{name}/Softmax", "Softmax", masked, axis=3), value, shape=shape_of(query))
    joined = turned(f"{name}/Transpose", mixed, orders[0])
    return node(f"{name}/joined", "Reshape", joined, np.array([0, 0, heads * features]), shape=shape_of(inputs[0]))


class Layers:
    """The blocks that have weights. Those stay in the checkpoint's files until a pass asks for them."""

    def __init__(self, tensors: Mapping[str, Stored], store: WeightStore) -> None:
        self.tensors, self.store, self.unread = tensors, store, {each.key for each in tensors.values()}
        self._values: dict[str, ir.Value] = {}

    def stored(self, key: str, shape: tuple[int, ...]) -> Stored:
        """A checkpoint of the model without its head has no first part in its names."""
        found = self.tensors.get(key) or self.tensors.get(key.partition(".")[2])
        if found is None:
            raise Error(f"it has no tensor {key}. Check that config.json and all the weights are of one model.")
        found.check(shape)
        self.unread.discard(found.key)
        return found

    def check_all_read(self, spare: str = "") -> None:
        """`spare` is a pattern for the tensors that may be left."""
        if left := sorted(key for key in self.unread if not re.fullmatch(spare, key)):
            raise Error(
                f"it has tensors that its architecture does not use, such as {left[0]}. "
                "Check that config.json and the weights are of one model."
            )

    def _weight(self, key: str, shape: tuple[int, ...], read: Callable[[], np.ndarray] | None = None) -> ir.Value:
        if key not in self._values:
            self.store.add(key, read or self.stored(key, shape).read)
            self._values[key] = _named(key, lambda: ops.Weight(key, tensor_type(shape, np.float32)).output)
        return self._values[key]

    def embed(self, name: str, ids: ir.Value, rows: int, width: int) -> ir.Value:
        return node(name, "Gather", self._weight(f"{name}.weight", (rows, width)), ids, shape=(*shape_of(ids), width))

    def row(self, name: str, rows: int, width: int) -> ir.Value:
        """The first of a table."""
        table = self.stored(f"{name}.weight", (rows, width))
        return self._weight(f"{name}.weight", (width,), lambda: table.read()[0])

    def _product(self, name: str, x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
        product = node(name, "MatMul", x, weight, shape=(*shape_of(x)[:-1], width_of(weight)))
        return product if bias is None else node(f"{name}/Add", "Add", product, bias)

    def linear(self, name: str, x: ir.Value, width: int, bias: bool = False, *, like: str = "") -> ir.Value:
        """With `like`, it has that layer's weight."""
        weight = self._weight(f"{like or name}.weight", (width, width_of(x)))
        weight = turned(f"{name}/Transpose", weight, (1, 0))
        return self._product(name, x, weight, self._weight(f"{name}.bias", (width,)) if bias else None)

    def dense(self, name: str, x: ir.Value, width: int, bias: bool = True) -> ir.Value:
        """A linear layer whose weight is kept as [inputs, outputs], so that passes can scale its channels."""
        stored = self.stored(f"{name}.weight", (width, width_of(x)))
        weight = self._weight(f"{name}.weight", (width_of(x), width), lambda: np.ascontiguousarray(stored.read().T))
        return self._product(name, x, weight, self._weight(f"{name}.bias", (width,)) if bias else None)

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
