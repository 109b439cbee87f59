"""IR that a person wrote for `opt`: no header, any number of functions, and each weight's values in its op."""

import re
from pathlib import Path

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.loading.onnx_input.opset import OPSET
from pyqpipe.model import Model, header, mlir_files
from pyqpipe.session.signature import Signature, TensorSpec
from pyqpipe.support.text import read_text
from qpipe_dialect import ops
from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.context import first_diagnostic, ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import pack, unpack
from qpipe_dialect.store import WeightStore, digest
from qpipe_dialect.tensors import dtype_of, shape_of, static_shape
from qpipe_passes.graph import name_of
from qpipe_passes.program import Program

_VALUE = "value"


def is_hand_written(path: Path) -> bool:
    return path.suffix.lower() == ".mlir" and header.FORMAT not in read_text(path)


def _stored(op: ops.Weight) -> np.ndarray:
    shape, dtype = static_shape(op.output), dtype_of(op.output)
    if _VALUE not in op.attributes:
        raise Error(f"the weight {op.key!r} has no values. Give it `value = [...]`, or one number for all elements.")
    try:
        given = np.broadcast_to(np.array(read(op, _VALUE), np.float64), shape)
    except (TypeError, ValueError):
        raise Error(f"the value of the weight {op.key!r} must be numbers that broadcast to {list(shape)}.") from None
    with np.errstate(invalid="ignore", over="ignore"):
        values = given.astype(dtype, order="C")
    stored = pack(values, op.bits) if op.bits else values
    kept = unpack(stored, op.bits, shape, dtype) if op.bits else values
    if not (np.array_equal(np.isinf(kept), np.isinf(given)) if dtype.kind == "f" else np.array_equal(kept, given)):
        raise Error(f"the value of the weight {op.key!r} does not fit its type. Give other numbers, or a wider type.")
    return stored


def _spec(value: ir.Value, default_name: str) -> TensorSpec:
    shape = tuple("?" if size is None else size for size in shape_of(value))
    return TensorSpec(name_of(value) or default_name, dtype_of(value).name, shape)


def _model(function: ir.OpView, path: Path) -> Model:
    module = ir.Module.create()
    main = function.clone(ip=ir.InsertionPoint(module.body))
    write(main, "sym_name", "main")
    main.attributes[header.OPSET] = to_attribute(read(main, header.OPSET, OPSET), signed=True)
    program = Program(module.operation.clone(ip=False), WeightStore())
    for op in program.all_ops():
        if isinstance(op, ops.Weight):
            op.key = program.store.add(op.key, _stored(op))
            write(op, _VALUE, None)
    inputs = (_spec(value, f"input{index}") for index, value in enumerate(program.body.arguments))
    outputs = (_spec(value, f"output{index}") for index, value in enumerate(program.terminator.operands))
    write(program.module, header.SIGNATURE, Signature(tuple(inputs), tuple(outputs)).to_json())
    arrays = list(program.store.values())
    write(program.module, header.SOURCE, digest([np.frombuffer(str(function).encode(), np.uint8), *arrays]))
    write(program.module, header.SOURCE_BYTES, sum(array.nbytes for array in arrays))
    return Model(program, sources=(path,))


@ir_context()
def read_functions(path: Path) -> dict[str, Model]:
    """Each function as a model of its own, by name."""
    text = read_text(path)
    mlir_files.check_nesting(text, path)
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise Error(f"{path} is not valid IR: {first_diagnostic(error)}") from None
    functions = list(module.body)
    if not functions or not all(isinstance(op, func.FuncOp) and len(op.regions[0].blocks) == 1 for op in functions):
        raise Error(f"{path} must hold functions of one block each, and nothing else.")
    models = {}
    for function in functions:
        name = read(function, "sym_name")
        try:
            models[name] = _model(function, path)
        except Error as error:
            raise Error(f"{path}, @{name}: {error}") from None
    return models


@ir_context()
def to_text(name: str, model: Model) -> str:
    """The model in the form that is read here, with its notices as comments after it."""
    program = model.program.copy()
    for op in program.all_ops():
        if isinstance(op, ops.Weight):
            write(op, _VALUE, op.fetch(program.store))
    write(program.main, "sym_name", name)
    parts = (op.get_asm(enable_debug_info=True, use_local_scope=True) for op in program.module.regions[0].blocks[0])
    text = re.sub(r' +loc\((unknown|"-":\d+:\d+)\)', "", "\n".join(part.rstrip() for part in parts))
    return "\n".join([text, *(f"// Notice: {' '.join(notice.splitlines())}" for notice in program.notices)]) + "\n"
