"""What a module says about itself, in attributes at its top."""

from pyqpipe.signature import Signature
from qpipe_dialect.attributes import read
from qpipe_passes.program import Program

FORMAT = "qpipe.format"
SIGNATURE = "qpipe.signature"
SOURCE = "qpipe.source"  # a digest of the ONNX model that it came from
SOURCE_BYTES = "qpipe.source_bytes"
WEIGHTS = "qpipe.weights"  # in a saved file: the label of its .safetensors
OPSET = "torch.onnx_meta.opset_version"  # on the function


def signature_of(program: Program) -> Signature:
    return Signature.from_json(read(program.module, SIGNATURE))
