"""Hands scales and zero points to a kernel at run time, so that layers that differ only in those share its code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from qpipe_dialect.records import Quantization, Step
from qpipe_passes.lower.expr import Expr

Holder = TypeVar("Holder")


@dataclass(frozen=True, eq=False)
class Coding:
    """Stands in for a `Quantization`. A zero point of 0 stays a number, since it saves instructions."""

    dtype: str
    limits: tuple[int, int]
    scale: Expr
    reciprocal: Expr
    zero_point: Expr | int


def _converted(item: Any, convert: Callable[[Quantization], Any]) -> Any:
    if isinstance(item, Quantization):
        return convert(item)
    if isinstance(item, Step):
        return replace(item, quantization=_converted(item.quantization, convert))
    return tuple(_converted(each, convert) for each in item) if isinstance(item, tuple) else item


def _in_fields(holder: Any, convert: Callable[[Quantization], Any]) -> Any:
    return replace(holder, **{each.name: _converted(getattr(holder, each.name), convert) for each in fields(holder)})


def take_out(holder: Holder) -> tuple[Holder, list[int]]:
    """A dataclass without the numbers of its quantizations, and those numbers' bits."""
    words: list[int] = []

    def blank(each: Quantization) -> Quantization:
        words.extend(np.array([each.scale, each.reciprocal], np.float32).view(np.uint32).tolist())
        words.append(each.zero_point - each.limits[0])
        return Quantization(each.dtype, 1.0, int(each.zero_point != 0))

    return _in_fields(holder, blank), words


def put_back(holder: Holder, words: Iterator[Expr]) -> Holder:
    def bound(each: Quantization) -> Coding:
        scale, reciprocal, zero_point = (next(words).astype(np.int32) for _ in range(3))
        floats = scale.view(np.float32), reciprocal.view(np.float32)
        return Coding(each.dtype, each.limits, *floats, zero_point + each.limits[0] if each.zero_point else 0)

    return _in_fields(holder, bound)
