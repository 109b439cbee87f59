"""Mends a fault in IREE's bytecode that gives wrong sizes, and so wrong answers, after a branch.

A branch hands values on as a list of moves between registers. IREE orders them without seeing that a 64-bit register is
two of 32 bits, so a move may read what an earlier one has overwritten. The same moves in another order are right.
"""

import re
import struct
import subprocess
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyqpipe.compiler.iree_compile import CompilerFault
from pyqpipe.session.hardware import runtime_tool
from qpipe_dialect.errors import Error

Move = tuple[str, str]  # registers as IREE prints them: i3, r3, or R3 for a reference that is given up
_FLAGS = {"i": 0, "r": 0x8000, "R": 0xC000}
_CAUSE = "it wrote a branch that overwrites its own values"
_LARGE = 1 << 20
_MOVE = re.compile(r"%([irR]\d+)->%([irR]\d+)")


def _read_after_write(moves: Sequence[Move]) -> list[str]:
    written = [target.lower() for _, target in moves]
    return [source.lower() for place, (source, _) in enumerate(moves) if source.lower() in written[:place]]


def in_safe_order(moves: Sequence[Move], scratch: set[str]) -> list[Move]:
    """Each register is read before it is written, but for those in which IREE parks a value."""

    def must_wait(move: Move, other: Move) -> bool:
        (source, target), (other_source, other_target) = (map(str.lower, each) for each in (move, other))
        gives_up_early = move[0].startswith("R") and source == other_source
        return (target == other_source and target not in scratch) or source == other_target in scratch or gives_up_early

    left, ordered = list(moves), []
    while left:
        ready = next((move for move in left if not any(must_wait(move, each) for each in left if each != move)), None)
        if ready is None:
            raise CompilerFault(f"iree-compile failed: {_CAUSE}. Fix the sizes with --shape.", _CAUSE)
        left.remove(ready)
        ordered.append(ready)
    return ordered


def repairs(disassembly: str) -> Iterator[tuple[list[Move], list[Move]]]:
    """Each faulty list of moves, and what it should be."""
    for function in re.split(r"^(?=\S.*\bfunc\b)", disassembly, flags=re.M):
        lists = [_MOVE.findall(arguments) for arguments in re.findall(r"\^bb\d+\(([^)]*)\)", function)]
        suspect = Counter(register for moves in lists for register in _read_after_write(moves))
        mentions = Counter(register.lower() for register in re.findall(r"%([irR]\d+)", function))
        mentions.update(f"i{upper}" for upper in re.findall(r"%i\d+:(\d+)", function))
        scratch = {register for register, count in suspect.items() if mentions[register] == 2 * count}
        for moves in lists:
            if not scratch.issuperset(_read_after_write(moves)):
                yield moves, in_safe_order(moves, scratch)


def _encoded(moves: Sequence[Move]) -> bytes:
    registers = (_FLAGS[register[0]] | int(register[1:]) for move in moves for register in move)
    return struct.pack(f"<{1 + 2 * len(moves)}H", len(moves), *registers)


def _disassembly(path: Path) -> str:
    """A listing spells out all constants, so it is made from a copy in which the large ones have a length of 0."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        _, *others = archive.infolist()
        head = file.read(others[0].header_offset if others else -1)
    for size in (each.file_size for each in others if each.file_size > _LARGE):
        head = head.replace(struct.pack("<Q", size), bytes(8))
    with (hollow := path.with_suffix(".hollow")).open("wb") as copy:
        copy.write(head)
        copy.truncate(path.stat().st_size)
    command = [runtime_tool("iree-dump-module"), "--output=disassembly", hollow]
    done = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    hollow.unlink()
    if done.returncode:
        raise Error("iree-dump-module cannot read what iree-compile wrote. Reinstall the package iree-base-runtime.")
    return done.stdout


def mend_branches(path: Path) -> None:
    if not (changes := {_encoded(old): _encoded(new) for old, new in repairs(_disassembly(path))}):
        return
    with zipfile.ZipFile(path) as archive:  # The program is its first member, and is not compressed.
        program, directory = archive.read(archive.infolist()[0]), archive.start_dir
    for old, new in changes.items():
        if old not in program:
            raise CompilerFault(f"iree-compile failed: {_CAUSE}. Fix the sizes with --shape.", _CAUSE)
        program = program.replace(old, new)
    with path.open("r+b") as file:
        start, checksum = 30 + sum(struct.unpack("<26xHH", file.read(30))), struct.pack("<I", zlib.crc32(program))
        for offset, content in (start, program), (14, checksum), (directory + 16, checksum):
            file.seek(offset)
            file.write(content)
