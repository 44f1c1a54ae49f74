"""Moving the first grids from the priors' bulk to the posterior's, by a pattern search on coarse grids.

A vague prior says nothing of where the posterior is, and an envelope is far too high on a grid that has not seen the
peak. Nothing here bears on accuracy: the grids keep their whole reach, and refinement checks all of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph, GraphBuilder, union
from ddcompile.compiler.logic.choice import solver_for
from ddcompile.compiler.request import Request
from ddcompile.model.evidence import Evidence
from ddcompile.parameters.formulas import Points
from ddcompile.parameters.grids import AdaptiveGrid, Bulk, Grid
from ddcompile.parameters.integrand import Integrand
from ddcompile.parameters.reals import WIDTH

STEP = 1.2  # the width of a coarse grid's cells
MOST_MOVES = 24
ZOOM = 8  # by which one move may narrow a grid's scale below the width of its best point
FLAT = 0.05  # nats; a parabola is trusted if its second differences lie between this
STEEP = 200  # and this
MEDIAN_DEVIATION = 0.45  # of a normal, in the scale that a grid gives it


def posterior_bulks(
    graph: FactorGraph,
    integrand: Integrand,
    grids: Mapping[int, Grid],
    evidence: Evidence,
    order: Sequence[str],
    spend: Callable[[GraphBuilder], None],
) -> dict[int, Bulk]:
    """Where the posterior's bulk seems to be, on each adaptive grid."""
    bulks = {axis: Bulk(g.centre, g.scale) for axis, g in grids.items() if isinstance(g, AdaptiveGrid)}
    indicators = union(evidence.known, evidence.likelihoods)
    for _ in range(MOST_MOVES if bulks else 0):
        coarse = {axis: integrand.grid(axis, STEP, bulk) for axis, bulk in bulks.items()}
        builder = integrand.sized(graph, {**grids, **coarse})
        spend(builder)
        points = Points(integrand.symbols, {**grids, **coarse}, builder.sizes, enclosing=False)
        weights = integrand.add_weights(builder, points, integrand.tabulate(points))
        watched = tuple(weights[axis] for axis in coarse)
        request = Request(indicators, frozenset(evidence.known), watched=watched, indexing="strided")
        solver = solver_for(builder.build(), request, order, 0.0)
        log_weight, logs = solver.log_marginals(evidence.of(indicators), solver.weights(evidence.likelihoods))
        if not math.isfinite(log_weight):
            break
        before = bulks
        bulks = dict(zip(coarse, map(_bulk, coarse.values(), solver.split(logs)), strict=True))
        if all(map(_settled, before.values(), bulks.values())):
            break
    return bulks


def _bulk(grid: AdaptiveGrid, log_marginal: np.ndarray) -> Bulk:
    """The mode, and a scale from the median distance to it."""
    logits = grid.logits(grid.positions)
    log_widths = np.log(grid.widths) + grid.log_stretch(grid.positions)
    best = int(np.argmax(log_marginal - log_widths))
    if best in (0, len(logits) - 1):  # The integral diverges there, which refinement will report.
        return Bulk(grid.centre, grid.scale)
    # The parabola through the best point and its neighbours gives a normal's own centre and spread.
    around = slice(best - 1, best + 2)
    gaps = np.diff(logits[around])
    with np.errstate(all="ignore"):
        rise, fall = np.diff((log_marginal - log_widths)[around]) / gaps
        curvature = 2 * (rise - fall) / gaps.sum()
        if curvature * gaps.min() ** 2 > FLAT and curvature * gaps.max() ** 2 < STEEP:
            return Bulk(
                float(logits[best] - gaps[0] / 2 + rise / curvature), float(WIDTH / np.sqrt(curvature))
            )
    distances = np.abs(logits - logits[best])
    nearest = np.argsort(distances)
    probabilities = np.exp(log_marginal[nearest] - log_marginal.max())
    median = np.interp(
        0.5, (probabilities.cumsum() - probabilities / 2) / probabilities.sum(), distances[nearest]
    )
    spacing = distances[distances > 0].min()
    scale = max(median / MEDIAN_DEVIATION, spacing / ZOOM, 1e-12 * abs(logits[best]))
    return Bulk(float(logits[best]), float(scale))


def _settled(before: Bulk, after: Bulk) -> bool:
    return abs(after.centre - before.centre) < after.scale and 0.5 < after.scale / before.scale < 2
