"""One head of attention as the dot product reads it: in float32, or in words of 16 bits, which multiply twice as fast.

Words span each feature's own range over the tokens. Its centre can be taken off: off the keys since the softmax does
not see it, and off the values since their weights add up to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import Expr, Index, Operand, ceil_div, constant, fma, maximum, minimum
from qpipe_passes.lower.functions import ROUNDER

WORD = 32767.0
_KEY_WORD = 8191.0  # so the magnitudes of a query's words may add up to 2^18
_TINY = 1e-20
# A result's mean error, for each unit of the values' reach from their centre: from rounding the weights, and from
# rounding the scores, for each unit of the query's length when the keys span -1..1. Both are the worst measured.
_WEIGHT_ERROR, _SCORE_ERROR = 3.5e-5, 3e-6
_MOST_ERROR = 0.008  # in steps of the result, so it is also the share of codes that differ from float32's
_MOST_SHARE = 1e-3  # of a float result's mean magnitude: 60 dB, where the codes that it becomes have about 40
_AHEAD = 8  # tokens


@dataclass(frozen=True)
class Tokens:
    """One head of a tensor."""

    buffer: Buffer
    count: Index
    features: int
    stride: Index

    def __getitem__(self, token: Index) -> Buffer:
        return self.buffer + token * self.stride

    def clamped(self, token: Index) -> Buffer:
        return self[minimum(token, self.count - 1)]

    def each_run(self, lanes: int, body: Callable[[Expr, Index, int], None], step: int = 1) -> None:
        """Calls `body(token, feature, count)`."""
        with for_(0, self.count, step) as token:
            in_chunks(self.features, lanes, lambda feature, count: body(token, feature, count))

    def copy(self, target: "Tokens", lanes: int) -> None:
        def move(token: Expr, feature: Index, count: int) -> None:
            self[token + _AHEAD].prefetch(feature, level=1)
            target[token][feature] = self[token].load(feature, count)

        self.each_run(lanes, move)


def word(x: Expr, factor: Expr) -> Expr:
    """The rounded product, in the low half of an int32."""
    return fma(x, factor, ROUNDER).view(np.int32)


def paired(low: Expr, high: Expr) -> Expr:
    return low & 0xFFFF | high << 16


@dataclass(frozen=True)
class Ranges:
    """Of each feature: its centre, the step between words, and the reciprocal of that."""

    memory: Buffer
    features: int

    @property
    def centres(self) -> Buffer:
        return self.memory

    @property
    def steps(self) -> Buffer:
        return self.memory + self.features

    def measure(self, tokens: Tokens, largest: float, lanes: int) -> None:
        def run(feature: Index, count: int) -> None:
            def see(token: Expr, ends: list[Expr]) -> list[Expr]:
                tokens[token + _AHEAD].prefetch_run(feature, count)
                x = tokens[token].load(feature, count)
                return [minimum(x, ends[0]), maximum(x, ends[1]), fma(x, 0.0, ends[2])]

            # The third is 0 unless there is a NaN, which the other two pass over.
            first = [constant(each, np.float32, count) for each in (np.inf, -np.inf, 0)]
            low, high, nan = fold(0, tokens.count, 1, first, see)
            self.centres[feature] = centre = (low + high) * 0.5
            self.steps[feature] = step = maximum(_TINY, maximum(high - centre, centre - low)) / largest + nan
            self.memory[2 * self.features + feature] = 1.0 / step

        in_chunks(self.features, lanes, run)

    def words(self, row: Buffer, feature: Index, count: int) -> Expr:
        centred = row.load(feature, count) - self.centres.load(feature, count)
        return word(centred, self.memory.load(2 * self.features + feature, count))


@dataclass(frozen=True)
class WordHead:
    """Keys pair adjacent features, and values pair adjacent tokens."""

    key: Tokens
    value: Tokens
    of_keys: Ranges
    of_values: Ranges

    @staticmethod
    def at(memory: Buffer, key: Tokens, value: Tokens) -> "WordHead":
        of_keys, of_values = Ranges(memory, key.features), Ranges(memory + 3 * key.features, value.features)
        words, pairs = (memory + 3 * (key.features + value.features)).view(np.int32), key.features // 2
        values = Tokens(words + key.count * pairs, ceil_div(key.count, 2), value.features, value.features)
        return WordHead(Tokens(words, key.count, pairs, pairs), values, of_keys, of_values)

    def fill(self, key: Tokens, value: Tokens, lanes: int) -> None:
        def write_key(token: Expr, feature: Index, count: int) -> None:
            self.key[token].view(np.int16)[feature] = self.of_keys.words(key[token], feature, count).astype(np.int16)

        def write_values(token: Expr, feature: Index, count: int) -> None:
            pair = (self.of_values.words(value.clamped(token + at), feature, count) for at in (0, 1))
            self.value[token // 2][feature] = paired(*pair)

        self.of_keys.measure(key, _KEY_WORD, 4 * lanes)
        key.each_run(4 * lanes, write_key)
        self.of_values.measure(value, WORD, 4 * lanes)
        value.each_run(4 * lanes, write_values, 2)

    def round_queries(self, queries: Buffer, target: Buffer, width: int) -> tuple[Expr, Expr]:
        """From [feature, query] to [pair, query]. Gives each query's step, and the error to expect in its results."""
        features = self.of_keys.features

        def scaled(feature: Expr) -> Expr:
            return queries.load(feature * width, width) * self.of_keys.steps[feature]

        def see(feature: Expr, norms: list[Expr]) -> list[Expr]:
            size = abs(scaled(feature))
            return [norms[0] + size, fma(size, size, norms[1]), maximum(size, norms[2])]

        total, squares, peak = fold(0, features, 1, [constant(0, np.float32, width)] * 3, see)
        step = maximum(maximum(total / float(2**18 - features), peak / WORD), _TINY)
        factor = 1.0 / step
        with for_(0, features, 2) as feature:
            target[feature // 2 * width] = paired(*(word(scaled(feature + at), factor) for at in (0, 1)))

        def add_square(feature: Expr, sums: list[Expr]) -> list[Expr]:
            reach = self.of_values.steps[feature] * WORD
            return [fma(reach, reach, sums[0])]

        [reaches] = fold(0, self.of_values.features, 1, [constant(0, np.float32)], add_square)
        errors = fma(squares, (_KEY_WORD * _SCORE_ERROR) ** 2, _WEIGHT_ERROR**2)
        return step, (errors * (reaches / float(self.of_values.features))).sqrt()

    def restore(self, x: Expr, feature: Index, count: int | None) -> Expr:
        """Values from a mix of their words: of `count` features, or of one."""
        return fma(x, self.of_values.steps.load(feature, count), self.of_values.centres.load(feature, count))

    def suits_floats(self, errors: Expr, mixed: Callable[[Expr], Expr]) -> Expr:
        """Whether a panel's errors are small beside its results. `mixed` gives one feature's, before `restore`."""

        def add(feature: Expr, sums: list[Expr]) -> list[Expr]:
            return [sums[0] + abs(self.restore(mixed(feature), feature, None))]

        [sizes] = fold(0, self.of_values.features, 1, [constant(0, np.float32, errors.lanes)], add)
        return _are_small(errors / sizes, _MOST_SHARE / self.of_values.features)


def _are_small(errors: Expr, limit: float) -> Expr:
    return (errors * errors).total() < limit**2 * (errors.lanes or 1)


def suits_codes(errors: Expr, step: Operand) -> Expr:
    """Whether a panel's errors are small beside a fixed step."""
    return _are_small(errors / step, _MOST_ERROR)
