"""Elementary functions of float32 and float64, from arithmetic alone.

IREE has none for float64 on the CPU, Vulkan promises few correct digits, and each differs at NaN and infinity.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qpipe_passes.lower.control import while_
from qpipe_passes.lower.expr import Expr, constant, fma, maximum, minimum, select

_LN2_HIGH = 0.693359375  # so short that its multiples are exact
_LN2_LOW = -2.1219444005469058e-4
# By the size of a float. The first parts are short too, since Vulkan may round the product of an fma.
_TWO_PI_PARTS = {
    4: (6.28125, 0.0019378662109375, -2.562999725341797e-06, 3.968374517882012e-09, -1.9915985256791885e-16),
    8: (6.2831854820251465, -1.7484555314695172e-07, -6.8604979977715316e-15, 3.39137106414756e-31),
}


def _bits(x: Expr) -> Expr:
    return x.view(f"i{x.dtype.itemsize}")


def _magnitude(x: Expr) -> Expr:
    return _bits(x) & (1 << 8 * x.dtype.itemsize - 1) - 1


def _infinity(x: Expr) -> int:
    return int(np.array(np.inf, x.dtype).view(f"i{x.dtype.itemsize}"))


def is_nan(x: Expr) -> Expr:
    """By its bits, since a GPU's compiler may assume that there is none."""
    return _magnitude(x) > _infinity(x)


def is_infinite(x: Expr) -> Expr:
    return _magnitude(x).equals(_infinity(x))


def is_negative(x: Expr) -> Expr:
    """True of -0 too."""
    return _bits(x) < 0


def with_sign(x: Expr, like: Expr) -> Expr:
    return select(is_negative(like), -x, x)


def larger(first: Expr, second: Expr) -> Expr:
    """NaN if either is, as is `smaller`."""
    return select((first > second) | is_nan(first) if first.dtype.kind == "f" else first > second, first, second)


def smaller(first: Expr, second: Expr) -> Expr:
    return select((first < second) | is_nan(first) if first.dtype.kind == "f" else first < second, first, second)


def rounded(x: Expr) -> Expr:
    """Half to even."""
    low = abs(x).floor()
    rest, is_odd = abs(x) - low, (low * 0.5).floor() < low * 0.5
    return with_sign(select((rest > 0.5) | (rest.equals(0.5) & is_odd), low + 1.0, low), x)


def remainder(x: Expr, y: Expr) -> Expr:
    """C's `fmod`, by long division, in which every subtraction is exact."""
    one, divisor = 1 << np.finfo(x.dtype).nmant, _magnitude(y)  # `one` is a step of the exponent
    is_defined = (_magnitude(x) < _infinity(x)) & (divisor >= one) & ~is_nan(y)

    def less_a_multiple(rest: Expr) -> list[Expr]:
        aligned = rest & -one | divisor & one - 1
        return [_bits(rest.view(x.dtype) - select(aligned > rest, aligned - one, aligned).view(x.dtype))]

    (rest,) = while_([_magnitude(x)], lambda rest: is_defined & (rest >= divisor), less_a_multiple)
    return select(is_defined, with_sign(rest.view(x.dtype), x), math.nan)


def _terms(x: Expr, single: int, double: int) -> range:
    return range(single if x.dtype.itemsize == 4 else double)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _small_expm1(x: Expr) -> Expr:
    """Up to 0.35 from 0."""
    return x + x * x * _polynomial(x, [1 / math.factorial(n + 2) for n in _terms(x, 6, 12)])


def _power_of_two(exponent: Expr, like: Expr) -> Expr:
    about = np.finfo(like.dtype)
    return ((exponent + (about.maxexp - 1)).astype(_bits(like).dtype) << about.nmant).view(like.dtype)


def exp(x: Expr) -> Expr:
    reach = 104.0 if x.dtype.itemsize == 4 else 746.0  # beyond it, the result is 0 or infinite
    bounded = minimum(maximum(x, -reach), reach)
    steps = (bounded * math.log2(math.e) + 0.5).floor()
    near = _small_expm1(bounded - steps * _LN2_HIGH - steps * _LN2_LOW) + 1.0
    whole = steps.astype(np.int32)
    half = whole >> 1  # one factor could not reach the largest numbers, or the subnormal ones
    return select(is_nan(x), x, near * _power_of_two(half, x) * _power_of_two(whole - half, x))


def expm1(x: Expr) -> Expr:
    return select(abs(x) < 0.35, _small_expm1(x), exp(x) - 1.0)


def _small_log1p(x: Expr) -> Expr:
    """For 1 + x within a factor of the square root of 2 from 1."""
    ratio = x / (x + 2.0)
    return ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in _terms(x, 5, 11)])


def log(x: Expr) -> Expr:
    about = np.finfo(x.dtype)
    is_subnormal = x < float(about.tiny)
    bits = _bits(select(is_subnormal, x * 2.0**about.nmant, x))
    exponent = bits - int(np.array(0.5**0.5, x.dtype).view(bits.dtype)) >> about.nmant
    near = (bits - (exponent << about.nmant)).view(x.dtype)
    steps = exponent.astype(np.int32).astype(x.dtype) - select(is_subnormal, constant(about.nmant, x.dtype), 0)
    value = steps * _LN2_HIGH + (_small_log1p(near - 1.0) + steps * _LN2_LOW)
    value = select(is_nan(x) | is_infinite(x), x, value)
    return select(x.equals(0), -math.inf, select(x < 0, math.nan, value))


