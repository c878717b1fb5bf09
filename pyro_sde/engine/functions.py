"""Elementwise functions on SIMD vectors, with torch's results for NaN and infinity."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import machine
from .builder import Function, Vector

# ln 2 in two parts; the first is short enough that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469057e-4


def _format(x: Vector) -> tuple[int, int]:
    """The number of fraction bits, and the exponent's bias."""
    return (23, 127) if x.code.bits == 32 else (52, 1023)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    value = x.code.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _maximum(x: Vector, y: Vector) -> Vector:
    return x.test("uno", x).where(x, x.test("ogt", y).where(x, y))


def _minimum(x: Vector, y: Vector) -> Vector:
    return x.test("uno", x).where(x, x.test("olt", y).where(x, y))


def _clip(x: Vector, low: float, high: float) -> Vector:
    x = x.test("olt", low).where(low, x)
    return x.test("ogt", high).where(high, x)


def _nearest(x: Vector) -> Vector:
    shift = 1.5 * 2 ** _format(x)[0]  # pushes the fraction off the end
    return (x + shift) - shift


def _power_of_two(n: Vector) -> Vector:
    fraction, bias = _format(n)
    return (n + (2**fraction + bias)).on_bits(("shl", fraction))


@functools.cache
def _fitted(function: Callable[[Any], Any], low: float, high: float, degree: int) -> list[float]:
    """Near the best polynomial on an interval, which needs fewer terms than Taylor's."""
    found = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return list(found.convert(kind=np.polynomial.Polynomial).coef)


def _expm1_ratio(r: Any) -> Any:
    return np.expm1(r) / r


def _atanh_ratio(square: Any) -> Any:
    return 2 * np.arctanh(square**0.5) / square**0.5


def _reduced_exp(x: Vector) -> tuple[Vector, Vector]:
    """``n`` and ``p`` with exp(x) = 2ⁿ (1 + p)."""
    n = _nearest(x * math.log2(math.e))
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    if x.code.bits == 32:
        return n, r * polynomial(r, _fitted(_expm1_ratio, -0.35, 0.35, 5))
    return n, r * polynomial(r, [1 / math.factorial(k + 1) for k in range(13)])


def _decay(x: Vector) -> Vector:
    """exp(−|x|), which cannot overflow. It is 0 in place of a subnormal number."""
    x, least = -x.intrinsic("fabs"), -_format(x)[1] * math.log(2)
    n, p = _reduced_exp(x.test("olt", least).where(least, x))
    scale = _power_of_two(n)
    return scale * p + scale


def _log1p_of_fraction(x: Vector) -> Vector:
    """For ``x`` from 0 to 1."""
    s = x / (x + 2)
    if x.code.bits == 32:
        return s * polynomial(s * s, _fitted(_atanh_ratio, 0, 1 / 9, 4))
    return s * polynomial(s * s, [2 / (2 * k + 1) for k in range(17)])


def _exp(x: Vector) -> Vector:
    fraction, bias = _format(x)
    n, p = _reduced_exp(_clip(x, -(bias + fraction + 2) * math.log(2), (bias + 2) * math.log(2)))
    half = _nearest(n * 0.5)  # two factors reach both overflow and the subnormal numbers
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def _moderate_expm1(x: Vector) -> Vector:
    n, p = _reduced_exp(_clip(x, -40, 40))
    scale = _power_of_two(n)
    return scale * p + (scale - 1)


def _tanh(x: Vector) -> Vector:
    growth = _moderate_expm1(x + x)
    return growth / (growth + 2)


def _log(x: Vector) -> Vector:
    fraction, bias = _format(x)
    subnormal = x.test("olt", 2.0 ** (1 - bias))
    normal = subnormal.where(x * 2.0**fraction, x)
    # Shift the bits so that the exponent rolls over at √2, leaving a mantissa in [√½, √2).
    root_half = ((bias - 1) << fraction) + int((math.sqrt(2) - 1) * 2**fraction)
    roll = ("add", (bias << fraction) - root_half)
    mantissa = normal.on_bits(roll, ("and", 2**fraction - 1), ("add", root_half))
    biased = normal.on_bits(roll, ("lshr", fraction), ("or", (bias + fraction) << fraction))
    n = biased - subnormal.where(2**fraction + bias + fraction, 2**fraction + bias)
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * k + 1) for k in range(5 if x.code.bits == 32 else 11)]
    value = n * _LN2_HIGH + (n * _LN2_LOW + s * polynomial(s * s, series))
    value = x.test("olt", math.inf).where(value, x)
    return x.test("ogt", 0).where(value, x.test("oeq", 0).where(-math.inf, math.nan))


def _log1p(x: Vector) -> Vector:
    u = x + 1
    # Puts back what rounding 1 + x lost; that only matters, and is only finite, for modest x.
    lost = x - (u - 1)
    return _log(u) + (x.intrinsic("fabs").test("olt", 1)).where(lost / u, 0)


def _digamma(x: Vector) -> Vector:
    negative = x.test("olt", 0)
    y = negative.where(-x + 1, x)
    value = x.code.lift(0)
    for _ in range(10):  # ψ(y) = ψ(y + 1) − 1 / y, up to where the asymptotic series is exact
        value, y = value - 1 / y, y + 1
    series = [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12]
    value = value + _log(y) - 0.5 / y - polynomial(1 / (y * y), series)
    turn = x - x.intrinsic("floor")
    reflected = value - math.pi / _from_library("tan", turn * math.pi)
    return negative.where(turn.test("oeq", 0).where(math.nan, reflected), value)


def _from_library(name: str, x: Vector, *others: Vector) -> Vector:
    """SLEEF's vector function, which torch ships, or else the C library's on each lane."""
    accuracy = {"erfc": "u15", "hypot": "u05", "fmod": ""}.get(name, "u10")
    kind = f"{'f' if x.code.bits == 32 else 'd'}{x.code.lanes}"
    symbol = f"Sleef_{name}{kind}_{accuracy}{machine.host().extension}"
    if not machine.host().extension or not hasattr(machine.torch_library(), symbol):
        return x.code.per_lane(name, x, *others)
    x.code.imports.add(symbol)
    return x.call(symbol, *others)


_LIBM = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc lgamma pow fmod"
_LIBM += " hypot"

FUNCTIONS: dict[str, Function] = {
    "copy": lambda x: x,
    "add": Vector.__add__,
    "sub": Vector.__sub__,
    "mul": Vector.__mul__,
    "div": Vector.__truediv__,
    "neg": Vector.__neg__,
    "where": Vector.where,
    "maximum": _maximum,
    "minimum": _minimum,
    "lt": lambda x, y: x.test("olt", y),
    "le": lambda x, y: x.test("ole", y),
    "eq": lambda x, y: x.test("oeq", y),
    "ne": lambda x, y: x.test("une", y),
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "exp": _exp,
    "expm1": lambda x: x.test("ogt", 30).where(_exp(x) - 1, _moderate_expm1(x)),
    "decay": _decay,
    "log1p_of_fraction": _log1p_of_fraction,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda x: _log(x) * math.log2(math.e),
    "log10": lambda x: _log(x) * math.log10(math.e),
    "digamma": _digamma,
    **{name: functools.partial(_from_library, name) for name in _LIBM.split()},
}
