"""Small functions for the host's program, each added to the module when it is first called."""

from collections.abc import Sequence

from iree.compiler import ir

from pyqpipe.compiler.mending.phases import inside
from pyqpipe.session.drivers.vulkan import LIMIT_BINDINGS

SLOT = 256  # bytes: no device wants a binding aligned to more
_BUFFER = "!hal.buffer"


def _allocation(size: int) -> str:
    return f"""
      %first = arith.constant 0 : index
      %device = hal.devices.get %first : !hal.device
      %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
      %any = arith.constant -1 : i64
      %size = arith.constant {size} : index
      %type = hal.memory_type<"HostVisible|HostCoherent|DeviceVisible"> : i32
      %usage = hal.buffer_usage<"Transfer|DispatchStorage|MappingScoped|MappingAccessRandom"> : i32
      %buffer = hal.allocator.allocate<%allocator : !hal.allocator>
          affinity(%any) type(%type) usage(%usage) : !hal.buffer{{%size}}"""


def _failure(condition: str, message: str) -> str:
    return f"""
      scf.if {condition} {{
        %status = arith.constant 9 : i32
        util.status.check_ok %status, {ir.StringAttr.get(message)}
      }}"""


class Helpers:
    def __init__(self, module: ir.Module) -> None:
        self._first = inside(module.operation, "util.global", "util.initializer", "util.func")[0]
        self._functions: dict[str, ir.Operation] = {}

    def _call(self, code: str, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
        """Of the function `@own` in the code."""
        if code not in self._functions:
            parsed = ir.Module.parse(code)
            for op in list(parsed.body):
                if "sym_name" in op.attributes and op.attributes["sym_name"].value == "own":
                    op.attributes["sym_name"] = ir.StringAttr.get(f"helper_{len(self._functions)}")
                    self._functions[code] = op
                op.move_before(self._first)
        function = self._functions[code]
        results = function.attributes["function_type"].value.results
        callee = ir.FlatSymbolRefAttr.get(function.attributes["sym_name"].value)
        return list(ir.Operation.create("util.call", results, list(arguments), {"callee": callee}).results)

    def fail_if(self, condition: ir.Value, message: str) -> None:
        self._call(f"util.func private @own(%fails: i1) {{ {_failure('%fails', message)} util.return }}", [condition])

    def grid(self, counts: Sequence[ir.Value], most: Sequence[int]) -> list[ir.Value]:
        """The counts, and whether one is too large. IREE skips a launch only if all three are 0."""
        axes = "".join(
            f"""
            %most{axis} = arith.constant {limit} : index
            %over{axis} = arith.cmpi ugt, %count{axis}, %most{axis} : index
            %new{axis} = arith.select %idle, %zero, %count{axis} : index"""
            for axis, limit in enumerate(most)
        )
        code = f"""
          util.func private @own(%count0: index, %count1: index, %count2: index) -> (index, index, index, i1) {{
            %zero = arith.constant 0 : index
            %smaller = arith.minui %count0, %count1 : index
            %smallest = arith.minui %smaller, %count2 : index
            %idle = arith.cmpi eq, %smallest, %zero : index {axes}
            %either = arith.ori %over0, %over1 : i1
            %over = arith.ori %either, %over2 : i1
            util.return %new0, %new1, %new2, %over : index, index, index, i1
          }}"""
        return self._call(code, counts)

    def wait_for(self, fence: ir.Value) -> None:
        """It stays a call, since IREE fails to compile a check of the wait for a fence that it knows to be null."""
        code = """
          util.func private @own(%fence: !hal.fence) attributes {inlining_policy = #util.inline.never} {
            %forever = arith.constant -1 : i32
            %status = hal.fence.await until([%fence]) timeout_millis(%forever) flags("None") : i32
            util.status.check_ok %status, "failed to wait for the device"
            util.return
          }"""
        self._call(code, [fence])

    def not_empty(self, size: ir.Value) -> ir.Value:
        code = """
          util.func private @own(%size: index) -> index {
            %least = arith.constant 64 : index
            %larger = arith.maxui %size, %least : index
            util.return %larger : index
          }"""
        return self._call(code, [size])[0]

    def is_over_limit(self, length: ir.Value, limit: int) -> ir.Value:
        """`limit` holds until a session tells the device's own."""
        code = f"""
          util.global private mutable @binding_limit = {limit} : index
          util.func public @{LIMIT_BINDINGS}(%bytes: i64) {{
            %limit = arith.index_cast %bytes : i64 to index
            util.global.store %limit, @binding_limit : index
            util.return
          }}
          util.func private @own(%length: index) -> i1 {{
            %limit = util.global.load @binding_limit : index
            %over = arith.cmpi ugt, %length, %limit : index
            util.return %over : i1
          }}"""
        return self._call(code, [length])[0]

    def spare(self) -> ir.Value:
        """A buffer of three slots that the host can read. The first word of each starts as 0."""
        zeros = "".join(
            f"""
            %at{slot} = arith.constant {slot * SLOT} : index
            hal.buffer.store<%buffer : {_BUFFER}>[%at{slot}] value(%zero : i32)"""
            for slot in range(3)
        )
        code = f"""
          util.global private @spare_buffer : {_BUFFER}
          util.initializer {{ {_allocation(3 * SLOT)}
            %zero = arith.constant 0 : i32 {zeros}
            util.global.store %buffer, @spare_buffer : {_BUFFER}
            util.return
          }}
          util.func private @own() -> {_BUFFER} {{
            %buffer = util.global.load @spare_buffer : {_BUFFER}
            util.return %buffer : {_BUFFER}
          }}"""
        return self._call(code)[0]

    def or_spare(self, binding: Sequence[ir.Value], slot: int) -> list[ir.Value]:
        """A buffer, an offset and a length. If that is 0, they are those of a slot of the spare buffer."""
        code = f"""
          util.func private @own(%own: {_BUFFER}, %offset: index, %length: index, %spare: {_BUFFER})
              -> ({_BUFFER}, index, index) {{
            %zero = arith.constant 0 : index
            %start = arith.constant {slot * SLOT} : index
            %slot = arith.constant {SLOT} : index
            %empty = arith.cmpi eq, %length, %zero : index
            %0 = arith.select %empty, %spare, %own : {_BUFFER}
            %1 = arith.select %empty, %start, %offset : index
            %2 = arith.select %empty, %slot, %length : index
            util.return %0, %1, %2 : {_BUFFER}, index, index
          }}"""
        return self._call(code, [*binding, self.spare()])

    def buffer_of(self, words: Sequence[ir.Value]) -> ir.Value:
        arguments = ", ".join(f"%word{at}: i32" for at in range(len(words)))
        stores = "".join(
            f"""
            %at{at} = arith.constant {4 * at} : index
            hal.buffer.store<%buffer : {_BUFFER}>[%at{at}] value(%word{at} : i32)"""
            for at in range(len(words))
        )
        code = f"""
          util.func private @own({arguments}) -> {_BUFFER} {{ {_allocation(4 * len(words))} {stores}
            util.return %buffer : {_BUFFER}
          }}"""
        return self._call(code, words)[0]

    def clear(self, slot: int) -> None:
        code = f"""
          util.func private @own(%spare: {_BUFFER}) {{
            %at = arith.constant {slot * SLOT} : index
            %zero = arith.constant 0 : i32
            hal.buffer.store<%spare : {_BUFFER}>[%at] value(%zero : i32)
            util.return
          }}"""
        self._call(code, [self.spare()])

    def check_marks(self, slots: int, messages: dict[int, str]) -> None:
        """Fails with the message for a number that one of the first slots holds."""
        loads = "".join(
            f"""
            %at{slot} = arith.constant {slot * SLOT} : index
            %word{slot} = hal.buffer.load<%spare : {_BUFFER}>[%at{slot}] : i32
            %mark{slot + 1} = arith.maxui %mark{slot}, %word{slot} : i32"""
            for slot in range(slots)
        )
        checks = "".join(
            f"""
            %number{number} = arith.constant {number} : i32
            %is{number} = arith.cmpi eq, %mark{slots}, %number{number} : i32 {_failure(f"%is{number}", message)}"""
            for number, message in messages.items()
        )
        code = f"""
          util.func private @own(%spare: {_BUFFER}) {{
            %mark0 = arith.constant 0 : i32 {loads}
            %marked = arith.cmpi ne, %mark{slots}, %mark0 : i32
            scf.if %marked {{ {checks} }}
            util.return
          }}"""
        self._call(code, [self.spare()])
