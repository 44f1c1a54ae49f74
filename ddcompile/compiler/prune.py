"""From a strided program to a listed one, without the terms that are zero and the nodes that are equal.

It runs the upward pass on identities in place of numbers: `same[node]` is the first node of its tensor that
always has the same value, or ZERO. What is left is a list of triples (node, left operand, right operand).
"""

from __future__ import annotations

import numpy as np

from ddcompile.engine.jit import kernel
from ddcompile.engine.program import LISTED, NOTES, ZERO, Program
from ddcompile.engine.steps import at, entry_terms

MIX = 0x1E3779B97F4A7C15
SEEN = 2**18  # slots in the table of rows seen; a collision only costs some sharing
# Terms after which pruning that has saved little is given up. Zeros save more the further they spread.
TRIAL = 20_000
TRIAL_WITH_ZEROS = 1_000_000
WINDOW = 1024  # rows are sorted by length within windows, which keeps their neighbours near
LONG = 24  # and rows at least this long are not told apart


@kernel
def _share_leaves(bits: np.ndarray, zero: int, fixed: np.ndarray, same: np.ndarray, seen: np.ndarray) -> None:
    """Each line of `fixed` is a table's (first node, end, whether equal entries may share a node)."""
    for leaf in range(len(fixed)):
        for node in range(fixed[leaf, 0], fixed[leaf, 1]):
            slot = (bits[node] * MIX >> 40) & (SEEN - 1)
            if bits[node] == zero:
                same[node] = ZERO
            elif fixed[leaf, 2] and seen[slot] >= fixed[leaf, 0] and bits[seen[slot]] == bits[node]:
                same[node] = seen[slot]
            else:
                seen[slot] = node


@kernel
def _list_triples(
    steps: np.ndarray,
    offsets: np.ndarray,
    same: np.ndarray,
    seen: np.ndarray,
    live: np.ndarray,
    triples: np.ndarray,
    trial: int,
) -> int:
    """Returns their number, or -1 if too many are left. Marks the nodes that the root depends on as live."""
    count = done = 0
    for number in range(len(steps)):
        step, opening = steps[number], count
        for entry in range(step.size):
            node, start, digest = step.out + entry, count, 0
            for chunk in range(step.chunk_count):
                left, right, first, last = entry_terms(step, offsets, entry, chunk)
                if count + (last - first) // 2 >= len(triples):
                    return -1
                for term in range(first, last, 2):
                    x, y = at(same, left + at(offsets, term)), at(same, right + at(offsets, term + 1))
                    if x != ZERO and y != ZERO:
                        triples[count, 0], triples[count, 1], triples[count, 2] = node, x, y
                        digest = (digest + (x << 20) + y) * MIX
                        count += 1
            if count == start:
                continue
            slot = (digest >> 40) & (SEEN - 1)
            earlier, length = seen[slot], count - start
            equal = (
                opening <= earlier <= start - length and triples[earlier + length, 0] != triples[earlier, 0]
            )
            for term in range(length if equal else 0):
                ours, theirs = triples[start + term], triples[earlier + term]
                equal &= ours[1] == theirs[1] and ours[2] == theirs[2] and theirs[0] == triples[earlier, 0]
            if equal:
                same[node], count = triples[earlier, 0], start
            else:
                same[node], seen[slot] = node, start
        done += step.work
        if count > trial and count > 0.7 * done:
            return -1
    for triple in range(count - 1, -1, -1):
        if live[triples[triple, 0]]:
            live[triples[triple, 1]] = live[triples[triple, 2]] = True
    return count


@kernel
def _renumber(triples: np.ndarray, rank: np.ndarray) -> int:
    """Keep the live nodes' triples, under their new numbers, and return how many they are."""
    count = 0
    for triple in range(len(triples)):
        if rank[triples[triple, 0] + 1] > rank[triples[triple, 0]]:
            for column in range(3):
                triples[count, column] = rank[triples[triple, column]]
            count += 1
    return count


