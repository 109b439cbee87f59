"""`load`: a model from ONNX, or from the files that `Model.save` wrote."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from pyqpipe import mlir_files
from pyqpipe.files import StrPath
from pyqpipe.model import Model
from pyqpipe.onnx_import import import_model
from pyqpipe.onnx_input import read_model
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error

Source = StrPath | onnx.ModelProto | Model
Shapes = Mapping[str, Sequence[int]]


def load(source: Source, shapes: Shapes | None = None) -> Model:
    """Reads an ONNX file or `ModelProto`, or a saved `.mlir`. `shapes` fixes dynamic dimensions of an ONNX model."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | Model):
        raise Error(f"Cannot load a model from {type(source).__name__}. Give a path or an onnx.ModelProto.")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() == ".vmfb":
        raise Error(f"{path} is already compiled. Give the .onnx or .mlir file that it was made from.")
    if isinstance(source, Model):
        model = source
    elif path and path.suffix.lower() == ".mlir":
        with ir_context():
            model = Model(mlir_files.load(path), sources=(path, mlir_files.weights_path(path)))
    else:
        clean = read_model(source, shapes)
        with ir_context():
            return Model(import_model(clean), sources=(path,) if path else (), original=path)
    fixed = {spec.name: spec.shape for spec in model.signature.inputs}
    if any(fixed.get(name) != tuple(shape) for name, shape in (shapes or {}).items()):
        inputs = "; ".join(map(str, model.signature.inputs))
        raise Error(
            f"Shapes are fixed when the ONNX file is read, and this model has {inputs}. Start from the ONNX file."
        )
    return model
