"""The steps of `compress` that concern weights and float16."""

from typing import Any

from pyqpipe.recipe import Recipe
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import kind, node_name
from qpipe_passes.pipeline import run
from qpipe_passes.plan.nodes import node_of, plannable_nodes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program
from qpipe_passes.weights.decompress import DecompressWeights
from qpipe_passes.weights.float16 import FLOAT32, ComputeFloat16
from qpipe_passes.weights.plan import plan_weights
from qpipe_passes.weights.tie import TieWeights


def _onnx_ops(program: Program) -> list[Any]:
    return [op for op in program.all_ops() if op.operation.name == "torch.operator" and kind(op) != "Constant"]


def _is_on(recipe: Recipe, nodes: list[Node]) -> bool:
    return recipe.weights.is_on or any(recipe.weights_for(node).is_on for node in nodes)


@ir_context()
def prepare(program: Program, recipe: Recipe) -> list[Node]:
    """Ties weights, and refuses a recipe that does not fit the model. Returns the nodes that it can change."""
    if _is_on(recipe, plannable_nodes(program)):
        TieWeights()(program)
        program.sweep()
    nodes = plannable_nodes(program)
    recipe.check(nodes, [Node(node_name(op), kind(op)) for op in _onnx_ops(program)])
    return nodes


@ir_context()
def choose_weights(program: Program, recipe: Recipe) -> None:
    if _is_on(recipe, plannable_nodes(program)):
        plan_weights(program, recipe)


@ir_context()
def finish(program: Program, recipe: Recipe, *, fake: bool) -> Program:
    """What comes after the rewrite stage."""
    wide = [op for op in _onnx_ops(program) if recipe.compute_for(node_of(op)) == "float32"]
    if len(wide) < len(_onnx_ops(program)):
        for op in wide:
            write(op, FLOAT32, "the recipe keeps it in float32")
        program = run(program, ComputeFloat16())
    return run(program, DecompressWeights()) if fake else program
