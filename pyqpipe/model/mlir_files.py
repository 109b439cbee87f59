"""A model on disk: its IR as `.mlir` text, and its weights in a `.safetensors` file beside it."""

import itertools
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from torch_mlir import ir

from pyqpipe.model import header
from pyqpipe.support.files import StrPath, check_output, flush, pending, put_in_place, remove_pending, writing
from pyqpipe.support.text import read_text
from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.context import first_diagnostic
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import packed_size
from qpipe_dialect.store import WeightStore, digest
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.program import Program

FORMAT = 1
_MAX_BRACKETS = 100


def weights_path(path: Path) -> Path:
    return path.with_suffix(".safetensors")


def to_text(program: Program) -> str:
    text: str = program.module.get_asm(enable_debug_info=True, use_local_scope=True)
    return re.sub(r' loc\((unknown|"-":\d+:\d+)\)$', "", text, flags=re.MULTILINE) + "\n"


def check_outputs(path: Path, protect: Iterable[StrPath]) -> None:
    """`model.safetensors` is also the usual name of a checkpoint, which must not be lost."""
    weights = weights_path(path)
    for each in (path, weights):
        check_output(each, protect)
    if weights.exists() and not _is_ours(weights):
        raise Error(
            f"Cannot write {path}: its weights would replace {weights}, which is not pyqpipe's. Give another name."
        )


def _is_ours(weights: Path) -> bool:
    try:
        return WeightStore.open(weights)[1].startswith("weights ")
    except Error:  # It may be a download that is still to be resumed. Ours has its label first.
        with suppress(OSError), weights.open("rb") as file:
            head = file.read(64)
            return not head or b'{"qpipe":"weights ' in head
        return False


def _pending(path: Path, label: str) -> Path:
    return pending(weights_path(path), label.split()[-1])


def _install(path: Path, label: str, text: Path, weights: Path) -> None:
    """The text's rename decides. Until then the old pair is untouched, and after it `load` finds the new weights."""
    if not path.exists():
        put_in_place(weights, weights_path(path))
        put_in_place(text, path)
    else:
        waiting = _pending(path, label)
        was_there = waiting.exists()  # and so the old text may need it
        try:
            flush(weights)
            put_in_place(weights, waiting)
            put_in_place(text, path)
        finally:
            if not text.exists():
                put_in_place(waiting, weights_path(path))
            elif not was_there:
                waiting.unlink(missing_ok=True)
    remove_pending(weights_path(path))


def _label(store: WeightStore) -> str:
    return f"weights {FORMAT} {digest(store[key] for key in sorted(store))}"


def save(program: Program, path: Path, protect: Iterable[StrPath]) -> None:
    check_outputs(path, protect)
    program = program.copy()
    label = _label(program.store)
    write(program.module, header.FORMAT, FORMAT)
    write(program.module, header.WEIGHTS, label)
    with writing(path, weights_path(path), install=partial(_install, path, label)) as (text, weights):
        text.write_text(to_text(program), "utf-8", newline="\n")
        program.store.save(weights, label)


def _check_weights(program: Program, path: Path) -> None:
    """IREE checks neither keys nor sizes."""
    for op in program.all_ops():
        if not isinstance(op, ops.Weight):
            continue
        key, bits, shape = op.key, op.bits, static_shape(op.output)
        wanted = ((packed_size(math.prod(shape), bits),), np.uint8) if bits else (shape, dtype_of(op.output))
        if key not in program.store or (program.store[key].shape, program.store[key].dtype) != wanted:
            raise Error(
                f"{weights_path(path)} has no tensor {key!r} of the type that {path} gives it. Save the model again."
            )


def check_nesting(text: str, path: Path) -> None:
    """MLIR's parser would overflow its stack."""
    bare = re.sub(r'"(?:[^"\\\n]|\\.)*+"|//.*|->', "", text)
    steps = (1 if bracket in "([{<" else -1 for bracket in re.findall(r"[][(){}<>]", bare))
    if max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0)), default=0) > _MAX_BRACKETS:
        raise Error(f"{path} nests more than {_MAX_BRACKETS} brackets, which is the limit. Save the model again.")


def _open_weights(path: Path, wanted: object) -> tuple[WeightStore, list[str]]:
    """The weights whose label is `wanted`, and notices."""
    weights, notices = weights_path(path), []
    if re.fullmatch(r"weights \d+ [0-9a-f]{64}", str(wanted)) and os.path.exists(
        waiting := _pending(path, str(wanted))
    ):
        with suppress(Error):
            if WeightStore.open(weights)[1] == wanted:
                waiting = weights
        if waiting != weights:
            notices.append(
                f"the save of {path} was cut short, and its weights are in {waiting}. Rename that to {weights.name}"
            )
            weights = waiting
    store, label = WeightStore.open(weights)
    if not label:
        raise Error(f"{weights} was not written by pyqpipe, so it is not the weights of {path}. Put those beside it.")
    if label != wanted:
        raise Error(f"{weights} holds the weights of another model than {path}. Keep the two files together.")
    try:
        whole = label == _label(store)
    except Exception:  # NumPy and safetensors refuse a damaged type or shape in several ways.
        whole = False
    if not whole:
        raise Error(f"{weights} is damaged: its checksum is wrong. Copy it again, or save the model again.")
    return store, notices


def load(path: Path) -> Program:
    text = read_text(path)
    version = re.search(rf"{header.FORMAT} = (\d+)", text)  # before parsing, since a newer file may not parse
    if not version:
        raise Error(f"{path} is not a model that pyqpipe saved. Make one with `pyqpipe compress`.")
    if int(version[1]) != FORMAT:
        raise Error(f"{path} has format {version[1]}, and this pyqpipe reads format {FORMAT}. Upgrade pyqpipe.")
    check_nesting(text, path)
    try:
        module = ir.Module.parse(text).operation.clone(ip=False)
    except ir.MLIRError as error:
        raise Error(
            f"{path} is damaged or truncated: {first_diagnostic(error)}. Mend it, or save the model again."
        ) from None
    store, notices = _open_weights(path, read(module, header.WEIGHTS))
    write(module, header.WEIGHTS, None)
    program = Program(module, store)
    program.notices += notices
    try:
        signature = header.signature_of(program)
    except (KeyError, TypeError, ValueError):
        raise Error(f"{path} has a damaged {header.SIGNATURE}. Save the model again.") from None
    if (len(signature.inputs), len(signature.outputs)) != (
        len(program.body.arguments),
        len(program.terminator.operands),
    ):
        raise Error(f"In {path}, {header.SIGNATURE} does not match the function. Save the model again.")
    _check_weights(program, path)
    return program
