"""PyTorch modules and `.pt2` files, which come in through PyTorch's own ONNX exporter."""

import contextlib
import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.loading.module_names import name_by_modules, scopes_in_metadata
from pyqpipe.loading.onnx_import import import_model
from pyqpipe.loading.onnx_input import read_model
from pyqpipe.model import Model
from pyqpipe.support.extras import require
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error

_OPSET = 20


def is_torch(source: object) -> bool:
    """Whoever holds a module has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def read_torch(
    source: Any, shapes: Mapping[str, Sequence[int]] | None, example_inputs: Any, dynamic_shapes: Any
) -> Model:
    """From a module, an `ExportedProgram` or the path of one."""
    torch = require("torch", "torch", "Reading a PyTorch model")
    notices = []
    with quiet():
        if isinstance(source, torch.nn.Module):
            if source.training:
                notices.append("The module was in training mode, and is taken as it is after .eval().")
            program = _trace(torch, source, example_inputs, dynamic_shapes)
        elif example_inputs is not None or dynamic_shapes is not None:
            raise Error("An exported program has its own shapes. Leave out example_inputs and dynamic_shapes.")
        else:
            program = _read(torch, source) if isinstance(source, Path) else source
        with explained("PyTorch cannot convert the model to ONNX", "Replace that part of the model."):
            options: dict[str, Any] = {
                "opset_version": _OPSET,
                "verbose": False,
                "output_names": _output_names(program),
            }
            options["dynamic_shapes"] = dynamic_shapes  # for their names
            proto = torch.onnx.export(program, dynamo=True, **options).model_proto
    clean = read_model(proto, shapes)
    name_by_modules(clean.model.graph, scopes_in_metadata(proto), program.state_dict)
    with ir_context():
        model = Model(import_model(clean), sources=(source,) if isinstance(source, Path) else (), proto=proto)
    model.program.notices[:0] = notices
    return model


def _read(torch: Any, path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    with file, explained(f"PyTorch cannot read {path}", "Save it again with torch.export.save."):
        return torch.export.load(file)


def _trace(torch: Any, module: Any, example: Any, dynamic_shapes: Any) -> Any:
    if example is None:
        raise Error("A PyTorch module needs an input to be traced: pyqpipe.load(module, example_inputs=(x,)).")

    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    named = {name: tensor(value) for name, value in example.items()} if isinstance(example, Mapping) else None
    listed = (
        () if named is not None else tuple(map(tensor, example if isinstance(example, tuple | list) else [example]))
    )
    dynamic = torch.export.Dim.DYNAMIC  # Only the ONNX exporter takes a name for a dimension.
    dynamic_shapes = torch.utils._pytree.tree_map_only(str, lambda _: dynamic, dynamic_shapes)
    modes = [(part, part.training) for part in module.modules()]
    try:
        with explained("PyTorch cannot trace the module", "Check example_inputs, and that torch.export takes it."):
            return torch.export.export(module.eval(), listed, named, dynamic_shapes=dynamic_shapes, strict=False)
    finally:
        for part, training in modes:
            part.training = training


def _output_names(program: Any) -> list[str]:
    """The keys of the dict that the module returns, or else `output`, or `output_0` and so on."""

    def leaves(spec: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if spec.is_leaf():
            yield path
        keys = spec.context if isinstance(spec.context, list) else []
        named = len(keys) == spec.num_children and all(isinstance(key, str) for key in keys)
        for index in range(spec.num_children):
            step = (keys[index],) if named else (str(index),) if path else (f"output_{index}",)
            yield from leaves(spec.child(index), path + step)

    signature = program.graph_signature
    paths = zip(leaves(program.call_spec.out_spec, ()), signature.user_outputs, strict=True)
    names = [".".join(path) or "output" for path, output in paths if output is not None]
    return [f"{name}_output" if name in signature.user_inputs else name for name in names]


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = re.sub(r"\x1b\[\d+m", "", str(cause)).strip().partition("\n")[0][:300].rstrip(". ")
        raise Error(f"{what}: {reason or type(cause).__name__}. {remedy}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the whole graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
