"""Grows a graph node by node. ONNX Runtime runs each node as it is added, so every tensor's values are at hand.

That makes the comparison sound. A tensor is exact, and must match bit for bit, or it has noisy copies, into which every
inexact op injected an error of the size that a right implementation may make. Their spread is its tolerance. Ops
that jump, such as Floor and ArgMax, get only exact operands, and a node that magnifies the noise too far is dropped.
"""

import enum
import itertools
import random

import numpy as np
from onnx import helper

from conformance import oracle
from conformance.random_graphs.graph import RUNS, Value, make_model, reads

COPIES = 6
MAX_RANK, MAX_ELEMENTS, MAX_FLOAT = 5, 20_000, 1e4
_TYPES = {
    "f": ["float32"] * 8 + ["float16", "float16", "float64"],
    "i": ["int64", "int64", "int32", "int32", "int16", "int8"],
    "u": ["uint8", "uint8", "uint16", "uint32", "uint64"],
    "b": ["bool"],
}
ANY, NUMBER, FLOAT, SIGNED, INTEGER = "fffiiub", "ffiu", "f", "ffi", "iu"
MAKERS = {}


def maker(weight=1, *, keeps_type=False):
    """Registers a function that adds an op of some family. With `keeps_type`, it mostly keeps the type and rank."""

    def register(function):
        MAKERS[function] = weight, keeps_type
        return function

    return register


class Unfit(Exception):
    """The node would be invalid, undefined, or too sensitive to rounding to be judged."""


def require(condition):
    if not condition:
        raise Unfit


class Error(enum.Enum):
    """The error that a right implementation of an op may make in floats."""

    NONE = enum.auto()
    JUMPS = enum.auto()  # none, but the least error in an operand can change the result by any amount
    ROUNDING = enum.auto()  # of each result
    FUNCTION = enum.auto()  # that of a polynomial: of each result, of 1, and of the first operand
    SUM = enum.auto()  # of the largest operand or result, since terms may cancel, and of the first operand


def fixed(*sizes):
    return [(size, size) for size in sizes]


def is_fixed(*dims):
    return all(a == b for a, b in dims)


def filled(value):
    return all(array.size for array in value.arrays)


def small(value):
    """Whether sums of its products fit in 32 bits."""
    return value.dtype.kind == "f" or value.all(lambda array: np.abs(array.astype(np.float64)) <= 20)


