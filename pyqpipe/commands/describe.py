"""The command that describes a model's weights."""

import pyqpipe
from pyqpipe.commands.options import Json, ModelPath, Shapes, parse_shapes, show


def inspect(model: ModelPath, shape: Shapes = None, as_json: Json = False) -> None:
    """List each weight's shape, encoding, bytes, zeros, distinct values, error and readers."""
    result = pyqpipe.inspect(pyqpipe.load(model, parse_shapes(shape)))
    show(as_json, result.to_dict(), str(result))


COMMANDS = (inspect,)
