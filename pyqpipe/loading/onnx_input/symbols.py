"""Dimensions, and the small integer tensors that are computed from them, as SymPy expressions."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy  # type: ignore[import-untyped]

Size: TypeAlias = Any
"""An `int`, or a SymPy expression if it is known only at run time."""

INTEGER_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_ELEMENTS = 64
_MAX_NAME = 100  # Longer expressions help nobody, and could grow with every node.
_ANONYMOUS = "?"


def is_static(size: Size) -> bool:
    return isinstance(size, int)


def is_size(size: Size) -> bool:
    """Whether `size` cannot be negative, and so cannot mean "the rest" or "from the end"."""
    return size >= 0 if is_static(size) else bool(size.is_nonnegative)


def plain(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer | np.integer | np.bool_ | bool) else size


class Symbols:
    """What is known of a graph's values beyond their types. An `ir.Shape` holds each expression by its name."""

    def __init__(self) -> None:
        self._counter = itertools.count()
        self._expressions: dict[str, Size] = {}
        self._names: dict[Size, str] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self._sources: dict[Size, frozenset[Size]] = {}
        self._clamped: dict[Size, Size] = {}

    def new_size(self) -> Size:
        return sympy.Symbol(f"{_ANONYMOUS}{next(self._counter)}", integer=True, nonnegative=True)

    def new_integer(self) -> Size:
        return sympy.Symbol(f"{_ANONYMOUS}i{next(self._counter)}", integer=True)

    def shape(self, value: ir.Value | None) -> list[Size] | None:
        if value is None or value.shape is None:
            return None
        return [self.size(dim if isinstance(dim, int) else dim.value) for dim in value.shape]

    def size(self, dim: int | str | None) -> Size:
        if not isinstance(dim, str):
            return self.new_size() if dim is None else dim
        if dim not in self._expressions:
            self._expressions[dim] = sympy.Symbol(dim, integer=True, nonnegative=True)
        return self._expressions[dim]

    def set_shape(self, value: ir.Value, sizes: Iterable[Size] | None) -> None:
        value.shape = None if sizes is None else ir.Shape([self._dim(plain(size)) for size in sizes])

    def _dim(self, size: Size) -> int | str:
        if is_static(size):
            return size
        if size not in self._names:
            name = str(size)
            # An input's dimension may be called "past + 1" with nothing to say that it is that sum.
            if not size.is_Symbol and (len(name) > _MAX_NAME or name in self._expressions):
                name = str(stand_in := self.new_size())
                self._expressions[name] = stand_in
            else:
                self._expressions[name] = size
            self._names[size] = name
        return self._names[size]

    def forget_anonymous(self, value: ir.Value) -> None:
        """Leave only the names that come from the model's own."""
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([None if _ANONYMOUS in str(dim) else dim for dim in value.shape])

    def contents(self, value: ir.Value | None) -> np.ndarray | None:
        """The elements of a small tensor of integers or booleans, with a symbol for each that is unknown."""
        if value is None or not self.can_track(value):
            return None
        if value not in self._contents:
            assert value.shape is not None
            if value.const_value is not None:
                self.set_contents(value, value.const_value.numpy())
            else:
                shape = value.shape.numpy()
                self.set_contents(value, np.array([self.new_integer() for _ in np.ndindex(shape)], object))
        return self._contents[value]

    def set_contents(self, value: ir.Value, elements: np.ndarray | None) -> None:
        if elements is None:
            self._contents.pop(value, None)
        else:
            assert value.shape is not None
            sizes = [plain(element) for element in elements.flat]
            sizes = [
                size if is_static(size) or size.is_Atom or size.count_ops() < 16 else self.new_integer()
                for size in sizes
            ]
            self._contents[value] = np.array(sizes, object).reshape(value.shape.numpy())

    def known_array(self, value: ir.Value) -> np.ndarray | None:
        """The contents of `value`, if they were worked out and hold no symbol."""
        elements = self._contents.get(value)
        if elements is None or value.dtype is None or not all(is_static(element) for element in elements.flat):
            return None
        return elements.astype(np.int64).astype(value.dtype.numpy())

    @staticmethod
    def can_track(value: ir.Value) -> bool:
        return (
            isinstance(value.type, ir.TensorType)
            and value.dtype in (*INTEGER_TYPES, ir.DataType.BOOL)
            and value.shape is not None
            and value.shape.is_static()
            and np.prod(value.shape.numpy(), dtype=object) <= _MAX_ELEMENTS
        )

    def clamp(self, size: Size, limit: Size) -> Size:
        """The smaller of two sizes."""
        if is_size(plain(limit - size)):
            return size
        if is_size(plain(size - limit)):
            return limit
        result = sympy.Min(size, limit)
        if is_static(size) != is_static(limit):
            bound, free = (size, limit) if is_static(size) else (limit, size)
            if bound > 1:
                self._clamped[result] = free
        return result

    def must_equal(self, size: Size, whole: Size) -> bool:
        """Whether `size` broadcasts to `whole` only by being equal to it."""
        return bool(size == whole or self._clamped.get(size) == whole)

    def broadcast(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        rank = max(len(shape) for shape in shapes)
        padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
        return [self._broadcast(sizes) for sizes in zip(*padded, strict=True)]

    def _broadcast(self, sizes: Sequence[Size]) -> Size:
        distinct = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
        if len(distinct) == 1:
            return distinct[0]
        if static := [size for size in distinct if is_static(size)]:
            return static[0]
        sources = frozenset().union(*(self._sources.get(size, {size}) for size in distinct))
        # A table of positions cut to the sequence's length broadcasts with the sequence only if it was long enough.
        sources = frozenset(size for size in sources if self._clamped.get(size) not in sources)
        if len(sources) == 1:
            return next(iter(sources))
        # Either size may be 1, so the result is neither. But it is the same each time that these sizes meet.
        if sources not in self._broadcasts:
            self._broadcasts[sources] = result = self.new_size()
            if len(sources) <= _MAX_ELEMENTS:
                self._sources[result] = sources
        return self._broadcasts[sources]
