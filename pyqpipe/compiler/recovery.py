"""Compiles a lowered model. Where IREE fails, it finds the nodes at fault, and gives them plain loops instead."""

from collections.abc import Callable, Sequence

from pyqpipe.compiler.iree_compile import CompilerFault
from qpipe_dialect.context import ir_context
from qpipe_passes import pipeline
from qpipe_passes.lower.onnx.lower import LowerOnnx
from qpipe_passes.lower.plain_loops import PlainLoops, linalg_nodes
from qpipe_passes.program import Program

_NAMED_TRIES, _HALVINGS = 4, 8
Compile = Callable[[Program], None]  # leaves the last file that it made in place if it fails


def _search(
    attempt: Callable[[Sequence[str]], CompilerFault | None], nodes: list[str], fault: CompilerFault
) -> list[str]:
    """The nodes that need plain loops: those that IREE's errors name, or else a set that is halved while it works."""
    chosen: list[str] = []
    for _ in range(_NAMED_TRIES):
        if not (named := [name for name in fault.nodes if name in nodes and name not in chosen]):
            break
        chosen += named
        if (later := attempt(chosen)) is None:
            return chosen
        fault = later
    if last := attempt(nodes):
        raise last
    rest = [name for name in nodes if name not in chosen]
    for _ in range(_HALVINGS):
        halves = (rest[: len(rest) // 2], rest[len(rest) // 2 :]) if len(rest) > 1 else ()
        if (half := next((each for each in halves if attempt([*chosen, *each]) is None), None)) is None:
            break
        rest = half
    return [*chosen, *rest]


def compile_or_recover(lowered: Program, compile: Compile) -> list[str]:
    """`lowered` still has its ONNX ops. Returns notices."""
    try:
        compile(pipeline.run(lowered, LowerOnnx()))
    except CompilerFault as error:
        fault = error
    else:
        return []
    own = pipeline.run(lowered, LowerOnnx(everything=True))

    def attempt(nodes: Sequence[str]) -> CompilerFault | None:
        try:
            compile(pipeline.run(own, PlainLoops(frozenset(nodes))))
        except CompilerFault as error:
            return error
        return None

    with ir_context():
        nodes = linalg_nodes(own)
    found = _search(attempt, nodes, fault)
    remedy = f"runs in pyqpipe's own plain loops, which are slower, since IREE failed on it: {fault.cause}"
    return [f"{name}: {remedy}" for name in found] or [f"No op is left to IREE's lowering, which failed: {fault.cause}"]
