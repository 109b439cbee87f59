"""Several instruction sets in one file.

The function holds a copy of the graph for each, and takes the branch that was chosen at load. The file is compiled for
the lowest one, and the kernels of the others carry their own processor features.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from qpipe_dialect.attributes import write
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.expr import Expr, constant, mlir_type, select
from qpipe_passes.lower.guards import has_feature
from qpipe_passes.lower.state import Lowering

_CHOSEN = "chosen_variant"
_BRANCH = "torch.prim.If"


def _chosen() -> Expr:
    return Expr(iree_ops.load_global(_CHOSEN, mlir_type(np.int32)), np.dtype(np.int32))


def _choose_at_load(lowering: Lowering, faster: Sequence[Isa]) -> None:
    """Variants count from the lowest, which is 0. The function `variant` tells the choice."""
    with lowering.at_top():
        iree_ops.define_global(_CHOSEN, mlir_type(np.int32))
        with iree_ops.initializer():
            choice = constant(0, np.int32)
            for number, isa in enumerate(faster, 1):
                runs = functools.reduce(operator.and_, (has_feature(lowering, each) for each in isa.features))
                choice = select(runs, number, choice)
            iree_ops.store_global(_CHOSEN, choice.value)
        signature = ir.TypeAttr.get(ir.FunctionType.get([], [mlir_type(np.int32)]))
        function = iree_ops.create("util.func", regions=1, sym_name="variant", function_type=signature)
        with ir.InsertionPoint(function.regions[0].blocks.append()):
            iree_ops.create("util.return", [_chosen().value])


def _move_graph(function: ir.OpView, arguments: Sequence[ir.Value], block: ir.Block) -> None:
    body = function.regions[0].blocks[0]
    for old, new in zip(body.arguments, arguments, strict=True):
        old.replace_all_uses_with(new)
    *graph, terminator = body
    with ir.InsertionPoint(block):
        end = iree_ops.create(f"{_BRANCH}.yield", terminator.operands)
    for op in graph:
        op.move_before(end)
    function.erase()


def split(lowering: Lowering, faster: Sequence[Isa]) -> None:
    """Makes the branches. `faster` runs from slow to fast."""
    _choose_at_load(lowering, faster)
    for function in lowering.program.functions:
        _split(lowering, function, faster)


def _split(lowering: Lowering, main: ir.OpView, faster: Sequence[Isa]) -> None:
    with lowering.at_top():
        copies = [main.clone() for _ in range(len(faster) + 1)]
    body = main.regions[0].blocks[0]
    kinds = [value.type for value in body.operations[-1].operands]
    for op in reversed(list(body)):
        op.erase()
    block, end = body, "func.return"
    for number in range(len(faster), 0, -1):
        with ir.InsertionPoint(block):
            taken = iree_ops.create("torch_c.from_i1", [_chosen().equals(number).value], [ir.Type.parse("!torch.bool")])
            branch = iree_ops.create(_BRANCH, taken.results, kinds, 2)
            iree_ops.create(end, branch.results)
        write(branch, "qpipe.isa", faster[number - 1].name)
        _move_graph(copies[number], body.arguments, branch.regions[0].blocks.append())
        block, end = branch.regions[1].blocks.append(), f"{_BRANCH}.yield"
    _move_graph(copies[0], body.arguments, block)


def isa_name_at(op: ir.OpView) -> str | None:
    """The faster instruction set in whose branch `op` lies, if any."""
    while not isinstance(parent := op.parent.opview, func.FuncOp):
        if "qpipe.isa" in parent.attributes and op.operation.block == parent.regions[0].blocks[0]:
            return str(parent.attributes["qpipe.isa"].value)
        op = parent
    return None


def mark_kernels(lowering: Lowering, faster: Sequence[Isa]) -> None:
    """LLVM compiles a function for the processor that its attributes name."""
    isas = {name: kernel.isa for (kernel, _), name in lowering.kernels.items() if kernel.isa in faster}
    for op in lowering.program.module.regions[0].blocks[0]:
        if op.operation.name == "stream.executable" and (isa := isas.get(op.attributes["sym_name"].value)):
            function = iree_ops.function_of(op.operation)
            features = ",".join(f"+{feature}" for feature in isa.features)
            write(function, "passthrough", [["target-cpu", isa.processor], ["target-features", features]])
