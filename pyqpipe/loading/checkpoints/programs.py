"""Starts and ends the function of a model that is built from blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.model import header
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes.program import Program

_OPSET = 21

Values = Mapping[str, ir.Value]


def new_program(inputs: Sequence[TensorSpec], store: WeightStore, build: Callable[[Values], Values]) -> Program:
    """`build` goes from the inputs to the outputs."""
    module = ir.Module.create()
    kinds = [tensor_type([size if isinstance(size, int) else None for size in s.shape], s.dtype) for s in inputs]
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", (kinds, []))
    with ir.InsertionPoint(main.add_entry_block([ir.Location.name(spec.name) for spec in inputs])):
        func.ReturnOp([])
    write(main, header.OPSET, to_attribute(_OPSET, signed=True))
    write(module.operation, header.SIGNATURE, Signature(tuple(inputs), ()).to_json())
    extend(program := Program(module.operation.clone(ip=False), store), build)
    return program


def extend(program: Program, build: Callable[[Values], Values], *, features: bool = False) -> None:
    """`build` goes from the inputs and the outputs to new outputs, which lie along the first input's axes."""
    signature, end = Signature.from_json(read(program.module, header.SIGNATURE)), program.terminator
    names = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    with ir.InsertionPoint(end):
        outputs = build(dict(zip(names, (*program.body.arguments, *end.operands), strict=True)))
        func.ReturnOp(list(outputs.values()))
    end.erase()
    kinds = [value.type for value in program.body.arguments], [value.type for value in outputs.values()]
    write(program.main, "function_type", ir.TypeAttr.get(ir.FunctionType.get(*kinds)))
    known, axes = {spec.name: spec for spec in signature.outputs}, signature.inputs[0].shape

    def spec(name: str, value: ir.Value) -> TensorSpec:
        shape = tuple(size or axes[axis] for axis, size in enumerate(shape_of(value))) if name not in known else ()
        return replace(known.get(name) or TensorSpec(name, dtype_of(value).name, shape), features=features)

    specs = tuple(spec(name, value) for name, value in outputs.items())
    write(program.module, header.SIGNATURE, replace(signature, outputs=specs).to_json())
