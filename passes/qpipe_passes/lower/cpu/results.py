"""Applies an epilogue to a run of channels, and stores them."""

from collections.abc import Mapping, Sequence

import numpy as np

from qpipe_dialect.records import Quantization, Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.vectors import joined
from qpipe_passes.lower.expr import Expr, Index, constant, intrinsic, matched, minimum

_PACKED = 4  # vectors of floats that make one of bytes


def _to_integers(x: Expr) -> Expr:
    """Rounds half to even. NaN, and whatever is out of range, gives the lowest integer."""
    if x.lanes == 8:
        return intrinsic("llvm.x86.avx.cvt.ps2dq.256", [x], np.int32, 8)
    rest = constant(0, np.int32, 16), constant(-1, np.int16), constant(4, np.int32)  # all lanes, the usual rounding
    return intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", [x, *rest], np.int32, 16)


def _saturated(name: str, pair: list[Expr], dtype: str) -> Expr:
    lanes = pair[0].lanes or 0
    wide = lanes * pair[0].dtype.itemsize == 64
    return intrinsic(f"llvm.x86.avx512.{name}.512" if wide else f"llvm.x86.avx2.{name}", pair, dtype, 2 * lanes)


def quantize(isa: Isa, x: Expr, quantization: Quantization) -> Expr:
    """The codes of `epilogue.quantize`. On x86, the instructions that narrow also clamp, which halves their number."""
    count, lanes = x.lanes or 1, isa.lanes
    bytes_ = np.dtype(quantization.dtype).itemsize == 1
    if isa.plain or not isa.packs or not bytes_ or not lanes < count <= _PACKED * lanes:
        return epilogue.quantize(x, quantization)
    scaled = minimum(32767.0, x * quantization.reciprocal)
    parts = [
        _to_integers(scaled.shuffle([min(at, count - 1) for at in range(start, start + lanes)]))
        for start in range(0, count, lanes)
    ]
    parts += parts[-1:] * (_PACKED - len(parts))
    halves = [_saturated("packssdw", parts[at : at + 2], "int16") for at in (0, 2)]
    if isinstance(zero := quantization.zero_point, Expr) or zero:
        zero = zero.astype(np.int16) if isinstance(zero, Expr) else zero
        halves = [intrinsic("llvm.sadd.sat", matched(half, zero), np.int16, 2 * lanes) for half in halves]
    codes = _saturated("packuswb" if quantization.dtype == "uint8" else "packsswb", halves, quantization.dtype)
    # Each of those works within 128 bits.
    words = codes.view(np.int32).shuffle(np.arange(lanes).reshape(-1, _PACKED).T.reshape(-1).tolist())
    return words.view(quantization.dtype).shuffle(range(count))


def finished(
    isa: Isa, x: Expr, steps: Sequence[Step], extras: Sequence[Expr] = (), of_row: Mapping[Step, Expr] | None = None
) -> Expr:
    if steps and steps[-1].kind == "quantize" and steps[-1].quantization:
        return quantize(isa, epilogue.apply(x, steps[:-1], extras, of_row), steps[-1].quantization)
    return epilogue.apply(x, steps, extras, of_row)


def store_results(
    isa: Isa,
    totals: Expr,
    steps: Sequence[Step],
    extras: Sequence[Buffer],
    result: Buffer,
    row: Expr,
    column: Index,
    of_row: Mapping[Step, Expr] | None = None,
) -> None:
    """For adjacent channels of one row."""
    store_rows(isa, [totals], steps, extras, result, [row], column, [of_row or {}])


def rows_at_once(isa: Isa, lanes: int) -> int:
    """An epilogue is one long chain of instructions, and it takes four vectors to keep the processor busy."""
    return {isa.lanes: _PACKED, 2 * isa.lanes: 2}.get(lanes, 1)


def store_rows(
    isa: Isa,
    totals: Sequence[Expr],
    steps: Sequence[Step],
    extras: Sequence[Buffer],
    result: Buffer,
    rows: Sequence[Expr],
    column: Index,
    of_rows: Sequence[Mapping[Step, Expr]],
) -> None:
    """The same for several rows, which may repeat."""
    lanes, starts = totals[0].lanes or 1, [row * result.shape[-1] + column for row in rows]
    operands = [
        joined([extra.load(column if len(extra.shape) == 1 else at, totals[0].lanes) for at in starts])
        for extra in extras
    ]
    of_row = {step: joined([each[step].broadcast(totals[0].lanes) for each in of_rows]) for step in of_rows[0]}
    values = finished(isa, joined(totals), steps, operands, of_row)
    for number, at in enumerate(starts):
        result[at] = values if len(rows) == 1 else values.shuffle(range(number * lanes, (number + 1) * lanes))
