"""Elementary functions without branches or calls, so that a loop over them fills the SIMD lanes.

The C library's are several times slower there, since each takes one number. These are good to a few units in the
last place.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ddcompile.engine.jit import inlined

_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest whole number in the lowest bits.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)
_ONE = np.float64(1).view(np.uint64)
_TWO_TO_52 = np.float64(2.0**52).view(np.uint64)
_FRACTION = np.uint64(2**52 - 1)
_SHIFT = np.uint64(52)
_LOG_ROOT_TAU = math.log(math.tau) / 2

# Coefficients, in pairs from the highest power down.
_EXPONENTIAL = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_REMAINDER = _EXPONENTIAL[:-2]
_ARTANH = tuple(2 / (2 * power + 1) for power in range(9, -1, -1))
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_DIGAMMA = (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_STEPS = 8  # up the recurrence of the gamma function, from where Stirling's series has all its digits


def _reinterpretation(source: Any, target: Any) -> Any:
    def typed(typing_context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(typed)


_bits = _reinterpretation(numba.float64, numba.uint64)
_float = _reinterpretation(numba.uint64, numba.float64)


def _accumulate(typing_context: Any, total: Any, term: Any) -> Any:
    """An addition that may be reordered, which lets a sum run in the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["reassoc", "contract", "nsz"])

    return numba.float64(numba.float64, numba.float64), emit


def _call(typing_context: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """A function of `scipy.special.cython_special`. One of fewer than three floats ignores the rest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * 3 + [ir.IntType(32)])
        function = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(function, [*arguments[1:], ir.IntType(32)(0)])

    return numba.float64(numba.uint64, *[numba.float64] * 3), emit


accumulate: Any = intrinsic(_accumulate)
call: Any = intrinsic(_call)


@inlined
def _polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    """Horner's rule on the odd and the even powers, which do not wait for each other."""
    odd = coefficients[0]
    even = coefficients[1]
    for place in range(2, len(coefficients), 2):
        odd = odd * (x * x) + coefficients[place]
        even = even * (x * x) + coefficients[place + 1]
    return odd * x + even


@inlined
def exp(x: float) -> float:
    """What would be subnormal is zero."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    power = shifted - _ROUNDER
    rest = x - power * _LN2_HIGH - power * _LN2_LOW
    value = _polynomial(rest, _EXPONENTIAL) * _float((_bits(shifted) << _SHIFT) + _ONE)
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.0 else value


@inlined
def exp_remainder(x: float) -> tuple[float, float]:
    """e^x - 1 - x, which keeps its digits near zero, and its derivative."""
    series = x * x * _polynomial(x, _REMAINDER)
    slope = exp(x) - 1
    near = abs(x) < math.log(2) / 2
    return series if near else slope - x, series + x if near else slope


@inlined
def log(x: float) -> float:
    tiny = x < 1e-300
    bits = _bits(x * 2.0**64 if tiny else x) + (_ONE - _ROOT_HALF)
    power = _float(_TWO_TO_52 | bits >> _SHIFT) - (2.0**52 + 1087 if tiny else 2.0**52 + 1023)
    fraction = _float((bits & _FRACTION) + _ROOT_HALF)
    ratio = (fraction - 1) / (fraction + 1)
    value = power * math.log(2) + ratio * _polynomial(ratio * ratio, _ARTANH)
    value = value if x < math.inf else x
    value = math.nan if x < 0 else value
    return -math.inf if x == 0 else value


@inlined
def log1p(x: float) -> tuple[float, float]:
    """The value and its derivative."""
    rounded = 1 + x
    slope = 1 / rounded
    lost = (x - (rounded - 1)) * slope
    return log(rounded) + (lost if abs(lost) < 1 else 0.0), slope


@inlined
def softplus(x: float) -> tuple[float, float]:
    """ln(1 + e^x), and its derivative."""
    small = exp(-abs(x))
    value, slope = log1p(small)
    return value + (x if x > 0 else 0.0), slope * (1.0 if x > 0 else small)


@inlined
def log_gamma(x: float) -> tuple[float, float]:
    """The value and its derivative, for a positive x."""
    product = 1.0
    derivative = 0.0
    for step in range(_STEPS):
        derivative = derivative * (x + step) + product
        product *= x + step
    small = x < _STEPS
    product = product if small else 1.0
    derivative = derivative if small else 0.0
    x = x + _STEPS if small else x
    inverse = 1 / x
    square = inverse * inverse
    logarithm = log(x)
    value = (x - 0.5) * logarithm - x + _LOG_ROOT_TAU + inverse * _polynomial(square, _STIRLING)
    slope = logarithm - 0.5 * inverse - square * _polynomial(square, _DIGAMMA)
    return value - log(product), slope - derivative / product


@inlined
def log_gamma_ratio(x: float, k: float) -> tuple[float, float]:
    """ln of Gamma(x + k) / (Gamma(x) x^k) for a large x, by Stirling's series, and its derivative by x."""
    share = k / x
    logarithm, _ = log1p(share)
    inverse = 1 / (x + k)
    value = (x + k - 0.5) * logarithm - k - share * inverse / 12
    return value, logarithm - share + share * inverse * (0.5 + (inverse + 1 / x) / 12)
