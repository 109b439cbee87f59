"""`compile`: from a model to a `.vmfb` that is whole in itself."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pyqpipe.compiler.branch_moves import mend_branches
from pyqpipe.compiler.iree_compile import iree_compile
from pyqpipe.compiler.mending.phases import Phases
from pyqpipe.compiler.recovery import compile_or_recover
from pyqpipe.compiler.targets import Target, backend_of, find_target
from pyqpipe.loading import Source, load
from pyqpipe.loading.respelling import respell
from pyqpipe.model import Model, header
from pyqpipe.model.index_bounds import lookups, table_rows
from pyqpipe.session.compiled import FORMAT, Compiled
from pyqpipe.support.files import TemporaryFolder
from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.base import Op
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import dtype_of, is_float32, is_tensor
from qpipe_passes import pipeline
from qpipe_passes.base import Pass
from qpipe_passes.graph import CHECKED, NAMES, is_constant, kind, node_name
from qpipe_passes.lower.generation import AddGeneration, is_language_model
from qpipe_passes.lower.iree_ops import PARAMETER_SCOPE
from qpipe_passes.lower.lower import KERNEL_SETS
from qpipe_passes.lower.native.library import take_out_libraries
from qpipe_passes.lower.portable.narrow import NarrowIntegers
from qpipe_passes.onnx_ops import OnnxOp
from qpipe_passes.program import ATTACHED, PARAMETERS, Program
from qpipe_passes.weights.budget import MAX_SIZE

_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # the model was folded when it was loaded, and this would compile it twice
    "--iree-llvmcpu-stack-allocation-limit=65536",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-vm-bytecode-module-strip-source-map=true",
    "--iree-parameter-import-maximum-size=9223372036854775807",
)
_SUBSTITUTE = "--iree-hal-substitute-executable-configuration"
_UNLINKED = "--iree-hal-link-executables=false"
# IREE removes the casts between torch's types and its own only from the functions whose way of being called it makes.
_FINISH_STEPS = "--iree-preprocessing-pass-pipeline=builtin.module(util.func(torch-finalizing-backend-type-conversion))"


@ir_context()
def _is_wide(program: Program) -> bool:
    """Whether any tensor that is not a constant has 64 bits."""
    values = (*program.body.arguments, *(result for op in program.all_ops() for result in op.results))
    return any(is_tensor(value) and dtype_of(value).itemsize == 8 and not is_constant(value) for value in values)


def target_for(model: Model, name: str | Target) -> Target:
    """With no device at hand, the model's types may decide the variant."""
    return find_target(name, wide=_is_wide(model.program))


def compile(model: Source, target: str | Target = "cpu", *, cache: str | None = None) -> Compiled:
    """Compiles for `target`: "cpu", "vulkan" or "cuda" for this machine, or one of the variants in docs/targets.md.

    `cache` is the type of a language model's keys and values: "float32", "float16" or "int8". By default it is float16,
    or float32 if no weight is compressed.
    """
    model = load(model)
    chosen, program = target_for(model, target), model.program
    with ir_context():
        if read(program.module, PARAMETERS) is not None:
            raise Error("The model is already lowered. Compile the model from before the pass `lower`.")
        most = read(program.module, MAX_SIZE, math.inf)
        if not is_language_model(program):
            if cache is not None:
                raise Error("Only a language model from a checkpoint has a cache. Leave its type out.")
        elif cache is None:
            is_compressed = any(isinstance(op, ops.Weight) and not is_float32(op.output) for op in program.ops())
            cache = "float16" if is_compressed else "float32"
    steps = [] if cache is None else [AddGeneration(cache, KERNEL_SETS[chosen.isa].by_address)]
    compiled = build(pipeline.run(program, "fuse"), chosen, steps=steps)
    if compiled.size > most:
        raise Error(
            f"The model was compressed to fit in {most:,} bytes, and has {compiled.size:,} for {chosen.name}. "
            "Compile for a CPU with one instruction set, or compress without --max-size."
        )
    return compiled


