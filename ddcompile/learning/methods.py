"""From a network and a data set to a result, by the method that was asked for or the one that suits."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import numpy as np

from ddcompile.data.cluster import DaskEStep
from ddcompile.data.estep import EStep
from ddcompile.data.selection import SelectedEStep
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statespace import StateSpaceEStep, hides_state
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.learning.baum_welch import baum_welch, suits
from ddcompile.learning.bp import bp
from ddcompile.learning.dirichlet_starts import edges
from ddcompile.learning.em import HEATS, em
from ddcompile.learning.exact import ExactPosterior, conjugate
from ddcompile.learning.gibbs import gibbs
from ddcompile.learning.griddy_gibbs import GriddyGibbs
from ddcompile.learning.labels import Labels
from ddcompile.learning.multistart import mostly_hidden
from ddcompile.learning.normal_rows import plain_normals
from ddcompile.learning.nuts import nuts
from ddcompile.learning.ordering import Order, put_in_order
from ddcompile.learning.path_gibbs import path_gibbs, samples_paths
from ddcompile.learning.posterior_mode import mode
from ddcompile.learning.relabelling import relabelled_draws, relabelled_terms
from ddcompile.learning.result import Effort, Result
from ddcompile.learning.slices import SliceEStep
from ddcompile.model.cases import Cases, require_whole
from ddcompile.parameters.budget import MOST_WORK, WORK_BEFORE_NUTS, WORK_BEFORE_SAMPLING, Budget
from ddcompile.parameters.cases import DataLikelihood
from ddcompile.sequences.readings import Readings
from ddcompile.sequences.template import Template
from ddcompile.tables import read_cases

METHODS = ("auto", "exact", "gibbs", "nuts", "bp", "em")
RACE = 5 * HEATS  # steps of EM, by which one start is left and has had a heat alone


def gather(
    space: ParameterSpace, table: Any, counts: str | None, spread: bool, device: str, method: str = ""
) -> EStep | DaskEStep:
    """The E-step for a table. For a `method` that brings its own normal densities, those are only sketched."""
    if spread and not (space.declared.measured or space.declared.loop):  # Those need all the rows.
        data = DaskEStep(space, table, counts, device)
        return data if space.selection is None else SelectedEStep(space, data.gathered().cases, device)
    if device != "cpu":  # Some tables never reach the engine, yet a missing GPU must not go unnoticed.
        from ddcompile.engine import gpu

        gpu.require_cuda()
    if table is None:
        return EStep(space, Cases.empty(), device)
    cases = read_cases(table, space.declared, counts, spread)
    if hides_state(space.declared, cases):
        Readings(Template(space.declared), cases)  # It refuses a value whose inputs are missing.
        return StateSpaceEStep(space, cases, device)
    if cases.steps:
        by_slice = suits(space, cases) if method == "em" else samples_paths(space, cases, method)
        sketched = plain_normals(space.declared) if by_slice else ()
        return SliceEStep(space, cases, device, sketched)
    return (EStep if space.selection is None or not len(cases.counts) else SelectedEStep)(
        space, cases, device
    )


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
        method = _filtered(method)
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
        return mode(data, labels, random, effort.iterations)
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


def _filtered(method: str) -> str:
    if method not in ("auto", "nuts", "em"):
        raise ModelError(
            f"method={method!r} cannot learn through a Kalman filter, which this table's hidden real variables need; "
            "use method='nuts' or 'em'"
        )
    return "nuts" if method == "auto" else method


def _long_em(data: SliceEStep, labels: Labels, random: np.random.Generator, iterations: int | None) -> Result:
    """On a large table the rival starts race on a sample, and the winner alone goes on to all the rows."""
    if not data.space.general or suits(data.space, data.cases):
        climb, start = baum_welch if data.space.general else em, None
        if data.statistics.latent(data.space) and (sample := data.sample(random)):
            winner = climb(sample, labels, random, min(iterations or RACE, RACE))
            start = winner.means() if winner else None
        if result := climb(data, labels, random, iterations, start):
            return result
    return mode(data.whole(), labels, random, iterations)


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
    reduced: EStep, labels: Labels, budget: Budget, random: np.random.Generator, effort: Effort
) -> Result:
    data = DataLikelihood.read(reduced, budget)
    if labels.swaps and (result := relabelled_terms(reduced, data, labels)):
        return result
    whole = ExactPosterior(reduced.space, data, budget.work)
    if not labels.swaps:
        return whole
    if not reduced.space.general:
        require_whole(reduced.incomplete.counts, reduced.incomplete.rows, reduced.incomplete.file)
    return relabelled_draws(whole, reduced, labels, effort.draws or 0, random)
