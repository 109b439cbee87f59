"""A model between loading and compiling."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from pyqpipe.model import header, mlir_files
from pyqpipe.model.onnx_export.files import save_onnx
from pyqpipe.model.summary import Summary, summarize
from pyqpipe.session.signature import Signature
from pyqpipe.support.files import StrPath
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.plan.cures import Cures
from qpipe_passes.program import ATTACHED, Program


def check_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".mlir", ".onnx"):
        raise Error(f"Cannot write {path}: a model is saved as .mlir or .onnx. For a .vmfb, compile it.")
    return suffix


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """IR and its weights. No call changes a model: each returns a new one."""

    program: Program
    sources: tuple[Path, ...] = ()  # the files that it was read from, which it never overwrites
    original: Path | None = None  # the ONNX file that it still equals
    proto: onnx.ModelProto | None = None  # the same, for a model that came from no ONNX file
    check_float: bool = True  # whether it is compared with ONNX Runtime when there are samples
    pooled_from: tuple[str, ...] = ()  # the outputs of its ONNX source, if it goes on from those to pool them
    cures: Cures | None = None  # what `compress` chose for it. Files do not hold that

    @property
    def source(self) -> Path | onnx.ModelProto | None:
        return self.original or self.proto

    @property
    def signature(self) -> Signature:
        with ir_context():
            return header.signature_of(self.program)

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(self.program.notices)

    def attached(self, name: str) -> bytes | None:
        """A file that travels with the model, such as its tokenizer.json."""
        with ir_context():
            return self.program.attached(name)

    def summary(self) -> Summary:
        """The size before and after, the share of multiplies in integers, and each skip with its reason."""
        with ir_context():
            return replace(summarize(self.program), cures=self.cures)

    def save(self, path: StrPath, *, exact: bool = False, signed_weights: bool = False) -> tuple[str, ...]:
        """Writes `.mlir`, with a `.safetensors` file beside it, or `.onnx`. Returns notices.

        ONNX Runtime runs a convolution in integers only if its bias is int32 and its result is quantized, so the
        ONNX file quantizes those too. With `exact`, it adds nothing, and is the file that `validate` simulates.
        Its 8-bit weights are uint8, which is right on every processor. `signed_weights` keeps them int8.
        """
        path = Path(path)
        with ir_context():
            if check_suffix(path) == ".onnx":
                notices = save_onnx(
                    self.program, path, exact=exact, signed_weights=signed_weights, protect=self.sources
                )
                lost = "an ONNX file carries no tokenizer, preprocessing or labels. The .mlir and the .vmfb do"
                return (*notices, lost) if read(self.program.module, ATTACHED) else notices
            mlir_files.save(self.program, path, self.sources)
        return ()

    def __str__(self) -> str:
        with ir_context():
            return mlir_files.to_text(self.program)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.signature.inputs, self.signature.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"