def build(fused: Program, target: Target, *, plain: bool = False, steps: Sequence[Pass] = ()) -> Compiled:
    """Compiles a program as it stands after the fuse stage. `steps` precede the pass `lower`, which takes `plain`."""
    folder = TemporaryFolder()
    source, weights, output = (Path(folder.name) / name for name in ("model.mlir", "model.safetensors", "model.vmfb"))
    native = backend_of(target).native_passes(target)
    flags = (
        *_FLAGS,
        *target.flags,
        f"--iree-parameter-import={PARAMETER_SCOPE}={weights}",
        *[_FINISH_STEPS] * bool(steps),
    )

    last_notices: list[str] = []

    def run_iree(program: Program) -> None:
        if last := backend_of(target).last_passes():
            program = pipeline.run(program, last)
        with ir_context():
            # Of a library, IREE sees only the entry points until it needs the code. Its passes would all walk that.
            own = [_UNLINKED] * bool(native)
            for name, code in take_out_libraries(program).items():
                source.with_stem(name).write_text(code, "utf-8")
                own.append(f"{_SUBSTITUTE}={name}={source.with_stem(name)}")
            # IREE has another version of MLIR, and the generic form is the one that does not change.
            source.write_text(program.module.get_asm(enable_debug_info=True, print_generic_op_form=True), "utf-8")
            # IREE takes a third of a second to set up its lowering of ONNX.
            dialect = "onnx" if any(isinstance(op, OnnxOp) for op in program.all_ops()) else "torch"
        phases = Phases(source, (f"--iree-input-type={dialect}", *flags, *own))
        mended = backend_of(target).mend(target, phases)
        iree_compile(phases.source, attempt := output.with_stem("attempt"), phases.flags)
        mend_branches(attempt)
        attempt.replace(output)
        last_notices[:] = mended

    try:
        with ir_context():
            program = lowered(fused, target, plain=plain, steps=steps)
            attached = {name: program.store[key] for name, key in read(program.module, ATTACHED, {}).items()}
        program.store.save(weights, "")
        program.store = WeightStore()  # frees the packed weights before IREE reads them
        if native:  # No op is left for IREE to fail on.
            run_iree(program)
        notices = program.notices + ([] if native else compile_or_recover(program, run_iree)) + last_notices
        weights.unlink()
        _attach(output, attached)
    except BaseException as error:
        folder.cleanup()
        if isinstance(error, OSError):
            raise Error(
                f"Cannot write to {folder.name}: {error}. Free some space, or point TMPDIR elsewhere."
            ) from None
        if isinstance(error, Error) and (remedy := backend_of(target).remedy(target, wide=_is_wide(fused))):
            raise Error(f"{error} {remedy}") from None
        raise
    return Compiled(output, keep=folder, notices=notices)


def _attach(path: Path, files: Mapping[str, np.ndarray]) -> None:
    """A .vmfb is a zip archive, whose directory IREE does not read."""
    with zipfile.ZipFile(path, "a") as archive:  # It is rewritten only if something is added.
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.gz"), content.tobytes())


def _mark_checked_indices(program: Program) -> None:
    """Those that the signature's bounds cover need no check in the model."""
    for argument in program.body.arguments:
        for op, intact in lookups(program, argument):
            if intact and table_rows(op) is not None:
                write(op, CHECKED, True)


def _check_lowered(program: Program) -> None:
    for op in program.all_ops():
        if isinstance(op, Op):  # it would crash IREE
            raise Error(f"{node_name(op)} is a {kind(op)}, which has no lowering here. Leave it out in the recipe.")
        write(op, NAMES, None)


def lowered(fused: Program, target: Target, *, plain: bool = False, steps: Sequence[Pass] = ()) -> Program:
    backend, signature = backend_of(target), header.signature_of(fused)
    program = pipeline.run(fused, [respell, "layout", *backend.passes(target), *steps])
    if not target.wide and _is_wide(program):
        program = pipeline.run(program, NarrowIntegers())
        program.notices.append(f"{target.name} computes 64-bit integers in 32 bits. vulkan:generic64 has all 64")
    backend.give_notices(program, target)
    _mark_checked_indices(program)
    program = pipeline.run(
        program, [backend.lowering(target, plain=plain), _check_lowered, *backend.native_passes(target)]
    )
    about = {
        "qpipe.format": str(FORMAT),
        "qpipe.signature": signature.to_json(),
        "qpipe.target": target.name,
    }
    write(program.main, "iree.reflection", about)
    return program
