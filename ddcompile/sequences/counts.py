"""The E-step of Baum-Welch, and its counterpart for Gibbs sampling: how often a chain's cases use each CPT entry."""

from __future__ import annotations

import numpy as np

from ddcompile.engine.loop_layout import BASE, LINE, STRIDE
from ddcompile.sequences.chain import Chain
from ddcompile.sequences.slicer import Tables
from ddcompile.sequences.slices import COUNTS, SAMPLE, Slice
from ddcompile.sequences.sweep import Outputs

# One phase's counts of its fixed weights, and by column those of each CPT with measurements, with axes (use, entry).
_PhaseCounts = tuple[np.ndarray, dict[str, np.ndarray]]


def entry_counts(
    chain: Chain, tables: Tables, random: np.random.Generator | None = None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each case's log likelihood, and the counts of the entries of `tables`. A case counts as often as its weight says.

    The counts are expected ones or, with `random`, those of one sampled path for each case. A missing variable with
    nothing observed below it may add none.
    """
    if random is None:
        passes = chain.run(chain.pattern(COUNTS), tables)
    else:
        passes = chain.run(chain.pattern(SAMPLE, counted=True), tables, key=int(random.integers(2**62)))
    readings = chain.readings
    found = {name: np.zeros(table.shape) for name, table in tables.items()}
    for each, out in zip(passes.slices, passes.outputs, strict=True):
        fixed, measured = _expected(each, out) if random is None else _sampled(chain, each, out)
        for leaf, base in zip(each.leaves, each.bases, strict=True):
            if leaf.family and leaf.by_step:
                counts = measured[leaf.family.child.column]
                counts[readings.skipped(each.phase)] = 0
                found[leaf.family.name] = counts.reshape(found[leaf.family.name].shape)
            elif leaf.family:
                arranged = found[leaf.family.name].transpose(leaf.axes)
                arranged[...] = each.rows_of(leaf, fixed[base : base + leaf.length]).reshape(arranged.shape)
    return chain.totals(passes.log_steps), found


def _expected(each: Slice, out: Outputs) -> _PhaseCounts:
    return out.counts, {column: out.results[:, place] for column, place in each.reports.items()}


def _sampled(chain: Chain, each: Slice, out: Outputs) -> _PhaseCounts:
    readings = chain.readings
    weights = readings.by_use(readings.cases.counts, each.phase) * (out.picks[0] >= 0)
    indices = chain.indices(each)
    fixed, measured = np.zeros(each.fixed), {}
    for picks, number in zip(out.picks[1:], each.traced, strict=True):
        leaf, line = each.leaves[number], each.loop.leaves[number]
        if leaf.by_step and leaf.family:
            picked = picks[:, None] == np.arange(leaf.size)
            measured[leaf.family.child.column] = picked * (1.0 * weights[:, None])
        else:
            first = line[BASE] + (line[STRIDE] * indices[line[LINE]] if leaf.looked else 0)
            fixed += np.bincount(np.maximum(first + picks, 0), weights, len(fixed))
    return fixed, measured
