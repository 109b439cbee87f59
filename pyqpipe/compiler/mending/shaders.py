"""Mends each kernel's SPIR-V, just before IREE writes it out. `launches.py` gives it the buffers that it gains."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from pyqpipe.compiler.mending.phases import constant_of, inside, operand_groups, rebuild

MOST_TURNS = 65535  # lavapipe silently ends a thread's loops after so many in all
_MARGIN = 1.05  # for loops that start a little under 0
_WORDS = "!spirv.ptr<!spirv.struct<(!spirv.rtarray<i32, stride=4> [0])>, StorageBuffer>"
_COUNTS = "__builtin__NumWorkgroups__"
_COUNTS_TYPE = "!spirv.ptr<vector<3xi32>, Input>"
_WIDE_COMPARISON = re.compile(r"(%\S+) = spirv\.S((?:Less|Greater)Than\w*) (%\S+), (%\S+) : (i64|vector<\dxi64>)")

# Once the turns are spent, each loop ends after its first. No driver can know that this one takes two or three.
_CANARY = """
spirv.GlobalVariable @mark bind(0, {binding}) : {words}
spirv.func @canary() "None" {{
  %zero = spirv.Constant 0 : i32
  %one = spirv.Constant 1 : i32
  %two = spirv.Constant 2 : i32
  %address = spirv.mlir.addressof @{counts} : {counts_type}
  %counts = spirv.Load "Input" %address : vector<3xi32>
  %depth = spirv.CompositeExtract %counts[2 : i32] : vector<3xi32>
  %bit = spirv.BitwiseAnd %depth, %one : i32
  %wanted = spirv.IAdd %bit, %two : i32
  %turns = spirv.Variable : !spirv.ptr<i32, Function>
  spirv.Store "Function" %turns, %zero : i32
  spirv.mlir.loop {{
    spirv.Branch ^head(%zero : i32)
  ^head(%turn: i32):
    %more = spirv.SLessThan %turn, %wanted : i32
    spirv.BranchConditional %more, ^body, ^end
  ^body:
    %next = spirv.IAdd %turn, %one : i32
    spirv.Store "Function" %turns, %next : i32
    spirv.Branch ^head(%next : i32)
  ^end:
    spirv.mlir.merge
  }}
  %taken = spirv.Load "Function" %turns : i32
  %cut = spirv.INotEqual %taken, %wanted : i32
  spirv.mlir.selection {{
    spirv.BranchConditional %cut, ^write, ^end
  ^write:
    %mark = spirv.mlir.addressof @mark : {words}
    %word = spirv.AccessChain %mark[%zero, %zero] : {words}, i32, i32 -> !spirv.ptr<i32, StorageBuffer>
    %number = spirv.Constant {number} : i32
    spirv.Store "StorageBuffer" %word, %number : i32
    spirv.Branch ^end
  ^end:
    spirv.mlir.merge
  }}
  spirv.Return
}}
"""


@dataclass(frozen=True)
class Extras:
    """The buffers that a kernel takes after its own, in this order."""

    spills: bool = False  # one with its push constants
    mark: int = 0  # one that gets this number if the device cuts its loops short

    def __len__(self) -> int:
        return self.spills + bool(self.mark)


def _turns_of_loop(loop: ir.Operation) -> float:
    """At most, for a loop that counts up to a constant."""
    entry, head, *_, last, _ = loop.regions[0].blocks
    test = head.operations[-1].operands[0].owner
    if len(head.operations) != 2 or isinstance(test, ir.Block) or test.operation.name != "spirv.SLessThan":
        return math.inf
    counter, stop = test.operands
    if not len(head.arguments) or counter != head.arguments[0] or (end := constant_of(stop)) is None:
        return math.inf
    start, following = (block.operations[-1].operands[0] for block in (entry, last))
    step = following.owner
    if isinstance(step, ir.Block) or step.operation.name != "spirv.IAdd" or step.operands[0] != counter:
        return math.inf
    return max(end - (constant_of(start) or 0), 0) / max(constant_of(step.operands[1]) or 1, 1) + 2


def turns(op: ir.Operation) -> float:
    """The most that a thread's loops take in all. A vector of threads runs through both sides of a branch."""
    inner = sum(turns(each) for each in inside(op, "spirv.mlir.loop", "spirv.mlir.selection"))
    return _turns_of_loop(op) * (1 + inner) if op.name == "spirv.mlir.loop" else inner


