"""What a module says about itself, in attributes at its top."""

from dataclasses import replace

from pyqpipe.model.index_bounds import index_bounds
from pyqpipe.session.signature import Signature
from qpipe_dialect.attributes import read
from qpipe_passes.program import Program

FORMAT = "qpipe.format"
SIGNATURE = "qpipe.signature"
SOURCE = "qpipe.source"  # a digest of the ONNX model that it came from
SOURCE_BYTES = "qpipe.source_bytes"
WEIGHTS = "qpipe.weights"  # in a saved file: the label of its .safetensors
OPSET = "torch.onnx_meta.opset_version"  # on the function


def signature_of(program: Program) -> Signature:
    stored = Signature.from_json(read(program.module, SIGNATURE))
    inputs = (
        replace(spec, bounds=spec.bounds or index_bounds(program, argument))
        for spec, argument in zip(stored.inputs, program.body.arguments, strict=False)
    )
    return replace(stored, inputs=(*inputs, *stored.inputs[len(program.body.arguments) :]))