def log1p(x: Expr) -> Expr:
    return select(abs(x) < 0.29, _small_log1p(x), log(x + 1.0))


def sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return select(x < 0, small, 1.0) / (small + 1.0)


def softplus(x: Expr) -> Expr:
    return maximum(0.0, x) + log1p(exp(-abs(x)))


def tanh(x: Expr) -> Expr:
    less = expm1(abs(x) * -2.0)
    return with_sign(-less / (less + 2.0), x)


def _half_exp(x: Expr) -> Expr:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    more = expm1(abs(x))
    return with_sign(select(abs(x) < 20, (more + more / (more + 1.0)) * 0.5, _half_exp(x)), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(x)
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    size = abs(x)
    near = log1p(size + x * x / ((x * x + 1.0).sqrt() + 1.0))
    return with_sign(select(size < 1e9, near, log(size) + math.log(2)), x)


def acosh(x: Expr) -> Expr:
    more = x - 1.0
    near = select(x < 1, math.nan, log1p(more + (more * (x + 1.0)).sqrt()))
    return select(x < 1e9, near, log(x) + math.log(2))


def atanh(x: Expr) -> Expr:
    return (log1p(x) - log1p(-x)) * 0.5


def _less_turns(x: Expr, turns: Expr) -> Expr:
    for part in _TWO_PI_PARTS[x.dtype.itemsize]:
        x = fma(turns, -part, x)
    return x


def _sine(x: Expr, quarters: int) -> Expr:
    """Of x plus so many quarter turns. Whole turns go first, since their count is inexact for a large x."""
    x = _less_turns(x, (x * (0.5 / math.pi) + 0.5).floor())
    steps = (x * (2 / math.pi) + 0.5).floor()
    rest = _less_turns(x, steps * 0.25)
    quadrant = steps - (steps * 0.25).floor() * 4.0
    quadrant = maximum(quadrant, 0.0).astype(np.int32) + quarters
    odd = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in _terms(x, 5, 9)]) * rest
    even = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in _terms(x, 6, 9)])
    value = select((quadrant & 1).equals(0), odd, even)
    return select((quadrant & 2).equals(0), value, -value)


def sin(x: Expr) -> Expr:
    return _sine(x, 0)


def cos(x: Expr) -> Expr:
    return _sine(x, 1)


def atan(x: Expr) -> Expr:
    size, limit = abs(x), math.tan(math.pi / 8)
    is_small, is_large = size < limit, size > 1 / limit
    rest = select(is_small, size, select(is_large, -1.0 / size, (size - 1.0) / (size + 1.0)))
    base = select(is_small, 0.0, select(is_large, constant(math.pi / 2, x.dtype), math.pi / 4))
    series = _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in _terms(x, 9, 20)])
    return with_sign(base + rest * series, x)


def asin(x: Expr) -> Expr:
    return atan(x / (((1.0 - x) * (x + 1.0)).sqrt() + 1.0)) * 2.0


def acos(x: Expr) -> Expr:
    return select(x.equals(-1), math.pi, atan(((1.0 - x) / (x + 1.0)).sqrt()) * 2.0)


@functools.cache
def _tail_polynomial(degree: int) -> list[float]:
    """erfc(x) * exp(x * x), in a variable that runs from 1 to -1 as x runs from 1 to 6."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    values = [math.erfc(x) * math.exp(x * x) for x in 2.4 / (points + 1.4)]
    fitted = np.polynomial.chebyshev.chebfit(points, values, degree)
    return [float(each) for each in np.polynomial.chebyshev.cheb2poly(fitted)]


def erf(x: Expr) -> Expr:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in _terms(x, 10, 18)]
    size = minimum(6.0, abs(x))
    tail = _polynomial(2.4 / size - 1.4, _tail_polynomial(len(_terms(x, 8, 24)))) * exp(-size * size)
    return select(size < 1, x * _polynomial(x * x, series), with_sign(1.0 - tail, x))


def whole_power(base: Expr, exponent: Expr, bits: int) -> Expr:
    """By squaring, for an exponent of so many bits."""
    result = constant(1, base.dtype)
    for bit in range(bits):
        result, base = select((exponent & 1 << bit).equals(0), result, result * base), base * base
    return result


def power(x: Expr, y: Expr) -> Expr:
    """As C's pow. Small whole exponents and square roots are exact, since a Cast to integers often follows."""
    is_whole = y.floor().equals(y)
    is_odd = is_whole & ((y * 0.5).floor() < y * 0.5)
    product = whole_power(abs(x), minimum(abs(y), 63.0).astype(np.int32), 6)
    general = select(y.equals(0.5), abs(x).sqrt(), select(abs(x).equals(1) & ~is_nan(y), 1.0, exp(y * log(abs(x)))))
    size = select(is_whole & (abs(y) < 64), select(y < 0, 1.0 / product, product), general)
    signed = select((x < 0) & ~is_whole & ~is_infinite(x), math.nan, select(is_odd, with_sign(size, x), size))
    return select(x.equals(1), 1.0, signed)
