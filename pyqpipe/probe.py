"""Runs a model and returns chosen tensors, by the names that survive every rewrite."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from pyqpipe import header
from pyqpipe.compiler import build
from pyqpipe.runners import start
from pyqpipe.signature import TensorSpec
from pyqpipe.targets import Target
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error, suggest
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes import pipeline
from qpipe_passes.program import Program


def returning(program: Program, names: Sequence[str]) -> Program:
    """A copy whose outputs are the named tensors. What they do not need is removed."""
    program = program.copy()
    known = program.values_by_name()
    for name in names:
        if name not in known:
            raise Error(f"The model has no tensor {name!r}. {suggest(name, known)}")
    values, old = [known[name] for name in names], program.terminator
    ir.Operation.create("func.return", [], values, ip=ir.InsertionPoint(old))
    old.erase()
    kind = ir.FunctionType.get([argument.type for argument in program.body.arguments], [value.type for value in values])
    program.main.attributes["function_type"] = ir.TypeAttr.get(kind)
    specs = (
        TensorSpec(name, dtype_of(value).name, tuple("?" if size is None else size for size in shape_of(value)))
        for name, value in zip(names, values, strict=True)
    )
    write(program.module, header.SIGNATURE, replace(header.signature_of(program), outputs=tuple(specs)).to_json())
    program.sweep()
    return program


class Probe:
    """Takes the IR of any stage before lowering. A tensor inside a fusion ends that fusion there."""

    def __init__(self, program: Program, names: Sequence[str], target: Target) -> None:
        with ir_context():
            fused = pipeline.run(returning(program, names), "fuse")
        self._session = start(build(fused, target))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._session.run(inputs)
