"""A large strided step of one row as a batch of matrix products, in tiles that stay in the cache.

Each axis of `out = sum of left * right` is a batch, a row, a column or a term of a matrix product, whatever the
tensors' layouts. A *tile* is a set of whole axes. Its operands are packed into matrices, multiplied in vector
registers, and unpacked into the result (Springer and Bientinesi, "Design of a High-Performance GEMM-like
Tensor-Tensor Multiplication", 2018). Each entry sums its terms in one order, however the tiles are shared out.
"""

from __future__ import annotations

import numpy as np

from ddcompile.engine.jit import inlined, kernel, part
from ddcompile.engine.lanes import WIDTH, Number, get, get_window, put, put_window
from ddcompile.engine.linking import on_stack, prefetch
from ddcompile.engine.program import MAXIMISE
from ddcompile.engine.steps import Step, accumulate, at

BATCH, ROW, COLUMN, TERM = range(4)  # an axis's role
ANY_ROLE = 15  # a bit for each
Shape = tuple[int, int, int, int]  # the extent of each

# Columns of `axes`. The first three are strides in the workspace, and those from PACKED on strides in the scratch.
LEFT, RIGHT, OUT, EXTENT, ROLE, PLACE, PACKED = range(7)
UNDECIDED, INSIDE, OUTSIDE = range(3)  # an axis's place: in the tile or not

CAPACITY = 4096  # numbers in a packed tile: 32 KiB, about the nearest cache
HEIGHT = 4  # rows of WIDTH sums that are held in registers
RUN = 8  # neighbouring entries that a tile takes from each tensor, so that it uses whole cache lines
LONG_PRIME = 31  # states of an axis, past which a tile may have no room for it whole
INNER = 32  # entries in the inner loop of a copy
BURST = 4  # entries copied for each prefetch: half a cache line, since runs are not aligned
MOST_COST = 0.9  # entries copied and vectors multiplied for each multiply-add, past which the plain loops win

# The scratch is on the stack, so that each thread has its own: about 200 KiB.
TILE_ROOM = 3 * CAPACITY
MOST_AXES = 63  # since each has two states or more
AXIS_ROOM = MOST_AXES * (PACKED + 3)
LOOP_ROOM = 2 * (CAPACITY + 2)  # for a copy's two loops, whose lengths multiply to at most CAPACITY
COPY_ROOM = 3 * LOOP_ROOM


