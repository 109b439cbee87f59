"""`load`: a model from ONNX, from PyTorch, from a checkpoint, or from the files that `Model.save` wrote."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from pyqpipe.loading import checkpoints, torch_input
from pyqpipe.loading.onnx_import import import_model
from pyqpipe.loading.onnx_input import read_model
from pyqpipe.model import Model, mlir_files
from pyqpipe.session.compiled import Compiled
from pyqpipe.support.files import StrPath
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error

Source = StrPath | onnx.ModelProto | Model
Shapes = Mapping[str, Sequence[int]]

_ON_THE_HUB = re.compile(r"(?:https?:/[^/]+/)?(\w[\w.-]*/[\w.-]+)(?<!\.onnx|\.mlir|\.vmfb)", re.IGNORECASE)


def load(
    source: Source | Any,
    shapes: Shapes | None = None,
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    check_float: bool = True,
) -> Model:
    """Reads ONNX (a file or a `ModelProto`), a saved `.mlir`, or PyTorch (a module, an exported program or a `.pt2`).

    A checkpoint is its folder, or "hf:OWNER/NAME[@REVISION]". Its preprocessing, pooling and labels come too.

    `shapes` fixes dynamic dimensions. A module is traced on `example_inputs`: a tensor, a tuple, or a dict by the
    names in its `forward`. It keeps their shapes, except where `dynamic_shapes`, as in `torch.export`, frees them.
    Without `check_float`, the steps that get samples do not compare the model with ONNX Runtime.
    """
    if not check_float:
        model = load(source, shapes, example_inputs=example_inputs, dynamic_shapes=dynamic_shapes)
        return replace(model, check_float=False)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if torch_input.is_torch(source) or (path and path.suffix.lower() == ".pt2"):
        return torch_input.read_torch(path or source, shapes, example_inputs, dynamic_shapes)
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | Model):
        raise Error(
            f"Cannot load a model from {type(source).__name__}. Give a path, an onnx.ModelProto or a torch.nn.Module."
        )
    if example_inputs is not None or dynamic_shapes is not None:
        raise Error("example_inputs and dynamic_shapes are for PyTorch modules. Fix other models' sizes with shapes=.")
    if path and checkpoints.is_checkpoint(path):
        return checkpoints.read_checkpoint(path, shapes)
    if path and not path.exists() and (name := _ON_THE_HUB.fullmatch(path.as_posix())):
        raise Error(f"{source}: there is no such file. Check the path, or for a model on the hub, write hf:{name[1]}.")
    if path and path.suffix.lower() == ".vmfb":
        raise Error(f"{path} is already compiled. Give the .onnx or .mlir file that it was made from.")
    if isinstance(source, Model):
        model = source
    elif path and path.suffix.lower() == ".mlir":
        with ir_context():
            model = Model(mlir_files.load(path), sources=(path, mlir_files.weights_path(path)))
    else:
        clean, proto = read_model(source, shapes), source if isinstance(source, onnx.ModelProto) else None
        with ir_context():
            return Model(import_model(clean), sources=(path,) if path else (), original=path, proto=proto)
    fixed = {spec.name: spec.shape for spec in model.signature.inputs}
    if any(fixed.get(name) != tuple(shape) for name, shape in (shapes or {}).items()):
        inputs = "; ".join(map(str, model.signature.inputs))
        raise Error(
            f"Shapes are fixed when the ONNX file is read, and this model has {inputs}. Start from the ONNX file."
        )
    return model


def load_or_open(source: Source | Compiled) -> Model | Compiled:
    """Like `load`, for the callers that also take a compiled model or its `.vmfb` file."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".vmfb":
        return Compiled(source)
    return source if isinstance(source, Compiled) else load(source)