@kernel
def _write_rows(
    steps: np.ndarray,
    sources: np.ndarray,
    triples: np.ndarray,
    cursors: np.ndarray,
    bins: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Group each step's triples by its own entries.

    Its line of `sources` has its first triple, then the column and first node of its result and each operand.
    """
    for number in range(len(steps)):
        step, source = steps[number], sources[number]
        terms = triples[source[0] : source[0] + step.work]
        for entry in range(step.size):
            cursors[entry] = 0
        for triple in range(len(terms)):
            cursors[terms[triple, source[1]] - source[4]] += 1
        offsets[step.rows - 1] = end = step.terms
        for window in range(0, step.size, WINDOW):
            stop = min(window + WINDOW, step.size)
            for length in range(LONG + 2):
                bins[length] = 0
            for entry in range(window, stop):
                bins[min(cursors[entry], LONG) + 1] += 1
            for length in range(LONG):
                bins[length + 1] += bins[length]
            for entry in range(window, stop):
                length = min(cursors[entry], LONG)
                offsets[step.rows + 2 * (window + bins[length])] = entry
                bins[length] += 1
            for row in range(window, stop):
                entry = offsets[step.rows + 2 * row]
                cursors[entry], end = end, end + 2 * cursors[entry]
                offsets[step.rows + 2 * row + 1] = end
                if step.blocks < step.rows - 1:
                    offsets[step.blocks + entry] = row
        for triple in range(len(terms)):
            entry = terms[triple, source[1]] - source[4]
            offsets[cursors[entry]] = terms[triple, source[2]] - source[5]
            offsets[cursors[entry] + 1] = terms[triple, source[3]] - source[6]
            cursors[entry] += 2


def prune(
    program: Program, constants: np.ndarray, nodes: np.ndarray, fixed: np.ndarray, most: int
) -> tuple[Program, np.ndarray] | None:
    """The listed program and which leaf nodes it keeps, or None if it would have more than `most` terms.

    `constants` holds the leaves' numbers, `nodes` where each leaf starts, and `fixed` is as in `_share_leaves`.
    """
    steps, upward = program.steps.copy(), program.upward
    same = np.zeros(program.nodes + 1, np.int32)
    same[: len(constants)] = np.arange(len(constants))
    bits = constants.view(np.int64)
    _share_leaves(bits, bits[ZERO], fixed, same, np.zeros(SEEN, np.int32))

    live = np.zeros(program.nodes, bool)
    live[: program.inputs["node"].max(initial=nodes[0]) + program.inputs["size"][-1:].sum()] = True
    live[[steps["out"][upward - 1], -1]] = True
    triples = np.empty((most, 3), np.int32)
    trial = TRIAL if same[NOTES : len(constants)].all() else TRIAL_WITH_ZEROS
    count = _list_triples(
        steps[:upward], program.offsets, same, np.zeros(SEEN, np.int32), live, triples, trial
    )
    if count < 0:
        return None

    # A downward step uses its upward step's triples, with the columns in another order.
    homes = np.zeros(steps["tensor"].max() + 1, np.int64)
    homes[: len(nodes)], homes[steps["tensor"][:upward]] = nodes, steps["out"][:upward]
    step_homes = homes[steps["tensor"]]
    apart = steps["out"] != step_homes
    for out, home, size in np.stack([steps["out"], step_homes, steps["size"]], axis=1)[apart].tolist():
        live[out : out + size] = live[home : home + size]
    rank = same
    np.cumsum(live, dtype=np.int32, out=rank[1:])
    triples = triples[: _renumber(triples[:count], rank)]

    down = np.arange(len(steps)) >= upward
    origins = np.searchsorted(steps["tensor"][:upward], np.where(down, steps["left_tensor"], steps["tensor"]))
    bounds = np.searchsorted(triples[:, 0], rank[np.append(steps["out"][:upward], program.nodes)])
    sides = np.where(steps["left_tensor"][origins] == steps["tensor"], 1, 2)
    columns = [down * sides, 1 - down, np.where(down, 3 - sides, 2)]
    firsts = [rank[homes[steps[name]]] for name in ("tensor", "left_tensor", "right_tensor")]
    sources = np.stack([bounds[origins], *columns, *firsts], axis=1)

    steps["size"] = rank[steps["out"] + steps["size"]] - rank[steps["out"]]
    for name in ("out", "left", "right"):
        steps[name] = rank[steps[name]]
    steps["kind"] = LISTED
    steps["chunk_count"] = 1
    steps["sliding"] = 0
    steps["work"] = np.diff(bounds)[origins]
    ends = np.cumsum((3 - down) * steps["size"] + 1 + 2 * steps["work"])
    steps["blocks"], steps["terms"] = np.append(0, ends[:-1]), ends - 2 * steps["work"]
    steps["rows"] = steps["terms"] - 2 * steps["size"]
    offsets, cursors = np.empty(ends[-1], np.int32), np.empty(steps["size"].max(), np.int32)
    _write_rows(steps, sources, triples, cursors, np.empty(LONG + 2, np.int64), offsets)

    inputs, kept = program.inputs.copy(), live[program.reads[:, 0]]
    reads = program.reads[kept]
    inputs["node"], reads[:, :2] = rank[inputs["node"]], rank[reads[:, :2]]
    groups = np.append(0, kept.cumsum())[program.groups]
    listed = Program(steps, offsets, inputs, reads, groups, upward, int(rank[-1]))
    return listed, live[: len(constants)].copy()
