"""A fit's answers about cases and formulas, averaged over the posterior."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.api.batch import Batch, named_targets
from ddcompile.api.circuit import Circuit
from ddcompile.api.posterior import Posterior
from ddcompile.backends.fitted import FittedBackend, ImputingBackend
from ddcompile.errors import EvidenceError
from ddcompile.inference.arguments import Seed, generator
from ddcompile.inference.estimates import Estimate
from ddcompile.inference.rows import Rows
from ddcompile.learning import effects, formulas, replicates
from ddcompile.learning.at_draws import posterior_draws
from ddcompile.learning.result import Learnt
from ddcompile.model.cases import MOST_MEMBERS
from ddcompile.model.expressions import Component
from ddcompile.model.network import Network
from ddcompile.model.unrolling import flattened
from ddcompile.tables import read_cases
from ddcompile.tables.dataset import unpack
from ddcompile.tables.encoding import Encoded
from ddcompile.tables.layout import IfPresent, keyed


class Predictions:
    """A part of `Fit`."""

    _learnt: Learnt
    _random: np.random.Generator
    parameters: Callable[..., Mapping[str, Estimate]]

    @cached_property
    def circuit(self) -> Circuit:
        """The circuit for a new case, which averages over the posterior.

        It is exact if the fit is, wherever that can be afforded. Otherwise it takes the parameters by draws, or for EM
        at its point, and its answers say that they are not `exact`.
        """
        if self._learnt.result.space.declared.loop:
            from ddcompile.backends.fitted_loop import FittedLoopBackend

            return Circuit(FittedLoopBackend(self._learnt))
        return Circuit(FittedBackend(self._learnt))

    def given(self, evidence: Mapping[str, Any] | str | None = None) -> Posterior:
        """The posterior for a new case. Its evidence bears on the parameters too."""
        return self.circuit.given(evidence)

    def batch(self, table: Any, targets: Iterable[str] | None = None, *, device: str = "cpu") -> Any:
        """The same for each row of a table, as a new case on its own. See `Circuit.batch`."""
        return self.circuit.batch(table, targets, device=device)

    def impute(self, targets: Iterable[str] | None = None) -> Batch:
        """A batch for the rows that were learnt from, in their order. Unlike `batch`, it counts each only once."""
        cases = self._learnt.cases
        if cases is not None and cases.steps is not None:
            from ddcompile.backends.fitted_loop import FittedLoopBackend

            looped = FittedLoopBackend(self._learnt, reweighted=False)
            return Batch(looped, cases, named_targets(looped, targets), "cpu")
        if cases is None or (cases.members is None and len(cases.counts)):
            raise EvidenceError(
                f"a fit keeps the order of at most {MOST_MEMBERS:,} rows, and none that a cluster read; "
                "use fit.batch(table), which differs little for so many"
            )
        members = np.empty(0, np.intp) if cases.members is None else cases.members.astype(np.intp)
        if not len(cases.counts):
            members = members[:0]
        backend = ImputingBackend(self._learnt, members >= 0)
        values = {name: column[members] for name, column in cases.values.items()}
        table = Encoded(cases.columns, cases.evidence_states[:, members], values, [], [], None, [])
        return Batch(backend, table, named_targets(backend, targets), self._learnt.device)

    def probability(
        self,
        event: Mapping[str, Any] | str,
        given: Mapping[str, Any] | None = None,
        do: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """The posterior of P(event | given) for a new case, from thousands of draws of the parameters.

        `do` is an intervention, as `Model.do` takes it.
        An event about parameters has one probability, which an exact fit gives exactly.
        """
        return effects.probability(self._learnt, event, given, do)

    def effect(
        self,
        event: Mapping[str, Any] | str,
        do: Mapping[str, Any],
        versus: Mapping[str, Any] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """The posterior of the event's probability under `do`, less that under `versus` or under no intervention.

        Where a hidden confounder leaves it unidentified, its interval stays wide. EM has none, and refuses.
        """
        return effects.effect(self._learnt, event, do, versus, given)

    def posterior(self, formula: str, given: Mapping[str, Any] | None = None) -> Estimate:
        """The posterior of a formula of parameters, such as "b - a", or of a let, at the inputs `given`."""
        result = self._learnt.result
        expression = formulas.formula_of(result.space.declared, formula, given)
        if isinstance(expression, Component):
            return self.parameters()[expression.name]
        return formulas.posterior_of_formula(self._learnt, formula.strip(), expression)

    def simulate(self, like: Any = None, seed: Seed = None) -> Any:
        """A replicate data set from one draw of the parameters, which `learn` takes as it took the rows.

        It has the inputs, the variables' columns and the holes of the table `like`, or of the rows learnt from.
        A table of inputs alone gains the columns learnt from. The result is a dict, an Arrow table or a Polars frame
        if `like` is one, and otherwise a pandas frame. Without a seed, each call goes on with the fit's own stream.
        """
        learnt, space = self._learnt, self._learnt.result.space
        network, counts = space.declared, learnt.settings.counts
        cases = earlier = learnt.cases
        if like is not None:
            cases = read_cases(keyed(like, earlier), network, counts and IfPresent(counts))
        if cases is None or not (cases.columns or cases.steps):
            raise EvidenceError("this fit holds no rows to imitate; give a table, as in simulate(like=table)")
        random = self._random if seed is None else generator(seed)
        draw = posterior_draws(learnt.result, 1, random)
        if cases.steps:
            outcomes = (*earlier.columns, *earlier.steps.columns) if earlier and earlier.steps else ()
            rows, keys = replicates.replicate_steps(space, draw, cases, outcomes, random)
            keys |= {counts: np.ones(rows.size, np.int64)} if counts else {}
            return _as_table(flattened(network), rows, keys, unpack(like)[0])
        rows = replicates.one_by_one(cases, len(network.variables), space.memory)
        if set(rows.columns) <= set(network.inputs):
            rows = _with_outcomes(network, rows, learnt.cases.columns if learnt.cases else ())
        rows = replicates.replicate(space, draw, rows, random)
        weights = {counts: np.ones(rows.size, np.int64)} if counts else {}
        if counts and (cases.members is None or len(cases.members) != rows.size):
            rows, groups = rows.distinct()
            weights[counts] = np.bincount(groups)
        return _as_table(network, rows, weights, unpack(like)[0])


def _with_outcomes(network: Network, inputs: Rows, outcomes: tuple[str, ...]) -> Rows:
    """The rows with a cell for each outcome that their inputs lead to, or for each variable if there are none."""
    rows = inputs
    names = set(outcomes or network.names) - set(network.inputs)
    for name in sorted(
        names, key=lambda name: (len(network.requirements.get(name, ())), network.position(name))
    ):
        known = rows.answerable(network, name)
        values = {name: np.where(known, 0.0, np.nan)} if network.variables[name].measured else {}
        states = np.vstack([rows.states, known.astype(np.int32) - 1])
        rows = rows._replace(columns=(*rows.columns, name), states=states, values={**rows.values, **values})
    return rows


def _as_table(network: Network, rows: Rows, others: Mapping[str, np.ndarray], like: Any) -> Any:
    import pyarrow as pa

    from ddcompile.tables.blocks import to_arrow

    columns = {}
    for name, states in zip(rows.columns, rows.states, strict=True):
        variable = network.variables[name]
        if variable.measured:
            values = np.nan_to_num(rows.values[name])
            whole = variable.whole and values.max(initial=0) < 2**62
            columns[name] = pa.array(values.astype(np.int64) if whole else values, mask=states < 0)
        else:
            columns[name] = to_arrow(variable.states).take(np.ma.masked_less(states, 0))
    table = pa.table(columns | dict(others))
    library = type(like).__module__.partition(".")[0]
    if library == "pyarrow":
        return table
    if library == "polars":
        return importlib.import_module("polars").DataFrame(table)
    if isinstance(like, Mapping) or importlib.util.find_spec("pandas") is None:
        return {name: np.array(table[name]) for name in table.column_names}
    return table.to_pandas()
