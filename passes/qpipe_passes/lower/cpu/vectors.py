"""Shuffles that several kernels share."""

from collections.abc import Sequence

from qpipe_passes.lower.expr import Expr


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """Of a square of vectors of 32 bits. Its steps are x86's fast ones: two within 128 bits, then whole 128 bits."""
    size, lanes = len(rows), range(len(rows))

    def exchanged(rows: Sequence[Expr], apart: int, low: list[int], offset: int) -> list[Expr]:
        high = [lane + offset for lane in low]
        return [rows[at & ~apart].shuffle(high if at & apart else low, rows[at | apart]) for at in lanes]

    rows = exchanged(rows, 1, [lane & ~3 | lane >> 1 & 1 | size * (lane & 1) for lane in lanes], 2)
    rows = exchanged(rows, 2, [lane & ~2 | size * (lane >> 1 & 1) for lane in lanes], 2)
    rows = [rows[at & ~3 | at >> 1 & 1 | at << 1 & 2] for at in lanes]
    for apart in (4, 8)[: size // 8]:
        rows = exchanged(rows, apart, [lane // 4 * 8 + lane % 4 for lane in lanes], 4)
    return rows


def interleaved(first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """The low halves of each 128 bits, element by element, and the high halves."""
    count, run = first.lanes or 0, 16 // first.dtype.itemsize
    low = [at // run * run + at % run // 2 + at % 2 * count for at in range(count)]
    return first.shuffle(low, second), first.shuffle([at + run // 2 for at in low], second)


def joined(vectors: Sequence[Expr]) -> Expr:
    """Of 1, 2, 4 or more equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * (first.lanes or 0)), second)