@part
def _find_axes(step: Step, offsets: np.ndarray, axes: np.ndarray) -> int:
    """Read the step's axes off its tables of offsets, each cut into its prime factors. Returns their number."""
    count = 0
    for start, length, width, unit in (
        (step.rows, step.row_count, 3, 1),
        (step.blocks, step.size // step.row_count, 3, step.row_count),
        (step.terms, step.term_count, 2, 0),
        (step.chunks, step.chunk_count, 3, 0),
    ):
        span = 1
        while span < length:
            left, right = at(offsets, start + width * span), at(offsets, start + width * span + 1)
            extent = 2
            while span * extent < length:
                place = start + width * span * extent
                if at(offsets, place) != left * extent or at(offsets, place + 1) != right * extent:
                    break
                extent += 1
            role = TERM if not unit else ROW if not right else BATCH if left else COLUMN
            out, factor = unit * span, 2
            span *= extent
            while extent > 1:
                while extent % factor:
                    factor = factor + 1 if factor * factor < extent else extent
                # A long prime axis becomes two halves that share their middle entry, which is computed twice.
                halved = role != TERM and factor == extent > LONG_PRIME
                gap, factor = (extent // 2, 2) if halved else (1, factor)
                axis = axes[count]
                axis[LEFT], axis[RIGHT], axis[OUT] = gap * left, gap * right, gap * out
                axis[EXTENT], axis[ROLE], axis[PLACE] = factor, role, UNDECIDED
                count += 1
                if halved:
                    extent = gap + 1
                else:
                    left, right, out, extent = left * factor, right * factor, out * factor, extent // factor
    return count


@part
def _shape(axes: np.ndarray, outside: int) -> Shape:
    """The extent of each role, over the axes inside the tile, and over the others too with `outside`."""
    batches = rows = columns = terms = 1
    for number in range(len(axes)):
        if outside or axes[number, PLACE] == INSIDE:
            role, extent = axes[number, ROLE], axes[number, EXTENT]
            batches *= extent if role == BATCH else 1
            rows *= extent if role == ROW else 1
            columns *= extent if role == COLUMN else 1
            terms *= extent if role == TERM else 1
    return batches, rows, columns, terms


@inlined
def _padded(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@part
def _nearest(axes: np.ndarray, tensor: int, roles: int, place: int, beyond: int) -> int:
    """The axis with the least stride above `beyond` in a tensor, of those in a place whose role's bit is set, or -1."""
    best = -1
    for number in range(len(axes)):
        stride = axes[number, tensor]
        wanted = axes[number, PLACE] == place and roles >> axes[number, ROLE] & 1 and stride > beyond
        if wanted and (best < 0 or stride < axes[best, tensor]):
            best = number
    return best


@part
def _admit(axes: np.ndarray, number: int) -> None:
    """Put an axis in the tile, if there is room."""
    axes[number, PLACE] = INSIDE
    batches, rows, columns, terms = _shape(axes, 0)
    rows, columns = _padded(rows, HEIGHT), _padded(columns, WIDTH)
    if batches * max(rows * terms, terms * columns, rows * columns) > CAPACITY:
        axes[number, PLACE] = OUTSIDE


@part
def _choose_tile(axes: np.ndarray) -> None:
    """First each tensor's innermost axes. Then the matrices grow towards squares, which copy least for their work."""
    _, rows, columns, terms = _shape(axes, 1)
    largest = OUT if terms <= min(rows, columns) else LEFT if rows > columns else RIGHT
    for turn in range(3):
        tensor = (largest + turn) % 3
        for _axis in range(len(axes)):
            number = _nearest(axes, tensor, ANY_ROLE, UNDECIDED, 0)
            if number < 0 or axes[number, tensor] >= RUN:
                break
            _admit(axes, number)
    while True:
        shape, best, least = _shape(axes, 0), -1, 0
        for role in range(4):
            lacking = (role == ROW and largest == RIGHT) or (role == COLUMN and largest == LEFT)
            tensor = OUT if lacking else RIGHT if role == TERM and largest == OUT else largest
            number = _nearest(axes, tensor, 1 << role, UNDECIDED, -1)
            extent = CAPACITY if role == BATCH else shape[role] * (1 if role == COLUMN else 2)
            if number >= 0 and (best < 0 or extent < least):
                best, least = number, extent
        if best < 0:
            return
        _admit(axes, best)


@part
def _lay_tiles(axes: np.ndarray, shape: Shape) -> None:
    """Set the PACKED strides. The tiles have axes (batch, row, term), (batch, term, column), (batch, row, column)."""
    _, rows, columns, terms = shape
    for role, left, right, out in (
        (BATCH, rows * terms, terms * columns, rows * columns),
        (ROW, terms, 0, columns),
        (COLUMN, 0, 1, 1),
        (TERM, 1, columns, 0),
    ):
        span = 1
        for number in range(len(axes)):
            axis = axes[number]
            if axis[PLACE] == INSIDE and axis[ROLE] == role:
                axis[PACKED + LEFT] = span * left
                axis[PACKED + RIGHT] = span * right
                axis[PACKED + OUT] = span * out
                span *= axis[EXTENT]


@part
def _list_copy(axes: np.ndarray, tensor: int, loops: np.ndarray) -> None:
    """Tabulate the two loops that visit a tensor's tile in the order of the workspace.

    `loops` has where the inner one ends and where the outer one does, and then their pairs (node, packed place).
    """
    lacking = COLUMN if tensor == LEFT else ROW if tensor == RIGHT else TERM
    start = 2
    for loop in range(2):
        loops[start] = loops[start + 1] = 0
        span = 2
        while loop or span < 2 * INNER:
            number = _nearest(axes, tensor, ANY_ROLE ^ 1 << lacking, INSIDE, -1)
            if number < 0:
                break
            axis = axes[number]
            for place in range(start + span, start + span * axis[EXTENT], 2):
                loops[place] = loops[place - span] + axis[tensor]
                loops[place + 1] = loops[place + 1 - span] + axis[PACKED + tensor]
            span *= axis[EXTENT]
            axis[PLACE] = -INSIDE
        start += span
        loops[loop] = start
    for number in range(len(axes)):
        axes[number, PLACE] = abs(axes[number, PLACE])


@inlined
def _copy(
    source: np.ndarray, origin: int, target: np.ndarray, goal: int, loops: np.ndarray, side: int, ahead: int
) -> None:
    """Pack a tile or, with `side` one, unpack it. The next tile, `ahead` in the workspace, is fetched meanwhile."""
    end = at(loops, 0)
    whole = end - (end - 2) % (2 * BURST)
    for line in range(end, at(loops, 1), 2):
        first, second = origin + at(loops, line + side), goal + at(loops, line + 1 - side)
        for burst in range(2, whole, 2 * BURST):
            prefetch(target if side else source, (second if side else first) + ahead + at(loops, burst))
            for turn in range(BURST):
                place = burst + 2 * turn
                put(
                    target, second + at(loops, place + 1 - side), get(source, first + at(loops, place + side))
                )
        for place in range(whole, end, 2):
            put(target, second + at(loops, place + 1 - side), get(source, first + at(loops, place + side)))


@inlined
def _multiply_tile(tiles: np.ndarray, shape: Shape, zero: Number, fresh: bool, semiring: int) -> None:
    """Add the products of the packed operands to the packed result, HEIGHT rows and WIDTH columns at a time."""
    batches, rows, columns, terms = shape
    for batch in range(batches):
        for row in range(batch * rows, (batch + 1) * rows, HEIGHT):
            left = LEFT * CAPACITY + row * terms
            for column in range(0, columns, WIDTH):
                right = RIGHT * CAPACITY + batch * terms * columns + column
                out = OUT * CAPACITY + row * columns + column
                first = second = third = fourth = zero
                if not fresh:
                    first, second = get_window(tiles, out), get_window(tiles, out + columns)
                    third, fourth = get_window(tiles, out + 2 * columns), get_window(tiles, out + 3 * columns)
                for term in range(left, left + terms):
                    window = get_window(tiles, right)
                    first = accumulate(first, window, get(tiles, term), semiring)
                    second = accumulate(second, window, get(tiles, term + terms), semiring)
                    third = accumulate(third, window, get(tiles, term + 2 * terms), semiring)
                    fourth = accumulate(fourth, window, get(tiles, term + 3 * terms), semiring)
                    right += columns
                put_window(tiles, out, first)
                put_window(tiles, out + columns, second)
                put_window(tiles, out + 2 * columns, third)
                put_window(tiles, out + 3 * columns, fourth)


@part
def _origin(axes: np.ndarray, block: int, chunk: int) -> tuple[int, int, int]:
    """Where a tile starts in each tensor. Blocks count the result's tiles, and chunks those that add up to one."""
    left = right = out = 0
    for number in range(len(axes)):
        axis = axes[number]
        if axis[PLACE] != INSIDE:
            if axis[ROLE] == TERM:
                chunk, state = divmod(chunk, axis[EXTENT])
            else:
                block, state = divmod(block, axis[EXTENT])
            left, right, out = left + state * axis[LEFT], right + state * axis[RIGHT], out + state * axis[OUT]
    return left, right, out


@kernel
def multiply(
    step: Step, offsets: np.ndarray, values: np.ndarray, share: int, shares: int, maximise: int
) -> float:
    """Do a share of a strided step and return one or, if its matrices are too thin to repay the copies, zero."""
    axes = on_stack(AXIS_ROOM, np.int64).reshape((MOST_AXES, PACKED + 3))
    loops = on_stack(COPY_ROOM, np.int32).reshape((3, LOOP_ROOM))
    tiles = on_stack(TILE_ROOM, np.float64)
    axes = axes[: _find_axes(step, offsets, axes)]
    all_batches, all_rows, all_columns, all_terms = _shape(axes, 1)
    left, right = step.left, step.right
    if all_rows > all_columns:  # The lanes run along the columns.
        left, right = right, left
        for number in range(len(axes)):
            axis = axes[number]
            axis[LEFT], axis[RIGHT] = axis[RIGHT], axis[LEFT]
            axis[ROLE] = ROW if axis[ROLE] == COLUMN else COLUMN if axis[ROLE] == ROW else axis[ROLE]
    _choose_tile(axes)
    batches, rows, columns, terms = _shape(axes, 0)
    height, width = _padded(rows, HEIGHT), _padded(columns, WIDTH)
    copies = 1 / rows + 1 / columns + 1 / all_terms
    if copies + height * width / (rows * columns * WIDTH) > MOST_COST:
        return 0.0

    shape = batches, height, width, terms
    _lay_tiles(axes, shape)
    for tensor in range(3):
        _list_copy(axes, tensor, loops[tensor])
    # The padding is multiplied too, and what was left on the stack may be slow to compute with.
    for place in range(batches * height * terms):
        put(tiles, LEFT * CAPACITY + place, 0.0)
    for place in range(batches * terms * width):
        put(tiles, RIGHT * CAPACITY + place, 0.0)
    zero = get_window(tiles, RIGHT * CAPACITY)

    blocks = all_batches * all_rows * all_columns // (batches * rows * columns)
    chunks = all_terms // terms
    packed = -1, -1, -1
    following = _origin(axes, blocks * share // shares, 0)
    for block in range(blocks * share // shares, blocks * (share + 1) // shares):
        for chunk in range(chunks):
            origin = following
            following = _origin(axes, block + (chunk + 1) // chunks, (chunk + 1) % chunks)
            for tensor in range(2):
                if origin[tensor] != packed[tensor]:
                    first = (right if tensor else left) + origin[tensor]
                    ahead = following[tensor] - origin[tensor]
                    _copy(values, first, tiles, tensor * CAPACITY, loops[tensor], 0, ahead)
            packed = origin
            if maximise:
                _multiply_tile(tiles, shape, zero, chunk == 0, MAXIMISE)
            else:
                _multiply_tile(tiles, shape, zero, chunk == 0, 0)
        ahead = following[OUT] - packed[OUT]
        _copy(tiles, OUT * CAPACITY, values, step.out + packed[OUT], loops[OUT], 1, ahead)
    return 1.0
