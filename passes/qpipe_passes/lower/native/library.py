"""Gathers a program's kernels into a few libraries, with the calling convention of IREE's runtime.

IREE then takes them straight to LLVM. It would otherwise run some hundred passes over each, none of which changes
finished code, and would pass every tensor's offset as two more numbers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import builtin, llvm

from qpipe_passes.base import Pass
from qpipe_passes.graph import before
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import INDEX, Expr, constant, index, mlir_type
from qpipe_passes.lower.native.constants import Constants
from qpipe_passes.lower.native.values import Size, plain, segments
from qpipe_passes.program import Program, named

_VARIANT = "native"
_FEWEST_KERNELS, _MOST_LIBRARIES = 8, 8  # LLVM takes each library on a thread of its own
# Offsets in bytes, in the runtime's `iree_hal_executable_dispatch_state_v0_t`. A workgroup's state starts with its id.
_COUNT, _WORDS, _BINDINGS = 12, 24, 32


@dataclass(frozen=True)
class _Number:
    """A number that a kernel takes. The runtime hands it over in words of 32 bits."""

    words: int
    fixed: int = 0  # its value, if it takes no words

    @staticmethod
    def of(given: Sequence[Size]) -> "_Number":
        """From what each launch gives."""
        known = [size for size in given if isinstance(size, int)]
        if len(known) == len(given) and len(set(known)) == 1:
            return _Number(0, known[0])
        return _Number(1 if len(known) == len(given) and 0 <= min(known) <= max(known) < 2**32 else 2)

    def unpacked(self, words: Iterator[Expr]) -> Expr:
        if not self.words:
            return index(self.fixed)
        low = next(words).astype(np.uint64)
        return (low if self.words == 1 else low | next(words).astype(np.uint64) << 32).astype(INDEX)


class _Words:
    """Splits each number once, where it is made."""

    def __init__(self) -> None:
        self._made: dict[tuple[bool, Size, ir.Block | None], list[ir.Value]] = {}

    def of(self, size: Size, block: ir.Block) -> list[ir.Value]:
        key = (True, size, block) if isinstance(size, int) else (False, size, None)
        if key not in self._made:
            if isinstance(size, int):
                with ir.InsertionPoint.at_block_begin(block):
                    self._made[key] = [constant(part, np.uint32).value for part in (size, size >> 32)]
            else:
                at = ir.InsertionPoint.at_block_begin if isinstance(size.owner, ir.Block) else ir.InsertionPoint.after
                with at(size.owner):
                    whole = Expr(size, INDEX).astype(np.uint64)
                    self._made[key] = [part.astype(np.uint32).value for part in (whole, whole >> 32)]
        return self._made[key]


class _Launch:
    def __init__(self, op: ir.Operation, constants: Constants) -> None:
        self.op, arguments = op, segments(op)[1]
        self.numbers = [plain(value) for value in arguments if value.type == mlir_type(INDEX)]
        self.tied = [at.value - len(self.numbers) if at.value >= 0 else None for at in op.attributes["tied_operands"]]
        read = enumerate(arguments[len(self.numbers) :])
        self.places = [None if at in self.tied else constants.place(value) for at, value in read]
        self.numbers += [place[1] if place else 0 for place in self.places]  # Each tensor that it takes has an offset.

    def rewrite(self, entry: list[str], numbers: Sequence[_Number], constants: Constants, split: _Words) -> None:
        workgroups, arguments, *sizes = segments(self.op)
        given = zip(arguments[len(arguments) - len(self.places) :], self.places, strict=True)
        passed = (pair for pair in zip(numbers, self.numbers, strict=True) if pair[0].words)
        words = [word for number, size in passed for word in split.of(size, self.op.block)[: number.words]]
        with before(self.op):
            groups = [workgroups, [*words, *(constants.load(at[0]) if at else value for value, at in given)], *sizes]
            tied = (-1 if at is None else len(words) + at for at in self.tied)
            new = iree_ops.create(
                "flow.dispatch",
                [value for group in groups for value in group],
                [result.type for result in self.op.results],
                entry_points=[ir.SymbolRefAttr.get(entry)],
                operandSegmentSizes=ir.DenseI32ArrayAttr.get(list(map(len, groups))),
                tied_operands=[ir.IntegerAttr.get(mlir_type(INDEX), at) for at in tied],
            )
        for old, result in zip(self.op.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        self.op.erase()


def _pointer(table: ir.Value, offset: int) -> ir.Value:
    return llvm.load(table.type, (Buffer(table, np.dtype(np.int8)) + offset).pointer)


def _bind(binding: ir.Value, memory: Buffer) -> None:
    """A kernel takes each binding as a memref, of which it wants only the address."""
    address = memory.address.astype(INDEX)
    for subspan in [use.owner for use in binding.uses]:
        for user in [use.owner for use in subspan.result.uses]:
            user.result.replace_all_uses_with(address.value)
            user.erase()
        subspan.erase()


def _define(name: str, kernel: ir.Operation, numbers: Sequence[_Number]) -> int:
    """Moves the kernel's code into a function that the runtime can call. Returns the number of its bindings."""
    function = llvm.LLVMFuncOp(name, ir.TypeAttr.get(ir.Type.parse("!llvm.func<i32 (ptr, ptr, ptr)>")))
    if "passthrough" in kernel.attributes:
        function.attributes["passthrough"] = kernel.attributes["passthrough"]
    block, body = function.body.blocks.append(*[ir.Type.parse("!llvm.ptr")] * 3), kernel.regions[0].blocks[0]
    (_, dispatch, workgroup), word = block.arguments, np.dtype(np.uint32)
    bindings = [argument for argument in body.arguments if argument.type != mlir_type(INDEX)]
    with ir.InsertionPoint(block):
        words, table = Buffer(_pointer(dispatch, _WORDS), word), _pointer(dispatch, _BINDINGS)
        loaded = (words[at] for at in range(sum(number.words for number in numbers)))
        given = (number.unpacked(loaded) for number in numbers)
        for argument in list(body.arguments)[: -len(bindings)]:
            argument.replace_all_uses_with(next(given).value)
        for at, binding in enumerate(bindings):
            _bind(binding, Buffer(_pointer(table, 8 * at), np.dtype(np.int8)) + next(given, 0))
        own, count = (Buffer(workgroup, word)[0].astype(INDEX), Buffer(dispatch, word)[_COUNT // 4].astype(INDEX))
        for op in named(kernel, "stream.dispatch.workgroup.id", "stream.dispatch.workgroup.count"):
            op.result.replace_all_uses_with((own if op.name.endswith("id") else count).value)
            op.erase()
        for step in list(body)[:-1]:
            block.append(step)
        llvm.ReturnOp(arg=constant(0, np.int32).value)
    return len(bindings)


def _export(name: str, ordinal: int, words: int, bindings: int) -> None:
    buffers = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * bindings)
    layout = ir.Attribute.parse(f"#hal.pipeline.layout<constants = {words}, bindings = [{buffers}]>")
    number = ir.IntegerAttr.get(mlir_type(INDEX), ordinal)
    export = iree_ops.create("hal.executable.export", regions=2, sym_name=name, ordinal=number, layout=layout)
    counts = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), mlir_type(INDEX))
    with ir.InsertionPoint(counts):
        iree_ops.create("hal.return", [counts.arguments[1], index(1).value, index(1).value])


