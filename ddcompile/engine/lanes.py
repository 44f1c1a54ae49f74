"""A number type that fills the SIMD lanes, so that one source serves one row and many.

A workspace with one axis (node) holds floats. With two (node, lane) it holds `Lanes`, which take the same
operators and functions as floats and stay in vector registers. The plain Python bodies are the meaning.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

WIDTH = 16

Number = Any  # a float, or one float per lane

_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(f"Lanes{WIDTH}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _DOUBLES)


_LANES = Lanes()


def get(array: np.ndarray, node: int) -> Number:
    return np.float64(array[np.uint64(node)])


def put(array: np.ndarray, node: int, value: Number) -> None:
    array[np.uint64(node)] = value


def if_less(left: Number, right: Number, then: Number, otherwise: Number) -> Number:
    return then if left < right else otherwise


def larger(left: Number, right: Number) -> Number:
    """Of two that are not NaN, which lets a loop of these be vectorised."""
    return right if left < right else left


def smaller(left: Number, right: Number) -> Number:
    return left if left < right else right


def any_less(left: Number, right: Number) -> bool:
    return left < right


def log(value: Number) -> Number:
    return math.log(value) if value > 0 else -math.inf


def exp(value: Number) -> Number:
    return math.exp(value)


def get_window(array: np.ndarray, node: int) -> Number:
    """WIDTH neighbouring nodes of one row, as lanes."""
    return array[node : node + WIDTH].copy()


def put_window(array: np.ndarray, node: int, value: Number) -> None:
    array[node : node + WIDTH] = value


def teach(
    function: Any, result: Callable[..., Any], emit: Callable[..., Any], *forms: tuple[Any, ...]
) -> None:
    """Give Numba a function's result type, from its arguments' types, and the LLVM code that computes it."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, kinds: Any, keywords: Any) -> Any:
            kind = result(*kinds)
            return None if kind is None else kind(*map(types.unliteral, kinds))

    infer_global(function)(Typing)
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *form)(emit)


def _convert(context: Any, builder: Any, kind: Any, value: Any, lanes: bool) -> Any:
    """A value as a float or as lanes, into each of which a single number is copied."""
    if kind == _LANES:
        return value
    number = context.cast(builder, value, kind, types.float64)
    if not lanes:
        return number
    first = builder.insert_element(_DOUBLES(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _teach_access(getter: Any, putter: Any, wide: Callable[[Any], bool]) -> None:
    def address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # A node's lanes are adjacent, and a contiguous array has exactly WIDTH of them.
        kind = signature.args[0]
        array = context.make_array(kind)(context, builder, arguments[0])
        node = context.cast(builder, arguments[1], signature.args[1], types.intp)
        item = context.get_value_type(kind.dtype)
        if kind.layout == "C":
            start = builder.gep(array.data, [builder.mul(node, node.type(WIDTH if kind.ndim == 2 else 1))])
        else:
            stride = builder.extract_value(array.strides, 0)
            start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [builder.mul(node, stride)])
        return builder.bitcast(start, (ir.VectorType(item, WIDTH) if wide(kind) else item).as_pointer())

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(address(context, builder, signature, arguments), align=4)
        exact = signature.args[0].dtype == types.float64
        return value if exact else builder.sitofp(value, context.get_value_type(signature.return_type))

    def store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = _convert(context, builder, signature.args[2], arguments[2], wide(signature.args[0]))
        builder.store(value, address(context, builder, signature, arguments), align=8)
        return context.get_dummy_value()

    teach(getter, lambda array, node: _LANES if wide(array) else types.float64, load)
    teach(putter, lambda array, node, value: types.void, store)


def _teach_arithmetic(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    """`emit` builds the same LLVM code for floats and for lanes. Numba has its own operators on floats."""
    ours = function.__module__ == __name__

    def typed(*kinds: Any) -> Any:
        return (result or _LANES) if _LANES in kinds else (result or types.float64) if ours else None

    def lowered(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        return emit(builder, *(_convert(context, builder, *pair, _LANES in signature.args) for pair in pairs))

    forms = [] if ours else [(Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)]
    teach(function, typed, lowered, *forms)


def _call(builder: Any, name: str, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = values[0].type
    name = f"llvm.{name}.v{WIDTH}f64" if kind == _DOUBLES else f"llvm.{name}.f64"
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * len(values)), name
    )
    return builder.call(function, values, fastmath=flags)


def _emit_any_less(builder: Any, left: Any, right: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(getattr(left.type, "count", 1)))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


_teach_access(get, put, lambda array: array.ndim == 2)
_teach_access(get_window, put_window, lambda array: True)
_teach_arithmetic(operator.add, lambda builder, x, y: builder.fadd(x, y, flags=["contract"]))
_teach_arithmetic(operator.sub, lambda builder, x, y: builder.fsub(x, y))
_teach_arithmetic(operator.mul, lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))
_teach_arithmetic(operator.truediv, lambda builder, x, y: builder.fdiv(x, y))
_teach_arithmetic(if_less, lambda builder, x, y, p, q: builder.select(builder.fcmp_ordered("<", x, y), p, q))
_teach_arithmetic(larger, lambda builder, x, y: _call(builder, "maxnum", x, y, flags=("nnan", "nsz")))
_teach_arithmetic(smaller, lambda builder, x, y: _call(builder, "minnum", x, y, flags=("nnan", "nsz")))
_teach_arithmetic(any_less, _emit_any_less, types.boolean)
_teach_arithmetic(log, lambda builder, x: _call(builder, "log", x))
_teach_arithmetic(exp, lambda builder, x: _call(builder, "exp", x))
