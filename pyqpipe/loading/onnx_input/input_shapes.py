"""Fixes the dimensions of a model's inputs."""

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from pyqpipe.loading.onnx_input.checks import unsupported_kind
from qpipe_dialect.errors import Error, suggest

# What some exporters write for any dynamic dimension. They do not say that two dimensions are equal.
_PLACEHOLDERS = {"", "?", "-1", "None", "unk", "unknown"}


def fix_input_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    """Apply `shapes`, and carry each named dimension that it fixes to the other inputs."""
    inputs = {str(value.name): value for value in graph.inputs}
    for value in inputs.values():
        if value.shape is not None:
            value.shape = ir.Shape([_declared(dim) for dim in value.shape])
    fixed: dict[str, tuple[int, str]] = {}
    for name, requested in shapes.items():
        if name not in inputs:
            raise Error(f"a shape is given for {name!r}, which is not an input. {suggest(str(name), inputs)}")
        _fix(inputs[name], _sizes(name, requested), fixed)
    for name, value in inputs.items():
        kind = "of no known type" if value.type is None else unsupported_kind(value.type)
        if kind:
            raise Error(f"the input {name!r} is {kind}. Export the model with tensors of numbers as its inputs.")
        if value.shape is None:
            raise Error(f"the input {name!r} has no declared rank. Give its shape, as in --shape {name}=1x128.")
        value.shape = ir.Shape(
            [fixed[str(dim)][0] if str(dim) in fixed and not isinstance(dim, int) else dim for dim in value.shape]
        )


def _declared(dim: int | ir.SymbolicDim) -> int | ir.SymbolicDim | None:
    unknown = dim < 0 if isinstance(dim, int) else dim.value in _PLACEHOLDERS
    return None if unknown else dim


def _sizes(name: str, requested: Sequence[int]) -> list[int | ir.SymbolicDim]:
    """A symbol leaves its dimension as it was declared."""
    sizes: list[int | ir.SymbolicDim]
    try:
        sizes = [size if isinstance(size, ir.SymbolicDim) else operator.index(size) for size in requested]
    except TypeError:
        sizes = [-1]
    if any(isinstance(size, int) and not 0 <= size < 2**63 for size in sizes):
        raise Error(f"the shape given for {name!r}, {requested!r}, is not a list of sizes. Write it like (1, 128).")
    return sizes


def _fix(value: ir.Value, sizes: list[int | ir.SymbolicDim], fixed: dict[str, tuple[int, str]]) -> None:
    """Set the shape of `value`, and record in `fixed` the size of each name and the input that gave it."""
    name, declared = str(value.name), value.shape
    if declared is not None:
        if len(declared) != len(sizes):
            raise Error(
                f"the input {name!r} has the shape {declared}. Give {len(declared)} dimensions, not {len(sizes)}."
            )
        for axis, (dim, size) in enumerate(zip(declared, sizes, strict=True)):
            if isinstance(size, ir.SymbolicDim):
                sizes[axis] = dim
            elif isinstance(dim, int):
                if dim != size:
                    raise Error(
                        f"dimension {axis} of the input {name!r} is fixed at {dim}, so it cannot be {size}. "
                        "Give that size, or export the model with this dimension dynamic."
                    )
            elif dim.value is not None:
                earlier, origin = fixed.setdefault(dim.value, (size, name))
                if earlier != size:
                    raise Error(
                        f"the dimension {dim.value!r} is given as {earlier} for {origin!r} and as {size} for "
                        f"{name!r}. Give it one size."
                    )
    value.shape = ir.Shape(sizes)
