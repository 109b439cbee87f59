"""The kernels for causal attention, which read keys and values where they lie in the cache.

The cache is [block of tokens, head], and each of those holds its keys, its values and then any scales. Keys lie as
[panel, feature, token], so that vectors of scores run along the tokens. A tile of queries that share a key head goes
through the blocks once, with a running softmax, so nothing here depends on the cache's capacity.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect import ops
from qpipe_passes.lower import cache, iree_ops
from qpipe_passes.lower.cache import BLOCK
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import FAR_AHEAD, Buffer, on_stack
from qpipe_passes.lower.expr import (
    INDEX,
    Expr,
    Index,
    ceil_div,
    constant,
    fma,
    index,
    maximum,
    minimum,
    product,
    round_up,
    select,
    vector_of,
)
from qpipe_passes.lower.functions import exp_of_negative
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor

_TALLEST = 6  # with the widest vectors of a tile, their accumulators just fit in registers
_LOWEST = -1e30


@dataclass(frozen=True)
class _Block:
    keys: Buffer
    values: Buffer
    scales: Buffer | None  # of the keys, and then of the values


@dataclass(frozen=True)
class _CacheKernel(Kernel):
    """Its inputs are the query, the key, the value, any cosines and sines, and any positions."""

    features: int
    rotates: bool

    @property
    def panel(self) -> int:
        return self.isa.vectors * self.isa.lanes

    def start(self, inputs: list[Buffer]) -> Expr:
        """The position of the first token."""
        return inputs[-1][0].astype(INDEX) if inputs[-1].dtype.kind == "i" else index(0)

    def block(self, stored: Buffer, number: Index, head: Expr) -> _Block:
        keys, size = stored + (number * stored.shape[1] + head) * (BLOCK * product(stored.shape[2:])), self.features
        scales = (keys + 2 * BLOCK * size).view(np.float32) if stored.dtype == np.int8 else None
        return _Block(keys, keys + BLOCK * size, scales)

    def head(self, inputs: list[Buffer], which: int, token: Expr, head: Expr) -> Expr:
        """One head of the query, the key or the value."""
        size, half = self.features, self.features // 2
        x = inputs[which].load(token * inputs[which].shape[2] + head * size, size)
        if which == 2 or not self.rotates:
            return x
        cosines, sines = (each.load(token * half, half) for each in inputs[3:5])
        partners = x.shuffle([*range(half, size), *range(half)])
        return x * cosines.shuffle(range(size), cosines) + partners * (-sines).shuffle(range(size), sines)

    def append(self, inputs: list[Buffer], stored: Buffer, token: Expr, head: Expr, spare: Buffer) -> None:
        position, size = self.start(inputs) + token, self.features
        block, place = self.block(stored, position // BLOCK, head), position % BLOCK
        spare = spare.view(stored.dtype)
        for which, target in enumerate((spare, block.values + place * size)):
            x = self.head(inputs, 1 + which, token, head)
            if block.scales is None:
                target[0] = x.astype(stored.dtype)
            else:
                padded = abs(x).shuffle([lane % size for lane in range(1 << (size - 1).bit_length())])
                block.scales[which * BLOCK + place] = scale = cache.scale_for(padded.total(maximum))
                target[0] = cache.codes_of(x, scale)
        column = block.keys + (place // self.panel * (self.panel * size) + place % self.panel)
        with for_(0, size) as feature:
            column[feature * self.panel] = spare[feature]


@dataclass(frozen=True)
class AppendKernel(_CacheKernel):
    name = "append"

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        [stored], tokens, spare = outputs, inputs[0].shape[1], on_stack(self.features, np.float32)
        with for_(*share(stored.shape[1] * tokens)) as unit:
            self.append(inputs, stored, unit % tokens, unit // tokens, spare)


@dataclass(frozen=True)
class _Tile:
    """A row for each query."""

    queries: Buffer
    scores: Buffer  # of one block, and then their weights
    results: Buffer  # before the division by the sums
    sums: Buffer  # a vector for each row
    largest: Buffer  # score so far
    corrections: Buffer  # of the earlier results, for a larger score in this block


@dataclass(frozen=True)
class CausalAttentionKernel(_CacheKernel):
    """The cache is its last input, or for a single token its first output, which it appends to first."""

    name = "causal_attention"

    scale: float
    window: int
    rows: int

    def _multiply(
        self, steps: Index, scalars: Buffer, stride: int, vectors: Buffer, pitch: int, totals: Sequence[Expr]
    ) -> list[Expr]:
        """Adds to each total the products of its row of `scalars` with the `vectors`."""
        lanes = totals[0].lanes or 1

        def advance(step: Expr, totals: list[Expr]) -> list[Expr]:
            source, column = vectors + step * pitch, scalars + step
            source.view(np.int8).prefetch(FAR_AHEAD)
            shared = source.load(0, lanes).astype(np.float32)
            return [fma(column[row * stride], shared, total) for row, total in enumerate(totals)]

        return fold(0, steps, 1, totals, advance)

    def _score(self, tile: _Tile, block: _Block, count: Expr) -> None:
        with for_(0, count, self.panel) as first:
            keys, zeros = block.keys + first * self.features, [constant(0, np.float32, self.panel)] * self.rows
            for row, total in enumerate(
                self._multiply(self.features, tile.queries, self.features, keys, self.panel, zeros)
            ):
                tile.scores[row * BLOCK + first] = (
                    total * block.scales.load(first, self.panel) if block.scales else total
                )

    def _weigh(self, tile: _Tile, block: _Block, count: Expr, row: Expr, place: Expr) -> None:
        """`place` is the query's own, from the block's start. What lies past it may be any bits."""
        lanes, scores = self.isa.lanes, tile.scores + row * BLOCK
        offsets = vector_of(np.arange(lanes, dtype=np.int32))

        def mask(at: Expr, largest: list[Expr]) -> list[Expr]:
            behind = ((place - at).astype(np.int32) - offsets).view(np.uint32)
            scores[at] = seen = select(behind < (self.window or 2**31), scores.load(at, lanes), -np.inf)
            return [maximum(seen, largest[0])]

        largest = fold(0, count, lanes, [tile.largest[row].broadcast(lanes)], mask)[0].total(maximum)
        correction = exp_of_negative((tile.largest[row] - largest).broadcast(lanes))

        def exponentiate(at: Expr, sums: list[Expr]) -> list[Expr]:
            weights = exp_of_negative(scores.load(at, lanes) - largest)
            scores[at] = weights * block.scales.load(BLOCK + at, lanes) if block.scales else weights
            return [sums[0] + weights]

        [tile.sums[row * lanes]] = fold(
            0, count, lanes, [tile.sums.load(row * lanes, lanes) * correction], exponentiate
        )
        tile.largest[row], tile.corrections[row] = largest, correction.lane(0)

    def _mix(self, tile: _Tile, block: _Block, count: Expr) -> None:
        def part(feature: Index, lanes: int) -> None:
            results = [tile.results + (row * self.features + feature) for row in range(self.rows)]
            earlier = [each.load(0, lanes) * tile.corrections[row] for row, each in enumerate(results)]
            totals = self._multiply(count, tile.scores, BLOCK, block.values + feature, self.features, earlier)
            for each, total in zip(results, totals, strict=True):
                each[0] = total

        in_chunks(self.features, self.panel, part)

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        (*inputs, stored), result, size, lanes = [*inputs, *outputs[:-1]], outputs[-1], self.features, self.isa.lanes
        key_heads, start = stored.shape[1], self.start(inputs)
        group = product(result.shape[2:]) // size // key_heads
        queries = result.shape[1] * group
        tiles = ceil_div(queries, self.rows)
        tile = _Tile(*(on_stack(self.rows * length, np.float32) for length in (size, BLOCK, size, lanes, 1, 1)))
        # Later tiles see more keys, so the threads take turns.
        with for_(iree_ops.workgroup("id"), key_heads * tiles, iree_ops.workgroup("count")) as unit:
            head, top = unit // tiles, unit % tiles * self.rows
            if outputs[1:]:  # Tiles that share the head write the same bytes.
                self.append(inputs, stored, index(0), head, tile.queries)

            def query(row: Index) -> tuple[Expr, Expr]:
                """Its token and its head. A short last tile repeats its last query."""
                number = minimum(top + row, queries - 1)
                return number // group, head * group + number % group

            with for_(0, self.rows) as row:
                tile.queries[row * size] = self.head(inputs, 0, *query(row)) * self.scale
                tile.results[row * size] = constant(0, np.float32, size)
                tile.sums[row * lanes], tile.largest[row] = (
                    constant(0, np.float32, lanes),
                    constant(_LOWEST, np.float32),
                )
            first = maximum(start + query(0)[0] - (self.window - 1), 0) if self.window else index(0)
            stop = start + query(self.rows - 1)[0] + 1
            with for_(first // BLOCK, ceil_div(stop, BLOCK)) as number:
                block, count = self.block(stored, number, head), minimum(stop - number * BLOCK, BLOCK)
                self._score(tile, block, count)
                with for_(0, self.rows) as row:
                    self._weigh(tile, block, count, row, start + query(row)[0] - number * BLOCK)
                self._mix(tile, block, count)
            with for_(0, self.rows) as row:
                (token, own), total = query(row), tile.sums.load(row * lanes, lanes).total()
                result[token * result.shape[2] + own * size] = tile.results.load(row * size, size) * (1.0 / total)


def lower_causal_attention(lowering: Lowering, isa: Isa, op: ops.CausalAttention) -> list[Tensor]:
    """Without a cache, it makes one for this call."""
    inputs, group = [Tensor.of(value) for value in op.operands], op.heads // op.key_heads
    kept = [inputs.pop()] if op.cache is not None else []
    tokens, result, form = inputs[0].shape[1], (inputs[0].shape, np.float32), (isa, op.features, bool(op.rotation))
    work = 4 * BLOCK * BLOCK * op.heads * op.features  # the length is not known here
    if kept and isinstance(tokens, int) and tokens == 1:
        kernel = CausalAttentionKernel(*form, op.scale, op.window, ceil_div(group, ceil_div(group, _TALLEST)))
        return kernel.launch(lowering, inputs, [result], work=work, updated=kept)[::-1]
    fresh = [] if kept else [((round_up(tokens, BLOCK), op.key_heads, 2, op.features), np.float32)]
    stored = AppendKernel(*form).launch(lowering, inputs, fresh, work=16 * product(inputs[1].shape), updated=kept)
    kernel = CausalAttentionKernel(*form, op.scale, op.window, _TALLEST)
    return kernel.launch(lowering, [*inputs, *stored], [result], work=work) + stored[: len(kept)]