def _library(name: str, format: str) -> ir.OpView:
    """Returns the module for its code. IREE's flags say the rest of its target."""
    executable = iree_ops.create("hal.executable", regions=1, sym_name=name, sym_visibility="private")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        target = ir.Attribute.parse(f'#hal.executable.target<"llvm-cpu", "{format}", {{}}>')
        variant = iree_ops.create("hal.executable.variant", regions=1, sym_name=_VARIANT, target=target)
        # IREE merges executables that look alike but for their names, and it sees these without their code.
        variant.attributes["qpipe.library"] = ir.StringAttr.get(name)
        iree_ops.create("hal.executable_end")
    with ir.InsertionPoint(variant.regions[0].blocks.append()):
        code = builtin.ModuleOp()
        iree_ops.create("hal.executable.variant_end")
    return code


def take_out_libraries(program: Program) -> dict[str, str]:
    """The text of each, by its name. The program keeps only their entry points."""
    texts = {}
    for op in program.module.regions[0].blocks[0]:
        if op.operation.name == "hal.executable":
            texts[op.attributes["sym_name"].value] = op.get_asm(print_generic_op_form=True, use_local_scope=True)
            *_, code, _ = op.regions[0].blocks[0].operations[0].regions[0].blocks[0]
            for function in list(code.regions[0].blocks[0]):
                function.erase()
    return texts


@dataclass(frozen=True)
class LinkKernels(Pass):
    name = "link-kernels"

    format: str = "embedded-elf-x86_64"

    def __call__(self, program: Program) -> None:
        top = [op.operation for op in program.module.regions[0].blocks[0]]
        executables = {op.attributes["sym_name"].value: op for op in top if op.name == "stream.executable"}
        launches, constants, words = defaultdict(list), Constants(program), _Words()
        for op in (each for host in top if host.name != "stream.executable" for each in named(host, "flow.dispatch")):
            launches[op.attributes["entry_points"][0].value[-1]].append(_Launch(op, constants))
        constants.define()
        count = min(max(len(launches) // _FEWEST_KERNELS, 1), _MOST_LIBRARIES, len(launches))
        with ir.InsertionPoint(program.main):
            libraries = [(f"kernels_{at}", _library(f"kernels_{at}", self.format)) for at in range(count)]
        for number, (name, own) in enumerate(launches.items()):
            (library, code), ordinal = libraries[number % count], number // count
            numbers = list(map(_Number.of, zip(*(launch.numbers for launch in own), strict=True)))
            with ir.InsertionPoint(code.regions[0].blocks[0]):
                bindings = _define(name, iree_ops.function_of(executables[name]), numbers)
            with ir.InsertionPoint(code):
                _export(name, ordinal, sum(number.words for number in numbers), bindings)
            for launch in own:
                launch.rewrite([library, _VARIANT, name], numbers, constants, words)
        for executable in executables.values():
            executable.erase()
        constants.drop_unread()
