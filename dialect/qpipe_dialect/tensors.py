"""Tensor types, seen as a shape and a NumPy dtype."""

import functools
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect.errors import Error

Shape = tuple[int | None, ...]  # None is a dynamic dimension
Size = TypeVar("Size")

_ELEMENTS = {
    np.dtype(np.bool_): "i1",
    **{np.dtype(f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"int{bits}"): f"si{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}


def tensor_type(shape: Sequence[int | None], dtype: DTypeLike) -> ir.Type:
    if np.dtype(dtype) not in _ELEMENTS:
        raise Error(f"tensors of type {np.dtype(dtype)} are not supported. Export the model in float32.")
    sizes = ",".join("?" if size is None else str(size) for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{_ELEMENTS[np.dtype(dtype)]}>")


@functools.cache
def _parse(kind: ir.Type) -> tuple[Shape, np.dtype] | None:
    # The bindings do not expose the parts of torch's types, so they are read from the printed form.
    found = re.fullmatch(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>", str(kind))
    if not found or found[2] not in _DTYPES:
        return None
    return tuple(None if size == "?" else int(size) for size in found[1].split(",") if size), _DTYPES[found[2]]


def _parts(value: ir.Value) -> tuple[Shape, np.dtype]:
    if parts := _parse(value.type):
        return parts
    raise Error(f"{value.type} is not a tensor of known rank and element type")


def is_tensor(value: ir.Value) -> bool:
    return _parse(value.type) is not None


def shape_of(value: ir.Value) -> Shape:
    return _parts(value)[0]


def static_shape(value: ir.Value) -> tuple[int, ...]:
    shape = shape_of(value)
    if None in shape:
        raise Error(f"{value.type} must have a fixed shape")
    return tuple(size for size in shape if size is not None)


def dtype_of(value: ir.Value) -> np.dtype:
    return _parts(value)[1]


def is_float32(value: ir.Value) -> bool:
    return is_tensor(value) and dtype_of(value) == np.float32


def is_float16(value: ir.Value) -> bool:
    return is_tensor(value) and dtype_of(value) == np.float16


def heads_first(shape: Sequence[Size], tokens_first: bool) -> tuple[Size, ...]:
    """An attention tensor's sizes as [batch, head, token, feature]. The same swap leads back."""
    return (shape[0], shape[2], shape[1], shape[3]) if tokens_first else tuple(shape)
