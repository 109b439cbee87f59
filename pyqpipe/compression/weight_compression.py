"""The steps of `compress` that concern weights and float16."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyqpipe.calibration.probe import Probe
from pyqpipe.calibration.statistics import has_samples
from pyqpipe.compiler.targets import find_target
from pyqpipe.compression.weight_rounding import round_with_samples
from pyqpipe.model import header
from pyqpipe.recipe import Recipe
from pyqpipe.samples import read_samples
from pyqpipe.samples.progress import track
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import is_float32
from qpipe_passes.graph import is_constant, kind, node_name, producer, users
from qpipe_passes.pipeline import run
from qpipe_passes.plan.nodes import node_of, plannable_nodes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program
from qpipe_passes.weights.compress import Mapper
from qpipe_passes.weights.decompress import DecompressWeights
from qpipe_passes.weights.encoding import plan_of
from qpipe_passes.weights.float16 import FLOAT32, LARGEST, OVERFLOWS, ComputeFloat16
from qpipe_passes.weights.plan import options_for, plan_weights
from qpipe_passes.weights.tie import TieWeights
from qpipe_passes.weights.uses import float_weights, weight_uses
from qpipe_passes.weights.widen import WidenFloat16

_HEADROOM = 2  # other inputs may give larger values than the samples did


def _onnx_ops(program: Program) -> list[Any]:
    return [op for op in program.all_ops() if op.operation.name == "torch.operator" and kind(op) != "Constant"]


def _is_on(program: Program, recipe: Recipe) -> bool:
    return recipe.weights.is_on or any(recipe.weights_for(node).is_on for node in plannable_nodes(program))


@ir_context()
def prepare(program: Program, recipe: Recipe) -> list[Node]:
    """Ties weights, and refuses a recipe that does not fit the model. Returns the nodes that it can change."""
    if _is_on(program, recipe):
        if not recipe.weights.encoding.keeps_float16:
            WidenFloat16()(program)
            program.sweep()
        TieWeights()(program)
        program.sweep()
    nodes = plannable_nodes(program)
    recipe.check(nodes, [Node(node_name(op), kind(op)) for op in _onnx_ops(program)])
    return nodes


def reads_samples(recipe: Recipe, nodes: list[Node]) -> bool:
    return recipe.uses_float16 or any(node.weight and recipe.weights_for(node).wants_samples for node in nodes)


def checked_calibration(recipe: Recipe, nodes: list[Node], calibration: Any) -> Any:
    """Refuses GPTQ without samples. An iterator that several steps read is kept as a list."""
    wishes = [wish for node in nodes if node.weight and (wish := recipe.weights_for(node)).wants_samples]
    if any(wish.rounding == "gptq" for wish in wishes) and not has_samples(calibration):
        given = "" if calibration is None else ", which saved statistics do not hold"
        raise Error(f'rounding = "gptq" needs sample inputs{given}. Give about 100 with --calibration.')
    static = any(recipe.activations_for(node).needs_statistics for node in nodes)
    is_shared = bool(wishes) + static + recipe.uses_float16 > 1
    return list(calibration) if is_shared and isinstance(calibration, Iterator) else calibration


@ir_context()
def choose_weights(program: Program, recipe: Recipe) -> None:
    if _is_on(program, recipe):
        plan_weights(program, recipe)


@ir_context()
def guide_weights(program: Program, recipe: Recipe, calibration: Any = None, mapper: Mapper = map) -> None:
    """The planned weights that samples guide are compressed at once, since the IR holds no samples."""
    planned = (op for op in float_weights(program) if plan_of(op))
    if not (guided := [op for op in planned if options_for(weight_uses(op.output), recipe).wants_samples]):
        return
    if has_samples(calibration):
        round_with_samples(program, guided, calibration, mapper)
    elif any(options_for(weight_uses(op.output), recipe).rounding == "auto" for op in guided):
        given = "no samples were given" if calibration is None else "saved statistics hold no samples"
        program.notices.append(
            f"weights are rounded to the nearest values, since {given}. Below 8 bits that ruins some models: "
            "validate it, or give about 100 samples with --calibration"
        )


def _mark_overflows(program: Program, source: Any) -> None:
    values = {
        name: each for name, each in program.values_by_name().items() if is_float32(each) and not is_constant(each)
    }
    samples, large = read_samples(source, header.signature_of(program).inputs), set[str]()
    computed = [name for name, value in values.items() if producer(value) is not None]
    probe = Probe(program, computed, find_target("cpu")) if computed else None
    for batch in track(samples, "Looking for overflow"):
        tensors = {**batch.inputs, **(probe.run(batch.inputs) if probe else {})}
        large.update(name for name in values if not np.abs(tensors[name]).max(initial=0) <= LARGEST / _HEADROOM)
    for value in (values[name] for name in large):
        for op in users(value) if producer(value) is None else [producer(value)]:
            write(op, OVERFLOWS, True)


@ir_context()
def finish(program: Program, recipe: Recipe, calibration: Any = None, *, fake: bool = False) -> Program:
    """What comes after the rewrite stage."""
    if recipe.uses_float16:
        if has_samples(calibration):
            _mark_overflows(program, calibration)
        else:
            program.notices.append("without samples, only constants were checked for overflow of float16")
        for op in _onnx_ops(program):
            if recipe.compute_for(node_of(op)) == "float32":
                write(op, FLOAT32, "the recipe says so")
        program = run(program, ComputeFloat16())
    return run(program, DecompressWeights()) if fake else program
