"""Moving numbers between neighbouring nodes and a row of an array for each lane. The plain bodies are the meaning."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ddcompile.engine.lanes import WIDTH, Number, teach


def gather(
    values: np.ndarray, node: int, size: int, source: np.ndarray, places: np.ndarray, line: int
) -> None:
    """Each lane of `size` nodes gets the numbers from `places[line, lane]` on."""
    lanes = values.reshape(len(values), -1)
    lanes[node : node + size] = source[places[line, : lanes.shape[1]] + np.arange(size)[:, None]]


def scatter(
    values: np.ndarray, node: int, size: int, target: np.ndarray, places: np.ndarray, line: int
) -> None:
    """The reverse of `gather`."""
    lanes = values.reshape(len(values), -1)
    target[places[line, : lanes.shape[1]] + np.arange(size)[:, None]] = lanes[node : node + size]


def least(value: Number) -> float:
    """Of the lanes, of which none is NaN."""
    return float(np.min(value))


def put_places(places: np.ndarray, line: int, value: Number) -> None:
    """Lanes that hold whole numbers, into a line of integers."""
    places[line] = value


def _emit_least(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (value,) = arguments
    if not isinstance(value.type, ir.VectorType):
        return value
    kind = ir.FunctionType(value.type.element, [value.type])
    reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fmin.v{WIDTH}f64")
    return builder.call(reduce, [value], fastmath=("nnan", "nsz"))


def _emit_put_places(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    places = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    line = context.cast(builder, arguments[1], signature.args[1], types.intp)
    whole = ir.VectorType(ir.IntType(64), WIDTH)
    start = builder.bitcast(builder.gep(places, [builder.mul(line, line.type(WIDTH))]), whole.as_pointer())
    builder.store(builder.fptosi(arguments[2], whole), start, align=8)
    return context.get_dummy_value()


def _emitter(inward: bool) -> Any:
    """Two entries of each row move at a time, as pairs that are then shuffled, since single numbers are slow."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, node, size, rows, places, line = (
            context.make_array(kind)(context, builder, each).data
            if isinstance(kind, types.Array)
            else context.cast(builder, each, kind, types.intp)
            for kind, each in zip(signature.args, arguments, strict=True)
        )
        width, whole = WIDTH if signature.args[0].ndim == 2 else 1, node.type
        places = builder.gep(places, [builder.mul(line, whole(WIDTH))])

        def starts() -> list[Any]:
            """They are read again for each move, since there are too few registers to hold them."""
            return [builder.gep(rows, [builder.load(builder.gep(places, [whole(n)]))]) for n in range(width)]

        def at(start: Any, offset: Any, count: int) -> Any:
            vector = ir.VectorType(ir.DoubleType(), count)
            return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())

        def shuffled(first: Any, second: Any, order: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(order))(order))

        def move(entry: Any, count: int) -> None:
            nodes = at(values, builder.mul(builder.add(node, entry), whole(width)), width * count)
            if inward:
                parts = [builder.load(at(start, entry, count), align=8) for start in starts()]
                while len(parts) > 1:
                    both = list(range(2 * parts[0].type.count))
                    parts = [shuffled(*pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)]
                order = [lane * count + each for each in range(count) for lane in range(width)]
                builder.store(shuffled(parts[0], parts[0], order), nodes, align=8)
                return
            block = builder.load(nodes, align=8)
            for lane, start in enumerate(starts()):
                row = shuffled(block, block, [each * width + lane for each in range(count)])
                builder.store(row, at(start, entry, count), align=8)

        even = builder.and_(size, whole(-2))
        with cgutils.for_range_slice(builder, whole(0), even, whole(2)) as (entry, _):
            move(entry, 2)
        with builder.if_then(builder.icmp_signed("<", even, size)):
            move(even, 1)
        return context.get_dummy_value()

    return emit


teach(least, lambda value: types.float64, _emit_least)
teach(put_places, lambda *kinds: types.void, _emit_put_places)
teach(gather, lambda *kinds: types.void, _emitter(True))
teach(scatter, lambda *kinds: types.void, _emitter(False))
