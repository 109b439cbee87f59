"""From a file or a proto to an `onnx_ir` model that shares nothing with its source."""

import hashlib
import os
import stat
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped]

from pyqpipe.loading.onnx_input import limits
from pyqpipe.loading.onnx_input.graphs import all_graphs
from pyqpipe.loading.onnx_input.tensors import DIGEST, TensorReader
from qpipe_dialect.errors import Error

_PYTORCH = "export it with torch.onnx.export"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Fetch the model with `git lfs pull`",
    b"PK\x03\x04": f"a zip archive, not ONNX. Unpack it or, if it is a PyTorch checkpoint, {_PYTORCH}",
    b"\x80\x02": f"a pickle, not ONNX. If it is a PyTorch checkpoint, {_PYTORCH}",
    b"\x80\x04": f"a pickle, not ONNX. If it is a PyTorch checkpoint, {_PYTORCH}",
    b"\x1f\x8b": "a gzip archive, not ONNX. Unpack it first",
    b"\x89HDF": "an HDF5 file, not ONNX. Export the model to ONNX",
    b"GGUF": "a GGUF file, not ONNX. Export the original model to ONNX",
    b"<!doctype": "a web page, not ONNX. Download the raw file",
    b"<html": "a web page, not ONNX. Download the raw file",
}
_PROTOBUF_LIMIT = 2**31
_NESTED = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH)


def read_source(source: str | os.PathLike[str] | onnx.ModelProto) -> tuple[ir.Model, str, int]:
    """The model, the digest of its graph and weights, and its size in bytes."""
    if isinstance(source, onnx.ModelProto):
        proto, size, reader = source, _proto_size(source), TensorReader(None)
    else:
        path = Path(source)
        proto, size, reader = _parse(path), path.stat().st_size, TensorReader(path)
    model = _deserialize(proto)
    digest = _take_tensors(model, reader)
    return model, digest, size + reader.external_bytes


def _proto_size(proto: onnx.ModelProto) -> int:
    try:
        return proto.ByteSize()
    except (EncodeError, ValueError):  # Over 2 GB, where the weights are all that counts.
        return sum(tensor.ByteSize() for tensor in proto.graph.initializer)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            example = min(path.glob("*.onnx"), default=None)
            raise Error(f"this is a folder. Name the .onnx file{f', such as {example}' if example else ''}.")
        with path.open("rb") as file:
            data = file.read(64 if status.st_size >= _PROTOBUF_LIMIT else -1)
    except FileNotFoundError:
        raise Error("there is no such file. Check the path.") from None
    except OSError as error:
        raise Error(f"the file cannot be read ({error.strerror}). Check the path and its permissions.") from None
    if not data:
        raise Error("the file is empty. Export or download the model again.")
    for magic, verdict in _OTHER_FORMATS.items():
        if data[: len(magic)].lower() == magic.lower():
            raise Error(f"this is {verdict}.")
    if data[8:10] == b'{"':
        raise Error("this is a safetensors file, which holds weights but no graph. Export the model to ONNX.")
    if status.st_size >= _PROTOBUF_LIMIT:
        raise Error("an ONNX file cannot exceed 2 GB. Export the model with external data.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        if data[0] == 0x08:  # Writers put the field ir_version first.
            raise Error("the file is truncated or damaged. Export or download the model again.") from None
        raise Error("this is not an ONNX file. Export the model to ONNX.") from None


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph"):
        raise Error("it holds no graph, so it is truncated or not ONNX. Export or download the model again.")
    if not proto.opset_import:
        raise Error("it names no opset, so it is truncated or damaged. Export or download the model again.")
    limits.check_size(proto)
    if not _names_are_text(proto):
        raise Error("a name in it is not UTF-8, so it is damaged. Export or download the model again.")
    if proto.graph.sparse_initializer:
        name = proto.graph.sparse_initializer[0].values.name
        raise Error(f"the initializer {name!r} is sparse, which is not supported. Export it as a dense tensor.")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).partition("\n")[0].partition(". ")[0][:200]
        raise Error(f"the graph is malformed ({reason}). Export the model again.") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return model


def _names_are_text(proto: onnx.ModelProto) -> bool:
    """Protobuf hands over bytes where a string is not UTF-8."""
    pending: list[Any] = [proto]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
            pending += message.external_data
            if isinstance(message.name, bytes):
                return False
            continue
        for field, content in message.ListFields():
            items = content if field.is_repeated else [content]
            if field.type == field.TYPE_MESSAGE:
                pending += items
            elif field.type == field.TYPE_STRING and field.name != "doc_string" and bytes in map(type, items):
                return False
    return True


def _take_tensors(model: ir.Model, reader: TensorReader) -> str:
    """Swap each tensor for one of our own, and digest the model on the way, so that weights are read once."""
    digest = hashlib.sha256()

    def note(*facts: object) -> None:
        digest.update(ascii(facts).encode())

    def take(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        taken = reader.read(tensor)
        note(taken.meta[DIGEST])
        return taken

    def take_attribute(attr: ir.Attr) -> ir.Attr:
        note(attr.name, attr.ref_attr_name, None if attr.type in _NESTED else attr.value)
        if attr.type == ir.AttributeType.TENSOR and attr.value is not None:
            return ir.AttrTensor(attr.name, take(attr.value))
        return attr

    note(sorted(model.opset_imports.items()), list(model.functions))
    note([(str(value.type), str(value.shape)) for value in model.graph.inputs])
    for function in model.functions.values():
        for name, attr in list(function.attributes.items()):
            function.attributes[name] = take_attribute(attr)
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        for graph in all_graphs(root):
            note([value.name for value in graph.inputs], [value.name for value in graph.outputs])
            for name, value in sorted(graph.initializers.items()):
                assert value.const_value is not None
                note(name)
                value.const_value = tensor = take(value.const_value)
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            for node in graph:
                note(node.op_identifier(), node.name, [value and value.name for value in (*node.inputs, *node.outputs)])
                for name, attr in sorted(node.attributes.items()):
                    node.attributes[name] = take_attribute(attr)
    return digest.hexdigest()