class Builder:
    def __init__(self, seed, opset, *, plain=False):
        """With `plain`, floats are float32 and no input is empty."""
        self.random, self.numpy = random.Random(seed), np.random.default_rng(random.Random(seed).getrandbits(64))
        self.opset, self.plain = opset, plain
        self.nodes, self.values, self.pool = [], {}, []
        self.forced = None  # what the next `pick` must give
        self._numbers = itertools.count()
        self._free_share = self.choice(0, 0.3, 0.6)

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        require(low <= high)
        return self.random.randint(low, high)

    def some(self, **options):
        """Attributes, each left out or with one of its listed values."""
        return {name: self.choice(*values) for name, values in options.items() if self.chance(0.6)}

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank, count=None):
        chosen = self.random.sample(range(rank), count or self.between(1, rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def name(self, start):
        return f"{start}{next(self._numbers)}"

    def dim(self, least=0):
        sizes = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 17] + [0] * (not self.plain)
        if self.chance(self._free_share):
            return tuple(max(least, self.choice(*sizes)) for _ in RUNS)
        return (max(least, self.choice(*sizes[:13])),) * 2

    def type(self, kinds):
        kind = self.choice(*kinds)
        return np.dtype("float32" if self.plain and kind == "f" else self.choice(*_TYPES[kind]))

    def _filler(self, dtype):
        if dtype.kind == "b":
            return lambda shape: self.numpy.random(shape) < 0.5
        if dtype.kind == "f" and self.chance(0.3):  # quarters give ties and zeros, and their arithmetic is exact
            return lambda shape: self.numpy.integers(-12, 13, shape) / 4
        if dtype.kind == "f":
            return self.numpy.standard_normal
        limits = np.iinfo(dtype)
        low, high = (limits.min + 1, limits.max) if self.chance(0.35) else (max(limits.min, -9), 9)
        return lambda shape: self.numpy.integers(low, high, shape, dtype, endpoint=True)

    def source(self, arrays, stored=False, declared=None):
        value = Value(self.name("w" if stored else "x"), arrays, None, stored, declared)
        self.values[value.name] = value
        return value

    def fresh(self, dims, dtype, fill=None, *, stored=0.0):
        """A new input, or with the probability `stored` and if its sizes allow, a weight."""
        dtype, shapes = np.dtype(dtype), [tuple(dim[run] for dim in dims) for run in RUNS]
        require(all(np.prod(shape) <= MAX_ELEMENTS for shape in shapes))
        fill = fill or self._filler(dtype)
        arrays = [np.asarray(fill(shape)).astype(dtype) for shape in shapes]
        if is_fixed(*dims) and self.chance(stored):
            return self.source([arrays[0]] * 2, True)
        declared = [
            self.name("d") if self.chance(self._free_share / 3) else a if a == b else f"n{a}_{b}" for a, b in dims
        ]
        return self.source(arrays, declared=declared)

    def constant(self, content, dtype=np.int64):
        return self.source([np.array(content, dtype)] * 2, True)

    def given(self, make, dtype=np.int64, *, fed=0.2):
        """An operand that `make` gives for each run: an input if they differ, and else most often a constant."""
        arrays = [np.array(make(run), dtype) for run in RUNS]
        return self.source(arrays, np.array_equal(*arrays) and not self.chance(fed))

    def operand(self, dims, dtype, *, exact=False, stored=0.5):
        found = [each for each in self.pool if (each.dims, each.dtype) == (dims, dtype) and not (exact and each.noisy)]
        return self.choice(*found) if found and self.chance() else self.fresh(dims, dtype, stored=stored)

    def broadcastable(self, dims, *, both_ways=True):
        """Sizes that broadcast with `dims`, in which a free size may be 1 in only one run."""

        def other(dim):
            if both_ways and 1 in dim and self.chance(0.4):
                return tuple(new if size == 1 else size for size, new in zip(dim, self.dim(), strict=True))
            if self.chance(self._free_share / 3):
                return self.choice((1, dim[1]), (dim[0], 1))
            return (1, 1) if self.chance(0.25) else dim

        return [other(dim) for dim in dims[self.between(0, len(dims)) if self.chance(0.4) else 0 :]]

    def pick(self, kinds=ANY, ranks=(0, 4), *, exact=False, where=None, least=0):
        """A tensor, most often a recent one. `least` is the smallest size that it may have along any axis."""

        def suits(value):
            fits = value.dtype.kind in kinds and ranks[0] <= value.rank <= ranks[1] and not (exact and value.noisy)
            return fits and all(min(dim) >= least for dim in value.dims) and (where is None or where(value))

        forced, self.forced = self.forced, None
        if forced:
            require(suits(forced))
            return forced
        if (found := list(filter(suits, self.pool))) and self.chance(0.9):
            return found[-1] if self.chance(0.7) else self.choice(*found)
        for _ in range(20):
            dims = [self.dim(least) for _ in range(max(self.between(*ranks), self.between(*ranks)))]
            if suits(value := self.fresh(dims, self.type(kinds))):
                self.pool.append(value)
                return value
        raise Unfit

    def _disturbed(self, array, floor, error):
        if array.dtype.kind != "f":
            return array
        step = {2: 2.0**-10, 4: 2.0**-21, 8: 2.0 ** (-50 if error is Error.ROUNDING else -21)}[array.dtype.itemsize]
        size = np.abs(array.astype(np.float64)) + floor
        size = np.where(size > 0, size + np.finfo(array.dtype).tiny / step, 0)  # a target may flush denormals
        noise = self.numpy.uniform(1, 2, array.shape) * self.numpy.choice([-1, 1], array.shape)
        return np.asarray(array + step * size * noise).astype(array.dtype)

    def _noisy_results(self, session, operands, run, copy, error):
        arrays = [value.noisy[run][copy] if value.noisy else value.arrays[run] for value in operands]
        if error in (Error.FUNCTION, Error.SUM):
            arrays[0] = self._disturbed(arrays[0], 0, error)
        results = session.run(None, {value.name: array for value, array in zip(operands, arrays, strict=True)})
        if error is Error.NONE:
            return results
        largest = max([1, *(float(np.abs(a).max(initial=0)) for a in (*arrays, *results) if a.dtype.kind == "f")])
        floor = {Error.ROUNDING: 0, Error.FUNCTION: 1, Error.SUM: largest}[error]
        return [self._disturbed(result, floor, error) for result in results]

    def add(self, op, inputs, error=Error.NONE, *, results=1, **attributes):
        """Adds a node, and returns its result, or a list of several. None stands for an operand that is left out."""
        names = [self.name("t") for _ in range(results)]
        node = helper.make_node(op, [value.name if value else "" for value in inputs], names, **attributes)
        operands = [self.values[name] for name in reads(node)]
        inexact = any(value.noisy for value in operands)
        require(not (inexact and error is Error.JUMPS))
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        model = make_model([node], [value.info([None] * value.rank) for value in operands], outputs, self.opset)
        try:
            session = oracle.session(model)
            runs = [session.run(None, {value.name: value.arrays[run] for value in operands}) for run in RUNS]
            values = [Value(name, [runs[run][index] for run in RUNS]) for index, name in enumerate(names)]
            if inexact or error not in (Error.NONE, Error.JUMPS):
                noisy = [[self._noisy_results(session, operands, run, n, error) for n in range(COPIES)] for run in RUNS]
                for index, value in enumerate(values):
                    if value.dtype.kind == "f":
                        value.noisy = [[copy[index] for copy in noisy[run]] for run in RUNS]
        except Exception as problem:
            if "onnxruntime" not in type(problem).__module__ and not isinstance(problem, RuntimeError):
                raise
            raise Unfit from None
        return self.append(node, values)

    def append(self, node, values):
        require(all(map(_can_be_judged, values)))
        self.nodes.append(node)
        self.values |= {value.name: value for value in values}
        self.pool += values
        return values[0] if len(values) == 1 else values

    def attempt(self, make, forced=None):
        """Whether `make` added its nodes. If not, the graph is as it was."""
        nodes, pool, self.forced = list(self.nodes), list(self.pool), forced
        try:
            with np.errstate(all="ignore"):
                make(self)
        except Unfit:
            self.nodes, self.pool = nodes, pool
            return False
        finally:
            self.forced = None
        return True


def _can_be_judged(value):
    for run, array in enumerate(value.arrays):
        if array.ndim != value.rank or array.ndim > MAX_RANK or array.size > MAX_ELEMENTS:
            return False
        if array.dtype.kind != "f":
            continue
        largest = float(np.abs(array).max(initial=0))
        if not largest <= MAX_FLOAT:
            return False
        if value.noisy:
            if any(each.shape != array.shape or not np.isfinite(each).all() for each in value.noisy[run]):
                return False
            if value.tolerance(run) > (0.1 if array.dtype == np.float16 else 1e-3) * max(largest, 0.5):
                return False
    return True
