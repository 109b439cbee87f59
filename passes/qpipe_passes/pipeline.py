"""The passes by name, their order, and running them."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from qpipe_dialect.context import first_diagnostic, ir_context
from qpipe_dialect.errors import Error, suggest
from qpipe_passes.base import Pass
from qpipe_passes.fuse import stage as fuse
from qpipe_passes.layout.cancel_transposes import CancelTransposes
from qpipe_passes.layout.narrow_rows import NarrowRows
from qpipe_passes.lower.generation import AddGeneration
from qpipe_passes.lower.gpu.float16 import FuseFloat16
from qpipe_passes.lower.lower import Lower
from qpipe_passes.lower.native.fusion import FuseLoops
from qpipe_passes.lower.native.host import TidyHost
from qpipe_passes.lower.native.library import LinkKernels
from qpipe_passes.lower.onnx.lower import LowerOnnx
from qpipe_passes.lower.portable.narrow import NarrowIntegers
from qpipe_passes.plan import stage as plan
from qpipe_passes.program import Given, Program
from qpipe_passes.rewrite import stage as rewrite
from qpipe_passes.weights import stage as weights

AnyPass = Callable[[Program], None]
Pipeline = str | AnyPass | Iterable[str | AnyPass]

STAGES: dict[str, tuple[Pass, ...]] = {
    "plan": plan.STAGE,
    "weights": weights.STAGE,
    "rewrite": (*weights.STAGE, *rewrite.STAGE),
    "fuse": fuse.STAGE,
    "layout": (CancelTransposes(), NarrowRows()),
}
PASSES = {
    step.name: type(step)
    for stage in (
        *STAGES.values(),
        weights.ON_REQUEST,
        (FuseFloat16(), AddGeneration(), NarrowIntegers(), Lower(), LowerOnnx()),
        (TidyHost(), FuseLoops(), LinkKernels()),
    )
    for step in stage
}

_ENTRY = re.compile(r"\s*([\w-]+)\s*(?:\{([^{}]*)\})?\s*(?:,|$)")


def _option(name: str, key: str, text: str) -> object:
    defaults = {field.name: field.default for field in dataclasses.fields(PASSES[name])}
    if key not in defaults:
        raise Error(f"the pass {name} has no option {key!r}. {suggest(key, defaults)}")
    wanted: Any = type(defaults[key])
    try:
        return {"true": True, "": True, "false": False}[text.lower()] if wanted is bool else wanted(text)
    except (KeyError, ValueError):
        raise Error(f"the option {key} of {name} takes a {wanted.__name__}, not {text!r}.") from None


def parse(text: str) -> list[Pass]:
    """Reads `name{option=value ...},...`. The name of a stage stands for its passes."""
    passes: list[Pass] = []
    position, text = 0, text.strip()
    while position < len(text):
        entry = _ENTRY.match(text, position)
        if not entry:
            raise Error(f"the pipeline cannot be read from {text[position:]!r}. Write it as name{{option=value}},name.")
        name, options, position = entry[1], (entry[2] or "").replace(",", " ").split(), entry.end()
        if name in PASSES:
            pairs = (option.partition("=")[::2] for option in options)
            passes.append(PASSES[name](**{key: _option(name, key, value) for key, value in pairs}))
        elif name not in STAGES:
            raise Error(f"there is no pass {name!r}. {suggest(name, [*PASSES, *STAGES])}")
        elif options:
            raise Error(f"{name} is a stage, and takes no options. Name its passes one by one.")
        else:
            passes += STAGES[name]
    return passes


@ir_context()
def run(program: Program, pipeline: Pipeline, given: Given | None = None) -> Program:
    """Runs passes on a copy of `program`. MLIR verifies the module after each."""
    entries = [pipeline] if isinstance(pipeline, str) or callable(pipeline) else pipeline
    passes = [step for entry in entries for step in (parse(entry) if isinstance(entry, str) else [entry])]
    program, started = program.copy(), []
    program.given = given or Given()

    def apply(step: AnyPass, _module: ir.Operation, _pass: object) -> None:
        started.append(getattr(step, "name", None) or getattr(step, "__name__", type(step).__name__))
        step(program)
        program.sweep()

    manager = PassManager("builtin.module")
    for step in passes:
        manager.add(partial(apply, step), name="python")
    try:
        manager.run(program.module.operation)
    except ir.MLIRError as error:
        raise Error(f"the pass {started[-1]} left invalid IR: {first_diagnostic(error)}") from None
    program.given = Given()
    return program
