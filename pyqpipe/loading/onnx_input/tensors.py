"""Takes tensors out of a proto, or maps them from external data."""

import hashlib
import mmap
import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qpipe_dialect.errors import Error

DIGEST = "pyqpipe.digest"
"""The key, in a source tensor's `meta`, of the hash of its type, shape and contents."""
MAPPED = "pyqpipe.mapped"
"""The key, in a tensor's `meta`, that says that its data is on disk and should stay there."""

# Smaller tensors are read at once: each mapped file holds a descriptor open, and some models have a file per tensor.
_MIN_MAPPED_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 22


class TensorReader:
    """Reads the tensors of the model at `path`, or of a proto if there is none.

    `onnx_ir.ExternalTensor` is not kept: it maps the file again for each tensor, and refuses the links of a cache.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._sizes: dict[Path, int] = {}
        self._maps: dict[Path, mmap.mmap] = {}

    @property
    def external_bytes(self) -> int:
        return sum(self._sizes.values())

    def read(self, source: ir.TensorProtocol) -> ir.TensorProtocol:
        try:
            return self._read(source)
        except (ValueError, TypeError, AssertionError) as error:
            raise Error(
                f"the data of the tensor {source.name!r} does not fit its type and shape. Export the model again."
            ) from error
        except OSError as error:
            raise Error(
                f"the external data of {source.name!r} cannot be read ({error.strerror}). Check the file's permissions."
            ) from error

    def _read(self, source: ir.TensorProtocol) -> ir.TensorProtocol:
        shape = source.shape.numpy()
        if any(size < 0 for size in shape):
            raise ValueError("negative dimension")
        digest = hashlib.sha256(ascii((int(source.dtype), shape)).encode())
        tensor: ir.TensorProtocol
        if source.dtype == ir.DataType.STRING:
            strings = list(source.numpy().flat)
            digest.update(ascii(strings).encode())
            tensor = ir.StringTensor(strings, shape=ir.Shape(shape), name=source.name)
        elif isinstance(source, ir.ExternalTensor):
            tensor = self._read_external(source, digest)
        else:
            data = source.tobytes() if source.size else b""
            digest.update(data)
            tensor = _view(source, np.frombuffer(data, np.uint8))
        tensor.meta[DIGEST] = digest.hexdigest()
        return tensor

    def _read_external(self, source: ir.ExternalTensor, digest: "hashlib._Hash") -> ir.TensorProtocol:
        path = self._locate(os.fspath(source.location))
        offset, length = source.offset or 0, source.nbytes
        if offset < 0 or (source.length and source.length != length):
            raise ValueError("wrong extent")
        self._sizes[path] = size = path.stat().st_size
        if offset + length > size:
            raise Error(
                f"its external data {source.location!r} is truncated: it has {size:,} bytes, and {source.name!r} ends "
                f"at {offset + length:,}. Copy or download that file again."
            )
        with path.open("rb") as file:
            file.seek(offset)
            if length < _MIN_MAPPED_BYTES:
                data = file.read(length)
                digest.update(data)
                return _view(source, np.frombuffer(data, np.uint8))
            # Hashing through the map would make every page resident.
            for start in range(0, length, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, length - start)))
            if path not in self._maps:
                self._maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        tensor = _view(source, np.frombuffer(self._maps[path], np.uint8, length, offset))
        tensor.meta[MAPPED] = True
        return tensor

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise Error(
                f"its weights are in {location!r}, and a proto has no folder to look in. Pass the model's path."
            )
        path = Path(os.path.realpath(self._path.parent / location))
        # In a download cache, the model and its data are both links into one folder of blobs.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        escapes = os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if escapes or not any(path.is_relative_to(folder) for folder in folders):
            raise Error(
                f"its external data {location!r} lies outside the model's folder. Put the data beside the model."
            )
        if not path.is_file():
            raise Error(f"its external data {location!r} is missing. Put that file beside the model.")
        return path


def _view(source: ir.TensorProtocol, data: np.ndarray) -> ir.TensorProtocol:
    """A tensor like `source` over the bytes `data`."""
    if data.size != source.nbytes:
        raise ValueError("wrong size")
    if source.dtype.bitwidth < 8:
        return ir.PackedTensor(data, source.dtype, shape=ir.Shape(source.shape.numpy()), name=source.name)
    return ir.Tensor(data.view(source.dtype.numpy()).reshape(source.shape.numpy()), source.dtype, name=source.name)
