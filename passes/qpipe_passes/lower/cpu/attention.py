"""The kernel for attention.

A unit of work is one head and a panel of queries. Vectors run along the queries, so the softmax needs no sums across
lanes. The keys pass in blocks, with a running softmax, so the scores stay in the first cache at any length. The head's
keys and values are copied together first: where they lie, their stride maps them to a few sets of the cache.

Where the result becomes 8-bit codes, here or later, the products are taken in 16 bits, unless a head's numbers are too
wide for that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower.control import branch, fold, for_, in_chunks
from qpipe_passes.lower.cpu.heads import WORD, Tokens, WordHead, paired, suits_codes, word
from qpipe_passes.lower.cpu.isa import FLOAT, Dot, Isa
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer, on_stack
from qpipe_passes.lower.cpu.results import finished
from qpipe_passes.lower.cpu.vectors import joined, transposed
from qpipe_passes.lower.expr import (
    Expr,
    Index,
    ceil_div,
    constant,
    fma,
    maximum,
    minimum,
    product,
    ravel,
    unravel,
)
from qpipe_passes.lower.functions import exp_of_negative

_BLOCK_TILES = 16
_LOWEST = float(np.finfo(np.float32).min)

Mask = Callable[[Expr, int], Expr]  # of a key, for so many queries


def panel_width(isa: Isa) -> int:
    return 2 * isa.lanes


@dataclass(frozen=True)
class _Panel:
    """Its buffers lie as [row, query], with rows as wide as the widest panel."""

    isa: Isa
    dot: Dot
    key: Tokens
    value: Tokens
    queries: Buffer
    scores: Buffer
    sums: Buffer
    mask: Mask | None
    query_steps: Expr | None  # of words
    width: int

    def _row(self, buffer: Buffer, row: Index) -> Buffer:
        return buffer + row * panel_width(self.isa)

    def _products(
        self, depth: Index, scalars: Callable[[Expr], Sequence[Expr]], rows: int, vectors: Buffer
    ) -> list[Expr]:
        """For each row of scalars, its sums of products with the vectors, in float32."""
        lanes, kind = self.isa.lanes, self.dot.row_type

        def advance(step: Expr, totals: list[Expr]) -> list[Expr]:
            shared = [self._row(vectors, step).load(at, lanes).view(kind) for at in range(0, self.width, lanes)]
            earlier, spread = iter(totals), (each.broadcast(lanes).view(kind) for each in scalars(step))
            return [self.dot.multiply(self.isa, next(earlier), x, vector) for x in spread for vector in shared]

        totals = fold(0, depth, 1, [constant(0, self.dot.accumulator, lanes)] * (rows * self.width // lanes), advance)
        if self.width > lanes:
            totals = [joined(totals[at : at + 2]) for at in range(0, len(totals), 2)]
        return [total.astype(np.float32) for total in totals]

    def _score(self, first: Expr, count: Expr, largest: Expr) -> Expr:
        """Writes a block's scores, and returns the largest of each query. A short last tile repeats its last key."""
        height = _key_tile(self.isa)

        def tile(top: Expr, largest: list[Expr]) -> list[Expr]:
            tokens = [minimum(top + row, count - 1) for row in range(height)]
            rows = [self.key[first + token] for token in tokens]
            totals = self._products(self.key.features, lambda step: [row[step] for row in rows], height, self.queries)
            for token, score in zip(tokens, totals, strict=True):
                if self.query_steps is not None:
                    score = score * self.query_steps.shuffle(range(self.width))
                self._row(self.scores, token)[0] = score = score + (
                    self.mask(first + token, self.width) if self.mask else 0
                )
                largest = [maximum(score, largest[0])]
            return largest

        return fold(0, count, height, [largest], tile)[0]

    def _weigh(self, count: Expr, largest: Expr) -> Expr:
        """Turns the scores into weights, and returns their sum."""

        def exponentiate(token: Expr, sums: list[Expr]) -> list[Expr]:
            row = self._row(self.scores, token)
            row[0] = weight = exp_of_negative(row.load(0, self.width) - largest)
            return [sums[0] + weight]

        return fold(0, count, 1, [constant(0, np.float32, self.width)], exponentiate)[0]

    def _round_weights(self, count: Expr, total: Expr) -> Expr:
        """To words that add up to the largest word, so that no sum overflows. Returns their step."""
        step = maximum(total, 1e-30) * (1 / WORD)
        factor = 1.0 / step
        self._row(self.scores, count)[0] = constant(0, np.float32, self.width)
        with for_(0, count, 2) as token:
            pair = (word(self._row(self.scores, token + at).load(0, self.width), factor) for at in (0, 1))
            self._row(self.scores, token // 2)[0] = paired(*pair)
        return step

    def _mix(self, first: Expr, count: Expr, kept: Expr, step: Expr | int) -> None:
        values, weights = self.value[first // self.dot.depth], self.scores.view(self.value.buffer.dtype)

        def tile(feature: Index, height: int) -> None:
            def scalars(token: Expr) -> list[Expr]:
                own = values + (token * self.value.stride + feature)
                return [own[row] for row in range(height)]

            for row, total in enumerate(self._products(ceil_div(count, self.dot.depth), scalars, height, weights)):
                sums = self._row(self.sums, feature + row)
                sums[0] = fma(sums.load(0, self.width), kept, total * step)

        in_chunks(self.value.features, self.isa.registers // 4, tile)

    def mixed(self, feature: Expr) -> Expr:
        """After `attend`: one feature for all the queries."""
        return self._row(self.sums, feature).load(0, self.width) * self.scores.load(0, self.width)

    def attend(self, store: Callable[[Expr, Index, Expr], None]) -> None:
        """`store` takes some features of one query."""
        lanes, zeros, size = self.isa.lanes, constant(0, np.float32, self.width), _block(self.isa)
        with for_(0, self.value.features) as feature:
            self._row(self.sums, feature)[0] = zeros

        def block(first: Expr, state: list[Expr]) -> list[Expr]:
            count = minimum(self.key.count - first, size)
            largest = self._score(first, count, state[0])
            total, kept = self._weigh(count, largest), exp_of_negative(state[0] - largest)
            self._mix(first, count, kept, 1 if self.query_steps is None else self._round_weights(count, total))
            return [largest, fma(state[1], kept, total)]

        _, total = fold(0, self.key.count, size, [constant(_LOWEST, np.float32, self.width), zeros], block)
        self.scores[0] = 1.0 / total
        with for_(0, self.width, lanes) as top:

            def square(feature: Index, count: int) -> None:
                rows = (self._row(self.sums, feature + min(at, count - 1)).load(top, lanes) for at in range(lanes))
                factors, spare = self.scores.load(top, lanes), self._row(self.scores, 1)
                for number, values in enumerate(transposed([row * factors for row in rows])):
                    spare[number * lanes] = values
                with for_(0, lanes) as query:
                    store(top + query, feature, spare.load(query * lanes, count))

            in_chunks(self.value.features, lanes, square)


def _key_tile(isa: Isa) -> int:
    return min(8, isa.registers * 3 // 8)


def _block(isa: Isa) -> int:
    return _BLOCK_TILES * _key_tile(isa)


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """The mask comes as [batch, head, key, query], with whole panels of queries or just one."""

    name = "attention"

    scale: float
    tokens_first: tuple[bool, ...]
    steps: tuple[Step, ...]
    becomes_bytes: bool  # its result, here or later

    def _rows(self, features: Index, value_features: Index) -> list[Index]:
        """Of a panel in scratch memory: its queries, their words, its sums, and a block's scores."""
        return [features, features, value_features, _block(self.isa) + 1]

    def scratch(self, keys: Index, features: Index, value_features: Index) -> Index:
        """The panel, and then the head's keys and values with their ranges."""
        panel = panel_width(self.isa) * sum(self._rows(features, value_features))
        return 4 * (panel + (features + value_features) * (keys + 4))

    def _word_dot(self, features: int) -> Dot | None:
        if self.isa.dot.saturates and self.isa.lanes == 16:  # two ports serve the product and the sum, or two FMAs
            return None
        return self.isa.word_dot if self.becomes_bytes and features % 2 == 0 else None

    def _head(self, buffer: Buffer, which: int, batch: Expr, head: Expr) -> Tokens:
        shape, features = buffer.shape, product(buffer.shape[3:])
        if self.tokens_first[which]:
            return Tokens(buffer + ravel((batch, 0, head, 0), shape), shape[1], features, product(shape[2:]))
        return Tokens(buffer + ravel((batch, head, 0, 0), shape), shape[2], features, features)

    def _load_queries(self, query: Tokens, first: Expr, target: Buffer) -> None:
        """As [feature, query], scaled. A short last panel repeats its last query."""
        lanes, width = self.isa.lanes, panel_width(self.isa)
        with for_(0, width, lanes) as top:
            rows = [query.clamped(first + top + row) for row in range(lanes)]

            def square(feature: Index, count: int) -> None:
                columns = transposed([row.load_padded(feature, count, lanes) for row in rows])
                for offset, column in enumerate(columns[:count]):
                    target[(feature + offset) * width + top] = column * self.scale

            in_chunks(query.features, lanes, square)

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        lanes, width, (batches, *middle, features) = self.isa.lanes, panel_width(self.isa), inputs[0].shape
        heads, tokens = middle[::-1] if self.tokens_first[0] else middle
        rows = self._rows(features, inputs[2].shape[3])
        queries, query_words, sums, scores, copies = (
            scratch.view(np.float32) + width * sum(rows[:number]) for number in range(len(rows) + 1)
        )
        units = (batches, heads, ceil_div(tokens, width))
        (start, stop), served = share(product(units)), on_stack(1, np.int32)
        with for_(start, stop) as unit:
            batch, head, number = unravel(unit, units)
            query, key, value, result = (
                self._head(each, at, batch, head) for at, each in enumerate(inputs[:3] + outputs)
            )
            first, is_new = number * width, number.equals(0) | unit.equals(start)

            def mask(token: Expr, count: int) -> Expr:
                # An axis of length 1 is broadcast, and a dynamic one may turn out to be so.
                shape, position = inputs[3].shape, (batch, head, token, first)
                at = ravel([minimum(where, size - 1) for where, size in zip(position, shape, strict=True)], shape)
                return inputs[3][at] if isinstance(shape[3], int) and shape[3] == 1 else inputs[3].load(at, count)

            def store(row: Expr, feature: Index, values: Expr) -> None:
                result.clamped(first + row)[feature] = finished(self.isa, values, self.steps)

            def fitted(attend: Callable[[int], None]) -> None:
                """A last panel with few queries takes one vector."""
                rest = tokens % width if isinstance(tokens, int) else lanes
                is_narrow = 0 < rest <= lanes and (
                    (isinstance(tokens, int) and tokens == rest) or tokens - first <= lanes
                )
                branch(is_narrow, lambda: attend(lanes), lambda: attend(width))

            panel = partial(_Panel, self.isa, scores=scores, sums=sums, mask=mask if len(inputs) > 3 else None)

            def in_floats(key: Tokens, value: Tokens, width: int) -> None:
                panel(FLOAT, key, value, queries, query_steps=None, width=width).attend(store)

            self._load_queries(query, first, queries)
            if (dot := self._word_dot(key.features)) is None:
                keys = Tokens(copies, key.count, key.features, key.features)
                values = Tokens(keys[key.count], key.count, value.features, value.features)
                branch(is_new, lambda: key.copy(keys, 4 * lanes))
                branch(is_new, lambda: value.copy(values, 4 * lanes))
                fitted(partial(in_floats, keys, values))
                return
            words, pairs = WordHead.at(copies, key, value), query_words.view(np.int32)
            branch(is_new, lambda: words.fill(key, value, lanes))
            steps, errors = words.round_queries(queries, pairs, width)
            # A fixed step tells beforehand whether words are fine enough. Without one, only the results do.
            coding = self.steps[0].quantization if self.steps else None
            served[0] = constant(0, np.int32)

            def in_words(width: int) -> None:
                own = panel(dot, words.key, words.value, pairs, query_steps=steps, width=width)
                own.attend(lambda row, feature, x: store(row, feature, words.restore(x, feature, x.lanes)))
                is_fine = constant(1, bool) if coding else words.suits_floats(errors.shuffle(range(width)), own.mixed)
                served[0] = is_fine.astype(np.int32)

            branch(not coding or suits_codes(errors, coding.scale), lambda: fitted(in_words))
            branch(served[0].equals(0), lambda: in_floats(key, value, width))
