"""Translates the PTX on its standard input to C, and compiles that to the library that its argument names.

It knows the instructions that LLVM makes of our models. Any other stops the kernel that reaches it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

TYPE = re.compile(r"[bsuf](8|16|32|64)|pred|f16x2")
FLOATS = {"f16": "_Float16", "f32": "float", "f64": "double"}
INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
RELATIONS = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "lo": "<",
    "ls": "<=",
    "hi": ">",
    "hs": ">=",
}
ROUNDINGS = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
ON_FLOATS = {
    **{"div": "{0} / {1}", "rcp": "1 / {0}", "sqrt": "sqrt({0})", "rsqrt": "1 / sqrt({0})", "neg": "-{0}"},
    **{"abs": "fabs({0})", "min": "fmin({0}, {1})", "max": "fmax({0}, {1})", "copysign": "copysign({1}, {0})"},
    **{"ex2": "exp2({0})", "lg2": "log2({0})", "sin": "sin({0})", "cos": "cos({0})", "tanh": "tanh({0})"},
    "fma": "fma({0}, {1}, {2})",
}
ON_INTEGERS = {
    **{"div": "{1} ? (__int128){0} / {1} : -1", "rem": "{1} ? (__int128){0} % {1} : -1", "neg": "-{0}", "not": "~{0}"},
    **{"abs": "{0} < 0 ? -{0} : {0}", "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"},
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) + 8 * sizeof {0} - 64 : 8 * sizeof {0}",
    "prmt": "permuted({0}, {1}, {2})",
    "bfe": "(typeof({0}))({0} << (8 * sizeof {0} - {1} - {2})) >> (8 * sizeof {0} - {2})",
    "bfi": "{1} & ~(((1ull << {3}) - 1) << {2}) | ({0} & (1ull << {3}) - 1) << {2}",
}
PRELUDE = """
#include <math.h>
#include <string.h>
#include "threads.h"
static uint32_t permuted(uint32_t low, uint32_t high, uint32_t order) {
  uint32_t word = 0;
  for (int at = 0; at < 4; at++, order >>= 4) {
    int8_t byte = ((uint64_t)high << 32 | low) >> 8 * (order & 7);
    word |= (uint32_t)(uint8_t)(order & 8 ? byte >> 7 : byte) << 8 * at;
  }
  return word;
}
"""


def bits(kind):
    return 8 if kind == "pred" else 32 if kind == "f16x2" else int(kind[1:])


def c_type(kind):
    return FLOATS.get(kind) or f"{'' if kind[0] == 's' else 'u'}int{bits(kind)}_t"


def listed(operand):
    return [each.strip() for each in operand.strip("{}").split(",")]


class Kernel:
    def __init__(self, name, parameters, symbols):
        self.name, self.symbols, self.registers, self.waits = name, dict(symbols), {}, 0
        self.parameters = re.findall(r"\.param.*?([\w$]+)\s*(?:,|$)", parameters.strip())
        self.sizes = {"local": 0, "shared": 0}

    def raw(self, operand):
        """The bits."""
        if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
            return f"t->{special[1]}[{'xyz'.index(special[2])}]"
        if re.match(r"0[fd]", operand, re.I):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):  # an unknown form of number must fail, and not pass for a register
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        return self.symbols.get(operand) or f"R[{self.registers.setdefault(operand, len(self.registers))}]"

    def get(self, operand, kind):
        if kind == "pred":
            return f"(!{self.raw(operand[1:])})" if operand[0] == "!" else f"(!!{self.raw(operand)})"
        if kind in FLOATS:
            return f"PUN(uint{bits(kind)}_t, {FLOATS[kind]}, {self.raw(operand)})"
        return f"(({c_type(kind)}){self.raw(operand)})"

    def put(self, operand, kind, value):
        if kind in FLOATS:
            return f"{self.raw(operand)} = PUN({FLOATS[kind]}, uint{bits(kind)}_t, {value});"
        return f"{self.raw(operand)} = ({c_type(kind)})({value}){' & 1' * (kind == 'pred')};"

    def memory(self, operand, words, size):
        base, _, offset = operand.strip("[]").partition("+")
        if "param" in words:
            return f"((char *)t->parameters[{self.parameters.index(base)}] + {offset or 0})"
        address = f"{self.raw(base)} + {offset or 0}"
        if "shared" in words:
            return f"mock_shared(t, {address}, {size})"
        return f"mock_global({address}, {size})" if "global" in words else f"(void *)({address})"

    def wait(self, why):
        self.waits += 1
        return f"t->resume = &&wait{self.waits}; return {why}; wait{self.waits}:;"

    def together(self, shown, then):
        show = "".join(f"SHOWN(t)[t->lane][{at}] = {value};" for at, value in enumerate(shown))
        return f"{show} {self.wait('IN_WARP')} {{ {then} }} t->turn ^= 1;"

    def of_threads(self, op, words, operands):
        if op in ("bar", "barrier"):
            return self.wait("AT_BARRIER")
        if op == "shfl" and "bfly" in words:
            partner = f"SHOWN(t)[t->lane ^ {self.get(operands[2], 'b32')}][0]"
            return self.together([self.raw(operands[1])], self.put(operands[0].partition("|")[0], "b32", partner))
        if op == "ldmatrix" and "trans" not in words:
            shown = [f"((uint32_t *){self.memory(operands[1], words, 16)})[{at}]" for at in range(4)]
            reads = enumerate(listed(operands[0]))
            return self.together(
                shown,
                "".join(self.put(to, "b32", f"SHOWN(t)[{8 * at} + t->lane / 4][t->lane % 4]") for at, to in reads),
            )
        if op == "mma":
            results, rows, columns, sums = map(listed, operands)
            call = f"mock_mma(t, '{words[-3][0]}', '{words[-2][0]}', {len(sums) // 2}, {len(columns)}, sums);"
            puts = "".join(self.put(to, "b32", f"sums[{at}]") for at, to in enumerate(results))
            start = f"uint32_t sums[] = {{{', '.join(map(self.raw, sums))}}};"
            return self.together(list(map(self.raw, rows + columns)), start + call + puts)
        return None

    def of_memory(self, op, words, kind, operands):
        if op == "cp":  # it arrives at once. The emulation in lower/cuda checks the waits
            if "global" not in words:
                return ";"
            target, source = (
                self.memory(*pair, operands[2]) for pair in zip(operands, (["shared"], ["global"]), strict=False)
            )
            return f"memcpy({target}, {source}, {operands[2]});" if len(operands) == 3 else None
        if op not in ("ld", "st"):
            return None
        values, address = operands if op == "ld" else operands[::-1]
        values, kind = listed(values), kind if kind[0] == "s" else f"b{bits(kind)}"
        start = f"{c_type(kind)} *p = ({c_type(kind)} *){self.memory(address, words, len(values) * bits(kind) // 8)};"
        moves = (
            self.put(each, kind, f"p[{at}]") if op == "ld" else f"p[{at}] = {self.raw(each)};"
            for at, each in enumerate(values)
        )
        return f"{{ {start} {''.join(moves)} }}"

    def moved(self, words, kind, target, source):
        if "shared" in words:
            return self.put(target, "b64", f"{self.raw(source)} {'-' if 'to' in words else '+'} (uint64_t)t->shared")
        if source[0] == "{":
            size = bits(kind) // len(parts := listed(source))
            joined = " | ".join(
                f"(uint64_t){self.get(each, f'b{size}')} << {size * at}" for at, each in enumerate(parts)
            )
            return self.put(target, f"b{bits(kind)}", joined)
        size = bits(kind) // len(parts := listed(target))
        kind = "pred" if kind == "pred" else f"b{size}"
        puts = (self.put(each, kind, f"whole >> {size * at}") for at, each in enumerate(parts))
        return f"{{ uint64_t whole = {self.raw(source)}; {''.join(puts)} }}"

    def converted(self, words, target, source, operands):
        value = self.get(operands[1], source)
        if target == "f16x2":
            low, high = (f"PUN(_Float16, uint16_t, {self.get(each, source)})" for each in operands[:0:-1])
            return self.put(operands[0], "b32", f"{low} | (uint32_t){high} << 16")
        for rounding in set(words) & ROUNDINGS.keys():
            value = f"{ROUNDINGS[rounding]}({value})"
        if source in FLOATS and target not in FLOATS:
            top = 2 ** (bits(target) - (target[0] == "s"))
            low = -top * (target[0] == "s")
            inside = f"{value} <= {low}.0 ? {low % 2**64}ull : (uint64_t)({c_type(target)}){value}"
            value = f"isnan({value}) ? 0 : {value} >= {top}.0 ? {top - 1}ull : {inside}"
        elif "sat" in words:
            value = f"fmin(fmax({value}, 0), 1)"
        return self.put(operands[0], target, value)

    def compared(self, words, kind, operands):
        (a, b), relation = (self.get(each, kind) for each in operands[1:3]), words[1]
        unordered = f"({a} != {a} || {b} != {b})" if kind in FLOATS else "0"
        if relation in ("nan", "num"):
            test = unordered if relation == "nan" else f"!{unordered}"
        else:
            test = f"({a} {RELATIONS[relation[:2]]} {b} {'||' if len(relation) == 3 else '&& !'} {unordered})"
        if words[2] in INFIX:
            test = f"{test} {INFIX[words[2]]} {self.get(operands[3], 'pred')}"
        return self.put(operands[0], "pred", test)

    def computed(self, op, words, kind, operands):
        target, values = operands[0], [self.get(each, kind) for each in operands[1:]]
        if op == "selp":
            return self.put(target, kind, f"{self.get(operands[3], 'pred')} ? {values[0]} : {values[1]}")
        if op in ("shl", "shr"):
            count = self.get(operands[2], "u32")
            shifted = f"(__int128){values[0]} {'<<' if op == 'shl' else '>>'} ({count} < 64 ? {count} : 64)"
            return self.put(target, kind, shifted)
        if op == "shf":
            both, count = f"((uint64_t){values[1]} << 32 | {values[0]})", f"({values[2]} & 31)"
            count = f"({values[2]} < 32 ? {values[2]} : 32)" if "clamp" in words else count
            return self.put(target, kind, f"{both} << {count} >> 32" if "l" in words else f"{both} >> {count}")
        if op in ("mul", "mad") and kind not in FLOATS:
            result = f"{kind[0]}{2 * bits(kind)}" if "wide" in words else kind
            value = f"((__int128){values[0]} * {values[1]} >> {bits(kind) * ('hi' in words)})"
            return self.put(target, result, f"{value} + {self.get(operands[3], result)}" if op == "mad" else value)
        if op in INFIX:
            return self.put(target, kind, f" {INFIX[op]} ".join(values))
        if op == "fma" and {"rm", "rz", "rp"} & set(words):  # libdevice rounds down to find an exponent
            exact = "((double){} * {} + {})".format(*values)
            return (
                self.put(target, kind, f"(float){exact} > {exact} ? nextafterf({exact}, -INFINITY) : {exact}")
                if "rm" in words
                else None
            )
        if formula := (ON_FLOATS if kind in FLOATS else ON_INTEGERS).get(op):
            value = formula.format(*values).replace("fma(", "fmaf(" if kind == "f32" else "fma(")
            nan = f"{values[0]} != {values[0]} || {values[-1]} != {values[-1]} ? NAN : " * ("NaN" in words)
            return self.put(target, kind, nan + value)
        return None

    def instruction(self, words, operands):
        op, kinds = words[0], [each for each in words if TYPE.fullmatch(each)] or [None]
        if op == "brx":
            cases = "".join(f"case {number}: goto {label};" for number, label in enumerate(self.tables[operands[1]]))
            return f"switch ({self.get(operands[0], 'u32')}) {{ {cases} }}"
        if op in ("ret", "bra"):
            return "return DONE;" if op == "ret" else f"goto {operands[0]};"
        if code := self.of_threads(op, words, operands) or self.of_memory(op, words, kinds[-1], operands):
            return code
        if op in ("mov", "cvta"):
            return self.moved(words, kinds[0], *operands)
        if op == "cvt":
            return self.converted(words, *kinds, operands)
        if kinds[0] in (None, "f16x2"):
            return None
        if op == "setp":
            return self.compared(words, kinds[0], operands)
        return self.computed(op, words, kinds[0], operands)

    def statement(self, text):
        if array := re.fullmatch(r"\.(local|shared) .*\.b8\s+([\w$]+)\[(\d+)\]", text):
            start = self.sizes[array[1]]
            self.symbols[array[2]] = f"((uint64_t)t->local + {start})" if array[1] == "local" else f"{start}ull"
            self.sizes[array[1]] += -(-int(array[3]) // 16) * 16
        if not text or text[0] == ".":
            return ""
        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups()
        operands = [each.strip() for each in re.findall(r"\s*\{[^}]*\}|[^,]+", rest)]
        code = self.instruction(name.split("."), operands)
        code = code or f'mock_trap(ILLEGAL_INSTRUCTION, "has {name}, which the mock lacks");'
        return f"if ({self.get(guard, 'pred')}) {{ {code} }}" if guard else code

    def translate(self, directives, body):
        tables = re.findall(r"([\w$]+):\s*\.branchtargets([^;]*);", body)
        lines, self.tables = [], {name: listed(labels) for name, labels in tables}
        for text in body.split(";"):
            labels, rest = re.fullmatch(r"((?:[\s{}]|[\w$]+:(?!:))*)(.*)", text, re.S).groups()
            lines += [*(f"{label};" for label in re.findall(r"[\w$]+:", labels)), self.statement(rest.strip())]
        limits = re.search(r"\.(?:max|req)ntid (.*)", directives)
        most = limits[1].replace(",", "*") if limits else 1024
        code = "\n".join(lines)
        return f"""
            static int run_{self.name}(Thread *t) {{
              uint64_t *R = t->registers;
              if (t->resume) goto *t->resume;
              start: t->resume = &&start;
              {code}
              return DONE;
            }}
            Kernel kernel_{self.name} = {{
              run_{self.name}, {len(self.registers)}, {self.sizes["local"]}, {self.sizes["shared"]}, {most}
            }};"""


def to_c(ptx):
    ptx, parts = re.sub(r"//.*", "", ptx), [PRELUDE]
    symbols = dict.fromkeys(re.findall(r"\.extern \.shared .*? ([\w$]+)\[\]", ptx), "0ull")
    for name, size, content in re.findall(
        r"^\S*\s*\.(?:const|global) .*\.b8 ([\w$]+)\[(\d+)\](?: = (\{.*\}))?;", ptx, re.M
    ):
        parts.append(f"static const uint8_t {name}[{size}] = {content or '{0}'};")
        symbols[name] = f"((uint64_t){name})"
    entries = re.findall(r"\.entry ([\w$]+)\((.*?)\)(.*?)^\{(.*?)^\}", ptx, re.S | re.M)
    return "\n".join(
        parts + [Kernel(name, parameters, symbols).translate(*rest) for name, parameters, *rest in entries]
    )


if __name__ == "__main__":
    library, partial = Path(sys.argv[1]), Path(f"{sys.argv[1]}.{os.getpid()}")
    flags = ["-w", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", f"-I{Path(__file__).parent}", "-o", partial]
    command = ["gcc", *flags, "-x", "c", "-", "-x", "none", library.with_name("libcuda.so.1"), "-lm"]
    subprocess.run(command, input=to_c(sys.stdin.read()), text=True, check=True)
    partial.replace(library)