def _with_canary(text: str, binding: int, number: int) -> str:
    code = _CANARY.format(binding=binding, number=number, words=_WORDS, counts=_COUNTS, counts_type=_COUNTS_TYPE)
    interface = "@mark"
    if _COUNTS not in text:
        code = f'spirv.GlobalVariable @{_COUNTS} built_in("NumWorkgroups") : {_COUNTS_TYPE}{code}'
        interface += f", @{_COUNTS}"
    text = re.sub(r"^ *spirv\.Return$", r"spirv.FunctionCall @canary() : () -> ()\n\g<0>", text, flags=re.M)
    return re.sub(r"^ *spirv\.EntryPoint .*$", lambda line: f"{code}{line[0]}, {interface}", text, flags=re.M)


def _unsigned_comparison(match: re.Match[str]) -> str:
    """Mesa 22.3 takes -2^31 for 2^31 where it compares a widened int32 with a constant. Flipped signs hide that."""
    result, order, left, right, kind = match.groups()
    own, lowest = f"%flipped_{match.start()}", str(-(2**63))
    return f"""
        {own} = spirv.Constant {lowest if kind == "i64" else f"dense<{lowest}>"} : {kind}
        {own}_left = spirv.BitwiseXor {left}, {own} : {kind}
        {own}_right = spirv.BitwiseXor {right}, {own} : {kind}
        {result} = spirv.U{order} {own}_left, {own}_right : {kind}"""


def _mend(export: ir.Operation, shader: ir.Operation, most_constants: int, number: int) -> Extras:
    layout, text = str(export.attributes["layout"]), shader.get_asm(use_local_scope=True)
    bindings, constants = layout.count("#hal.pipeline.binding<"), re.search(r"constants = (\d+), ", layout)
    may_be_cut = number and "spirv.mlir.loop" in text and _MARGIN * turns(inside(shader, "spirv.func")[0]) >= MOST_TURNS
    extras = Extras(bool(constants and int(constants[1]) > most_constants), number if may_be_cut else 0)
    # IREE declares no extension for these promises, and makes them of sums that it takes to have 64 bits.
    mended = re.sub(r" \{no_(un)?signed_wrap(, no_unsigned_wrap)?\}", "", text)
    # It lists every variable at the entry point, as SPIR-V 1.4 wants, but may state a version that forbids that.
    mended = re.sub(r"#spirv\.vce<v1\.[0-3]", "#spirv.vce<v1.4", mended)
    mended = _WIDE_COMPARISON.sub(_unsigned_comparison, mended)
    if extras.spills:
        layout = re.sub(r"constants = \d+, ", "", layout)
        mended = mended.replace("PushConstant", "StorageBuffer")
        mended = re.sub(r"GlobalVariable @__push_constant_var__", rf"\g<0> bind(0, {bindings})", mended)
    if extras.mark:
        mended = _with_canary(mended, bindings + extras.spills, number)
    if added := len(extras):
        layout = layout.replace(">]", ">" + ", #hal.pipeline.binding<storage_buffer>" * added + "]", 1)
        export.attributes["layout"] = ir.Attribute.parse(layout)
    if mended != text:
        ir.InsertionPoint(shader).insert(ir.Operation.parse(mended))
        shader.erase()
    return extras


def _add_placeholders(launch: ir.Operation, count: int) -> None:
    """IREE wants a buffer for each binding of the layout, so the first stands in."""
    workload, constants, *parts = operand_groups(launch)
    accesses = list(launch.attributes["resource_accesses"])
    groups = [workload, constants, *(part + part[:1] * count for part in parts)]
    rebuild(launch, groups, resource_accesses=ir.ArrayAttr.get(accesses + accesses[:1] * count))


def _launches(op: ir.Operation) -> Iterator[ir.Operation]:
    for inner in [each.operation for region in op.regions for block in region for each in block]:
        yield from [inner] if inner.name == "stream.cmd.dispatch" else _launches(inner)


def mend_shaders(module: ir.Module, most_constants: int, *, guard_loops: bool) -> dict[str, Extras]:
    """By each kernel's name."""
    found: dict[str, Extras] = {}
    for executable in inside(module.operation, "hal.executable"):
        for variant in inside(executable, "hal.executable.variant"):
            (export,), (code,) = inside(variant, "hal.executable.export"), inside(variant, "builtin.module")
            for shader in inside(code, "spirv.module"):
                number = (len(found) + 1) * guard_loops
                found[export.attributes["sym_name"].value] = _mend(export, shader, most_constants, number)
    for function in inside(module.operation, "util.func", "util.initializer") if any(found.values()) else ():
        for launch in _launches(function):
            if count := len(found[launch.attributes["entry_points"][0].value[-1]]):
                _add_placeholders(launch, count)
    return found
