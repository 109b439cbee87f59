"""Tidies what the host computes between the launches: sizes, and the checks of them."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from qpipe_passes.base import Pass
from qpipe_passes.graph import before
from qpipe_passes.lower.expr import index, number_in
from qpipe_passes.lower.native.values import made_by, size_of
from qpipe_passes.program import Program, is_used, named

_BRANCHES = ("scf.if", "scf.while", "torch.prim.If")
_WAITS = ("tensor.extract", "util.optimization_barrier", *_BRANCHES)


def _drop_casts(function: ir.Operation) -> None:
    """Each input keeps one, at the start."""
    entry, inputs = function.regions[0].blocks[0], dict[ir.Value, ir.Value]()
    for op in named(function, "torch_c.to_builtin_tensor"):
        if isinstance(op.operands[0].owner, ir.Block) and op.operands[0].owner == entry:
            if inputs.setdefault(op.operands[0], op.result) != op.result:
                op.result.replace_all_uses_with(inputs[op.operands[0]])
                op.erase()
            elif op != entry.operations[0].operation:
                op.move_before(entry.operations[0])
            continue
        earlier = made_by(op.operands[0], "torch_c.from_builtin_tensor")
        if earlier is not None and earlier.operands[0].type == op.result.type:
            op.result.replace_all_uses_with(earlier.operands[0])
            op.erase()
            if not is_used(earlier.result):
                earlier.erase()


def _name_sizes(function: ir.Operation) -> None:
    """A tensor whose size is asked for need not exist."""
    for op in named(function, "tensor.dim"):
        size = size_of(op.operands[0], number_in(op.operands[1]) or 0)
        if not isinstance(size, int) and isinstance(size.type, ir.RankedTensorType):
            op.operands[0] = size
            continue
        with before(op):
            op.result.replace_all_uses_with(index(size).value if isinstance(size, int) else size)
        op.erase()


def _sweep_foreign(function: ir.Operation) -> None:
    """MLIR does not know IREE's ops, and so keeps those that nothing uses."""
    for op in reversed(named(function, "flow.tensor.reshape", "flow.dispatch", "util.global.load")):
        if not any(map(is_used, op.results)):
            op.erase()


def _check(op: ir.Operation) -> tuple[ir.Value, int] | None:
    """Its condition and the branch that fails, if the op is a check."""
    if op.name != "scf.if" or len(op.results):
        return None
    inner = [(side, each.name) for side, region in enumerate(op.regions) for block in region for each in _ops(block)]
    steps = [(side, name) for side, name in inner if name not in ("scf.yield", "arith.constant")]
    sides, names = {side for side, _ in steps}, {name for _, name in steps}
    return (op.operands[0], sides.pop()) if len(sides) == 1 and names == {"util.status.check_ok"} else None


def _ops(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block]


def _hoist_checks(block: ir.Block) -> None:
    """IREE submits the launches on either side of a check apart. So sizes and checks go first, in their order."""
    first, late, seen = None, set[ir.Value](), set()
    for op in _ops(block):
        if (check := _check(op)) in seen:
            op.erase()
            continue
        is_scalar = op.name.startswith(("arith.", "math.")) or op.name in ("tensor.dim", "torch_c.to_builtin_tensor")
        if (check or is_scalar) and late.isdisjoint(op.operands):
            if first is not None:
                op.move_before(first)
        elif op.name in _WAITS:
            first, late = None, set()
        else:
            first = op if first is None else first
            late.update(op.results)
        if check:
            seen.add(check)
        elif op.name in _BRANCHES:
            for inner in (each for region in op.regions for each in region):
                _hoist_checks(inner)


@dataclass(frozen=True)
class TidyHost(Pass):
    name = "tidy-host"

    def __call__(self, program: Program) -> None:
        for function in (each.operation for each in program.functions):
            _drop_casts(function)
            for _ in range(2):  # Folding may ask for further sizes.
                _name_sizes(function)
                _sweep_foreign(function)
                PassManager.parse("func.func(canonicalize,cse)").run(function)
            _hoist_checks(function.regions[0].blocks[0])
