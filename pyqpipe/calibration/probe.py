"""Runs a model and returns chosen tensors, by the names that survive every rewrite."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch_mlir import ir

from pyqpipe.compiler import build
from pyqpipe.compiler.runners import start
from pyqpipe.compiler.targets import Target
from pyqpipe.model import header
from pyqpipe.session import Session
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.files import TemporaryFolder
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error, suggest
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes import graph, onnx_ops, pipeline
from qpipe_passes.program import Program


def returning(program: Program, names: Sequence[str]) -> Program:
    """A copy whose outputs are the named tensors. What they do not need is removed."""
    program = program.copy()
    outputs = (spec.name for spec in header.signature_of(program).outputs)
    known = dict(zip(outputs, program.terminator.operands, strict=False)) | program.values_by_name()
    for name in names:
        if name not in known:
            raise Error(f"The model has no tensor {name!r}. {suggest(name, known)}")
    _return(program, {name: known[name] for name in names})
    return program


def _return(program: Program, outputs: Mapping[str, ir.Value]) -> None:
    values, old = list(outputs.values()), program.terminator
    ir.Operation.create("func.return", [], values, ip=ir.InsertionPoint(old))
    old.erase()
    kind = ir.FunctionType.get([argument.type for argument in program.body.arguments], [value.type for value in values])
    program.main.attributes["function_type"] = ir.TypeAttr.get(kind)
    specs = (
        TensorSpec(name, dtype_of(value).name, tuple("?" if size is None else size for size in shape_of(value)))
        for name, value in outputs.items()
    )
    write(program.module, header.SIGNATURE, replace(header.signature_of(program), outputs=tuple(specs)).to_json())
    program.sweep()


def _drop_last_transposes(program: Program, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Returns the order of each. NumPy transposes without a copy, and every convolution's result would need one."""
    outputs, orders = dict(zip(names, program.terminator.operands, strict=True)), {}
    for name, value in outputs.items():
        if isinstance(op := graph.producer(value), onnx_ops.Transpose) and not graph.is_constant(value):
            outputs[name], orders[name] = op.input, op.order
    _return(program, outputs)
    return orders


class Probe:
    """Takes the IR of any stage before lowering. A tensor inside a fusion ends that fusion there."""

    def __init__(self, program: Program, names: Sequence[str], target: Target) -> None:
        with ir_context():
            inputs = {spec.name for spec in header.signature_of(program).inputs}
            self._given = [name for name in names if name in inputs]
            computed = [name for name in dict.fromkeys(names) if name not in inputs]
            fused = pipeline.run(returning(program, computed), "fuse,layout") if computed else None
            self._orders = _drop_last_transposes(fused, computed) if fused else {}
        self._compiled = build(fused, target) if fused else None
        self._session = start(self._compiled) if self._compiled else None
        self.size = self._compiled.size if self._compiled else 0

    def __getstate__(self) -> dict[str, object]:
        """An executor's worker gets the compiled file, and runs it on one thread."""
        return vars(self) | {"_session": None, "_compiled": self._compiled and self._compiled.path.read_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if content := state["_compiled"]:
            folder = TemporaryFolder()
            (path := Path(folder.name, "probe.vmfb")).write_bytes(content)
            self._compiled = Compiled(path, keep=folder)
            self._session = Session(self._compiled, threads=1)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = self._session.run(inputs) if self._session else {}
        transposed = {name: tensors[name].transpose(order) for name, order in self._orders.items()}
        return {name: inputs[name] for name in self._given} | tensors | transposed
