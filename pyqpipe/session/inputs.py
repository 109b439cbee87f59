"""Checks of the user's arrays against a model's inputs, for `Session` and for samples."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error, suggest

Shape = tuple[int, ...]

# For each kind of input, the kinds of array that may stand in for it.
_ACCEPTED_KINDS = {"f": "fb", "i": "iub", "u": "iub", "b": "iub", "c": "cf"}


def check_inputs(arrays: Mapping[str, Any], specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    """The arrays in the order of `specs`, contiguous and of the model's types."""
    check_mapping(arrays, specs)
    check_names(arrays, specs)
    checked = [convert(as_array(arrays[spec.name], spec.name), spec) for spec in specs]
    check_shapes([array.shape for array in checked], specs)
    return checked


def check_mapping(arrays: Any, specs: Sequence[TensorSpec]) -> None:
    if not isinstance(arrays, Mapping):
        example = ", ".join(f"{spec.name!r}: array" for spec in specs)
        raise Error(f"Inputs go by name, not as {type(arrays).__name__}. Pass a dict: {{{example}}}.")


def check_names(names: Collection[str], specs: Sequence[TensorSpec]) -> None:
    missing = [spec.name for spec in specs if spec.name not in names]
    if not missing and len(names) == len(specs):
        return
    known = [spec.name for spec in specs]
    for name in names:
        if name not in known:
            remedy = suggest(str(name), missing) if missing else "Leave it out."
            raise Error(f"The model has no input {name!r}. {remedy}")
    raise Error(f"Input {missing[0]!r} is missing. Give an array for each of: {', '.join(known)}.")


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which may track gradients, lie on a GPU, or be bfloat16
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{name!r} cannot be read as an array ({error}). Give a rectangular NumPy array.") from error


def check_dtype(dtype: np.dtype, spec: TensorSpec) -> None:
    """Refuse a type whose conversion would hide a mistake."""
    wanted = np.dtype(spec.dtype)
    if dtype.kind in _ACCEPTED_KINDS.get(wanted.kind, wanted.kind) or dtype.name == spec.declared:
        return
    if dtype == np.uint8 and wanted.kind == "f":
        remedy = f"If these are pixels from 0 to 255, scale and normalize them as in training, as {wanted}."
    elif dtype.kind in "US" and wanted.kind in "iu":
        remedy = "Tokenize the text first."
    elif dtype.kind in "iuf":
        remedy = f"Check that this is the right array, and if so convert it with .astype('{wanted}')."
    else:
        remedy = "Give an array of numbers."
    raise Error(f"Input {spec.name!r} has type {dtype.name}, but the model takes {wanted}. {remedy}")


def convert(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """`array` in C order and in the input's type. It is copied only if it has to be."""
    converted = _in_type(array, spec)
    if spec.bounds and converted.size:
        for value in (int(converted.min()), int(converted.max())):
            if not spec.bounds[0] <= value <= spec.bounds[1]:
                raise Error(
                    f"Input {spec.name!r} holds {value}, but it indexes a table of {spec.bounds[1] + 1} rows. "
                    "Check that it comes from this model's own tokenizer or vocabulary."
                )
    return converted


def _in_type(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if array.dtype == spec.dtype:
        return np.asarray(array, order="C")
    check_dtype(array.dtype, spec)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        converted = array.astype(spec.dtype, order="C")
    lost = np.isinf(converted) & np.isfinite(array) if converted.dtype.kind in "fc" else converted != array
    if lost.any():
        raise Error(
            f"Input {spec.name!r} holds {array[lost].flat[0]}, which does not fit the model's {spec.dtype}. "
            "Check that this is the right array."
        )
    return converted


def fits(shape: Shape, wanted: Sequence[int | str]) -> bool:
    return shape == wanted or (
        len(shape) == len(wanted)
        and all(isinstance(dim, str) or dim == size for size, dim in zip(shape, wanted, strict=True))
    )


def check_shapes(shapes: Sequence[Shape], specs: Sequence[TensorSpec]) -> None:
    """Check ranks and fixed sizes, and that dimensions of one name agree: compiled code takes that on trust."""
    seen: dict[str, tuple[int, str]] = {}
    for shape, spec in zip(shapes, specs, strict=True):
        if shape == spec.shape:
            continue
        if not fits(shape, spec.shape):
            raise shape_error(shape, spec)
        for size, dim in zip(shape, spec.shape, strict=True):
            if isinstance(dim, str) and dim != "?":
                first_size, first_name = seen.setdefault(dim, (size, spec.name))
                if size != first_size:
                    raise Error(
                        f"Dimension {dim!r} is {first_size} in input {first_name!r} but {size} in input "
                        f"{spec.name!r}. Make them equal."
                    )


def shape_error(shape: Shape, spec: TensorSpec, remedy: str = "") -> Error:
    """The error for a shape that does not fit, with the likeliest cause, or else `remedy`."""
    if len(shape) >= 3 and len(spec.shape) >= 4 and not fits(shape[-3:], spec.shape[-3:]):
        first, second, third = shape[-3:]
        if fits((third, first, second), spec.shape[-3:]):
            remedy = "It looks channels-last, and the model is channels-first: use np.moveaxis(array, -1, -3)."
        elif fits((second, third, first), spec.shape[-3:]):
            remedy = "It looks channels-first, and the model is channels-last: use np.moveaxis(array, -3, -1)."
    if not remedy and fits((1, *shape), spec.shape):
        remedy = "Add the batch axis: array[None]."
    return Error(
        f"Input {spec.name!r} has shape {list(shape)}, but the model takes [{', '.join(map(str, spec.shape))}]. "
        + (remedy or "Give an array of that shape, or compile the model for this one.")
    )
