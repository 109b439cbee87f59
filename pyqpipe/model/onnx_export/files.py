"""Writes an exported model to disk."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.model.onnx_export.runtimes import RuntimeExporter
from pyqpipe.model.onnx_export.unsigned import make_unsigned, saturating, signed_activations
from pyqpipe.support.files import StrPath, flush, pending, put_in_place, remove_pending, writing
from qpipe_dialect.errors import Error
from qpipe_passes.program import Program

_ONE_FILE = 2**31 - 2**26  # protobuf holds 2 GB, and the graph needs some of it
_SMALL_TENSOR = 4096  # shape inference must find shapes and axes in the graph itself


def write_model(model: onnx_ir.Model, path: Path, protect: Iterable[StrPath] = (), limit: int = _ONE_FILE) -> None:
    """Weights of over `limit` bytes in all go into a `.data` file beside it."""
    RemoveUnusedNodesPass()(model)
    tensors = [(value, value.const_value) for value in model.graph.initializers.values() if value.const_value]
    if sum(tensor.nbytes for _, tensor in tensors) <= limit:
        with writing(path, protect=protect) as (graph,):
            onnx_ir.save(model, graph, "protobuf")
        return
    data_path, protect = path.with_name(f"{path.name}.data"), list(protect)
    _check_data(path, data_path, protect)
    large = [(value, tensor, 0) for value, tensor in tensors if tensor.nbytes > _SMALL_TENSOR]

    def write_graph(graph: Path, location: Path) -> None:
        for value, tensor, offset in large:
            place = location.name, offset, tensor.nbytes, tensor.dtype
            value.const_value = onnx_ir.ExternalTensor(
                *place, shape=onnx_ir.Shape(tensor.shape.numpy()), name=str(value.name)
            )
        graph.write_bytes(onnx_ir.to_proto(model).SerializeToString())

    def install(graph: Path, data: Path) -> None:
        """Other programs read the pair, so a graph that names a copy of the data stands in while both are replaced."""
        if path.exists() and data_path.exists():
            waiting = path.with_name(pending(path, secrets.token_hex(8)).name)
            with writing(waiting) as (copy,):
                shutil.copyfile(data, copy)  # ONNX refuses a hard link
                flush(copy)
            try:
                with writing(path) as (interim,):
                    write_graph(interim, waiting)
            except Error:
                waiting.unlink()
                raise
        put_in_place(data, data_path)
        put_in_place(graph, path)
        remove_pending(path)

    with writing(path, data_path, protect=protect, install=install) as (graph, data), data.open("wb") as file:
        for number, (value, tensor, _) in enumerate(large):
            large[number] = value, tensor, file.seek(-file.tell() % _SMALL_TENSOR, 1)
            file.write(tensor.tobytes())
        write_graph(graph, data_path)


def _check_data(path: Path, data_path: Path, sources: Iterable[StrPath]) -> None:
    """A model that was renamed still has its data under the old name."""
    for source in map(Path, sources if data_path.exists() else ()):
        beside = source.suffix.lower() == ".onnx" and source.is_file() and source.parent.samefile(path.parent)
        if beside and os.fsencode(data_path.name) in source.read_bytes():
            raise Error(
                f"Cannot write {path}: it would overwrite {data_path}, the data of {source}. Give another name."
            )


def save_onnx(
    program: Program, path: Path, *, exact: bool, signed_weights: bool = False, protect: Iterable[StrPath]
) -> tuple[str, ...]:
    exporter = Exporter(program) if exact else RuntimeExporter(program)
    model = exporter.export()
    nodes = saturating(model.graph)
    if not signed_weights:
        # On x86, ONNX Runtime makes activations unsigned itself, and then fails to load some of its own results.
        make_unsigned(exporter.builder, nodes + signed_activations(model.graph))
    elif nodes:
        exporter.notices.append(
            "with int8 weights, ONNX Runtime's accumulators saturate on x86 processors without VNNI, and its answers "
            "are wrong. There, set its option session.x64quantprecision to 1, or save without --signed-weights"
        )
    write_model(model, path, protect)
    return tuple(exporter.notices)
