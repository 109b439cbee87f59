"""Lets a session find IREE's memory pool, which it must tell to keep its memory between calls."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func, memref

from qpipe_dialect.tensors import tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cuda.block import Block, Buffer
from qpipe_passes.lower.cuda.kernel import OnCuda
from qpipe_passes.lower.expr import INDEX, Expr
from qpipe_passes.lower.gpu.block import WIDEST
from qpipe_passes.lower.gpu.kernel import Kernel, Layout
from qpipe_passes.lower.state import Lowering
from qpipe_passes.program import Program


@dataclass(frozen=True)
class _OwnAddress(Kernel):
    name = "own_address"

    @property
    def threads(self) -> int:
        return 1

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        base, *_ = memref.ExtractStridedMetadataOp(outputs[0].memory).results
        outputs[0][0] = Expr(memref.extract_aligned_pointer_as_index(base), INDEX).astype(np.int64)


@dataclass(frozen=True)
class AddPoolAddress(Pass):
    """Adds a function whose result holds its own address. IREE tells neither the pool nor any address in it."""

    name = "add-pool-address"

    function: str

    def __call__(self, program: Program) -> None:
        kind, layout = tensor_type((1,), np.int64), Layout((1,), np.dtype(np.int64), WIDEST)
        with ir.InsertionPoint(program.module.regions[0].blocks[0]):
            body = func.FuncOp(self.function, ([], [kind])).add_entry_block()
        with ir.InsertionPoint(body):
            [address] = OnCuda().launch(Lowering(program), _OwnAddress(), [], [layout], blocks=1)
            func.ReturnOp([iree_ops.create("torch_c.from_builtin_tensor", [address.value], [kind]).result])
