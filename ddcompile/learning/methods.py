"""From a data set's E-step to a result, by the method that was asked for or the one that suits."""

from __future__ import annotations

import contextlib
from typing import NoReturn

import numpy as np

from ddcompile.data.cluster import DaskEStep
from ddcompile.data.estep import EStep
from ddcompile.data.filtered import StateSpaceEStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.learning.baum_welch import baum_welch, suits_baum_welch
from ddcompile.learning.bp import bp
from ddcompile.learning.dirichlet_starts import edges
from ddcompile.learning.em import HALVING_STEPS, em
from ddcompile.learning.exact import ExactPosterior, conjugate
from ddcompile.learning.gibbs import gibbs
from ddcompile.learning.griddy_gibbs import GriddyGibbs
from ddcompile.learning.labels import Labels
from ddcompile.learning.multistart import mostly_hidden
from ddcompile.learning.nuts import nuts
from ddcompile.learning.ordering import Order, put_in_order
from ddcompile.learning.path_gibbs import path_gibbs, samples_paths
from ddcompile.learning.posterior_mode import posterior_mode
from ddcompile.learning.relabelling import relabelled_draws, relabelled_terms
from ddcompile.learning.result import Effort, Result
from ddcompile.learning.slices import SliceEStep
from ddcompile.model.cases import require_whole
from ddcompile.parameters.budget import MOST_WORK, WORK_BEFORE_NUTS, WORK_BEFORE_SAMPLING, Budget
from ddcompile.parameters.cases import DataLikelihood

METHODS = ("auto", "exact", "gibbs", "nuts", "bp", "em")
RACE = 5 * HALVING_STEPS  # steps of EM, by which halving has left one start, and that has run alone


def solve(
    data: EStep | DaskEStep, method: str, random: np.random.Generator, effort: Effort, order: Order | None
) -> Result:
    labels = Labels(data.space, data.statistics)
    result = _by_method(data, method, labels, random, effort)
    put_in_order(result, labels, order)
    return result


def _by_method(
    data: EStep | DaskEStep, method: str, labels: Labels, random: np.random.Generator, effort: Effort
) -> Result:
    if isinstance(data, StateSpaceEStep):
        method = _method_for_filter(method)
    if method == "em" and isinstance(data, SliceEStep):
        return _long_em(data, labels, random, effort.iterations)
    if isinstance(data, SliceEStep) and samples_paths(data.space, data.cases, method):
        if sampled := path_gibbs(data, labels, random, effort):
            return sampled
        if method == "gibbs":
            raise ModelError("Gibbs sampling found no mode to start from; use method='nuts'")
        data = data.whole()
    if method == "em" and not data.space.general:
        return em(data, labels, random, effort.iterations)
    if method in ("auto", "exact") and (result := conjugate(data.space, data.statistics)):
        return result
    data = data.gathered() if isinstance(data, DaskEStep) else data
    general = data.space.general
    if method == "em":
        return posterior_mode(data, labels, random, effort.iterations)
    if method == "exact":
        return _exact(data, labels, Budget(data.space.memory, MOST_WORK), random, effort)
    # NUTS has made the draws that are asked for before a grid is laid, but it takes no resolution.
    if method == "auto" and general and effort.draws and not data.space.resolutions.any():
        method = "nuts"
    if method == "auto":
        # Refusals come from prices, or from counted work, so "auto" spends a few seconds at most before it samples.
        with contextlib.suppress(TooLargeError):
            return _exact(
                data,
                labels,
                Budget(data.space.memory, WORK_BEFORE_NUTS if general else WORK_BEFORE_SAMPLING),
                random,
                effort,
            )
        method = "gibbs" if _suits_gibbs(data) else "nuts"
    if method == "nuts":
        return nuts(data, labels, random, effort)
    if general:
        _refuse_general(data.space, method)
    require_whole(data.incomplete.counts, data.incomplete.rows, data.incomplete.file)
    if method == "bp":
        return bp(data, labels, random, effort.iterations)
    return gibbs(data, labels, random, effort)


def _method_for_filter(method: str) -> str:
    if method not in ("auto", "nuts", "em"):
        raise ModelError(
            f"method={method!r} cannot learn through a Kalman filter, which this table's hidden real variables need; "
            "use method='nuts' or 'em'"
        )
    return "nuts" if method == "auto" else method


def _long_em(data: SliceEStep, labels: Labels, random: np.random.Generator, iterations: int | None) -> Result:
    """On a large table the rival starts race on a sample, and the winner alone goes on to all the rows."""
    if not data.space.general or suits_baum_welch(data.space, data.cases):
        climb = baum_welch if data.space.general else em
        start = None
        if data.statistics.latent(data.space) and (sample := data.sample(random)):
            winner = climb(sample, labels, random, min(iterations or RACE, RACE))
            start = winner.means() if winner else None
        if result := climb(data, labels, random, iterations, start):
            return result
    return posterior_mode(data.whole(), labels, random, iterations)


def _suits_gibbs(estep: EStep) -> bool:
    """Conjugate draws beat gradients, and griddy ones do not. Only Gibbs takes grids, and searches narrow features.

    It also weighs the near mirrors of hidden classes best, which repays its moves unless their rows are long.
    """
    space = estep.space
    if space.general:
        return False
    if space.resolutions.any():
        return True
    if estep.incomplete.counts.dtype.kind == "f":
        return False
    griddy = GriddyGibbs(space, estep.statistics)
    return bool(not griddy.causes or edges(space) or (griddy.work < griddy.overhead and mostly_hidden(estep)))


def _refuse_general(space: ParameterSpace, method: str) -> NoReturn:
    advice = "use method='auto' or 'nuts'"
    for name, parameter in space.network.parameters.items():
        if parameter.prior is not None:
            message = f"method={method!r} takes only fixed beta and dirichlet priors, and {name} has another"
            raise ModelError(f"{message}; {advice}", parameter.where)
    if inputs := space.selection_inputs:
        raise ModelError(f"method={method!r} cannot take a selection that depends on {inputs[0]}; {advice}")
    child = next(row.child for row in space.derived.values() if row.values)
    message = (
        f"method={method!r} cannot learn the row of {child}, which reads both parameters and measurements"
    )
    raise ModelError(f"{message}; {advice}", space.network.conditionals[child].where)


def _exact(
    estep: EStep, labels: Labels, budget: Budget, random: np.random.Generator, effort: Effort
) -> Result:
    data = DataLikelihood.read(estep, budget)
    if labels.swaps and (result := relabelled_terms(estep, data, labels)):
        return result
    whole = ExactPosterior(estep.space, data, budget.work)
    if not labels.swaps:
        return whole
    if not estep.space.general:
        require_whole(estep.incomplete.counts, estep.incomplete.rows, estep.incomplete.file)
    return relabelled_draws(whole, estep, labels, effort.draws or 0, random)
