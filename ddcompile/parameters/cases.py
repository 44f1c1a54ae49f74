"""What a data set says about the parameters, from its sufficient statistics and its data circuit.

A complete family is counted. Each root of the circuit is a *part*: a connected set of one case's hidden variables.
It becomes a polynomial, or where that is too long, stays a copy of its part of the network.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass

import numpy as np

from ddcompile.compiler.factors import connected, union
from ddcompile.data.estep import EStep
from ddcompile.data.filtered import hides_state
from ddcompile.data.long import LongEStep
from ddcompile.data.polynomials import CircuitPolynomials, SlotPolynomial
from ddcompile.data.space import Derived, ParameterSpace
from ddcompile.data.statistics import impossible
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.model.cases import Cases
from ddcompile.model.expressions import components_of
from ddcompile.model.network import Network
from ddcompile.model.priors import prior_arguments
from ddcompile.model.rows import row_at
from ddcompile.model.statements import Named, Table
from ddcompile.model.table_priors import with_parameters
from ddcompile.model.unrolling import column_of
from ddcompile.parameters.budget import USE_NUTS, Budget, too_much_hidden
from ddcompile.parameters.costs import plan_groups
from ddcompile.parameters.likelihood import Atoms, Copy, Likelihood
from ddcompile.parameters.measured import MeasuredRows
from ddcompile.parameters.polynomials import Atom, Polynomial

FIRST_COST_CHECK = 16  # groups; they are costed again at each doubling, so a hopeless table is refused early
FEW_CASES = 8  # of one part, that may be worth copying
FEW_PARAMETERS = 4
SHORT = 64  # terms; a polynomial this short is never worth a copy
MOST_COPIED = 4_000  # uses of parameters
PRODUCT_WORK = 1000  # one product of two terms, in Python
ROOT_WORK = 200_000  # what Python spends on each part
ROW_WORK = 3_000_000  # and on each distinct formula of a general prior or a measurement, in all the rounds
GROUP_WORK = 9_000_000  # the same for one group of a hierarchy
HIDDEN_ROW_WORK = 12_000_000  # and for a distinct case with measurements and hidden values
MOST_REALS = 4  # continuous parameters in one row of measurements; no grid affords more


@dataclass(frozen=True, eq=False)
class DataLikelihood:
    """A data set and its likelihood: of the rows in their order, without the prior's normaliser or each case's."""

    kind: type[EStep]
    space: ParameterSpace
    cases: Cases
    budget: Budget
    likelihood: Likelihood
    normalised_cases: float  # how many times the likelihood is to be divided by one case's Z

    @staticmethod
    def read(reduced: EStep, budget: Budget) -> DataLikelihood:
        reader = _PartReader(Likelihood(Atoms(reduced.space.network)), budget)
        try:
            for rows, times in reduced.factors():
                reader.add(rows, times)
        except TooLargeError as error:
            raise error.reworded(advice=USE_NUTS if reduced.space.general else None) from None
        normalised = sum(times * rows.statistics.cases for rows, times in reduced.factors())
        return DataLikelihood(
            type(reduced), reduced.space, reduced.cases, budget, reader.likelihood, normalised
        )

    @staticmethod
    def of(network: Network, cases: Cases, memory: float) -> DataLikelihood:
        if hides_state(network, cases):
            raise ModelError(
                "this table hides real variables of an open loop, so its parameters cannot be summed out exactly; "
                "use ddc.learn(model, table), and the fit's circuit"
            )
        return _read(
            LongEStep if cases.steps else EStep, ParameterSpace(network, memory), cases, Budget(memory)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return _read, (self.kind, self.space, self.cases, self.budget)

    def through(self, row: int) -> DataLikelihood:
        """Of the table's rows up to this one."""
        return _read(self.kind, self.space, self.cases.take(self.cases.rows <= row), self.budget)

    @property
    def hidden(self) -> bool:
        """Whether it says more than complete counts for fixed Dirichlets do."""
        likelihood, parameters = self.likelihood, self.space.network.parameters
        general = any(parameters[name].prior is not None for name in likelihood.counts)
        return bool(likelihood.groups or likelihood.copies or likelihood.rows or general)

    def updated(self, network: Network) -> Network:
        """The network with the complete counts added to its pseudo-counts."""
        pseudo_counts = network.parameters.pseudo_counts()
        for name, counts in self.likelihood.counts.items():
            pseudo_counts[network.parameters.span(name)] += counts
        return with_parameters(network, network.parameters.with_pseudo_counts(pseudo_counts))


def _read(kind: type[EStep], space: ParameterSpace, cases: Cases, budget: Budget) -> DataLikelihood:
    return DataLikelihood.read(kind(space, cases, "cpu"), budget)


class _SlotAtoms:
    """Each slot's atom. They may be many, so each is made when it is needed."""

    def __init__(self, space: ParameterSpace, atoms: Atoms) -> None:
        self._atoms = atoms
        self._space = space
        self._derived = list(space.derived.values())
        self._starts = [row.span.start for row in self._derived]

    def __getitem__(self, slot: int) -> Atom:
        if slot < self._space.size:
            return self._space.network.parameters.owner(slot)
        row = self._derived[bisect.bisect(self._starts, slot) - 1]
        instance, state = divmod(slot - row.span.start, self._atoms.network.variables[row.child].size)
        values = {name: column.item(instance) for name, column in row.values.items()}
        return self._atoms.of(row_at(row.rule, row.child, values) if values else row.rule, row.child)[state]


class _PartReader:
    def __init__(self, likelihood: Likelihood, budget: Budget) -> None:
        self.likelihood, self.budget = likelihood, budget
        self.next_cost_check = FIRST_COST_CHECK
        self.copied = 0.0

    def add(self, data: EStep, times: float) -> None:
        """Multiply by the likelihood of these rows, raised to `times`."""
        likelihood, space = self.likelihood, data.space
        if space.general:
            self._check_cost(data)
        atoms = _SlotAtoms(space, likelihood.atoms)
        likelihood.log_constant += times * data.statistics.log_constant
        counts = times * data.statistics.counts
        for row in space.derived.values():
            if row.values and self._measured(row, counts[row.span]):
                counts[row.span] = 0
        for slot in np.flatnonzero(counts).tolist():
            likelihood.observe(atoms[slot], counts.item(slot))
        if not data.statistics.open.any():
            return

        circuit = data.circuit
        if circuit is None:
            raise _too_much_hidden(data, np.flatnonzero(data.incomplete.open.any(axis=1)).tolist())
        polynomials = CircuitPolynomials(circuit, space.floors)
        logs, constant = polynomials.log_weights[circuit.roots], polynomials.constant[circuit.roots]
        if (logs == -np.inf).any():
            data.refuse_impossible()
            raise impossible(int(circuit.rows[logs == -np.inf].min()), data.incomplete.file)
        likelihood.log_constant += times * float(logs[constant] @ circuit.counts[constant])
        varying = np.flatnonzero(~constant)
        for part in varying[np.argsort(-circuit.counts[varying], kind="stable")].tolist():
            cases = times * circuit.counts.item(part)
            terms = polynomials.terms(int(circuit.roots[part]))
            if terms is None and data.cases.steps:
                raise _too_much_hidden(data, _factors(data, part))
            if terms is None or _better_copied(data, part, terms, atoms, cases):
                self._add_copy(data, part, cases)
            else:
                likelihood.multiply(
                    Polynomial(tuple(atoms[s] for s in terms.slots), terms.powers, terms.logs), cases
                )
            if PRODUCT_WORK * polynomials.products + ROOT_WORK * len(varying) > self.budget.work:
                raise _too_much_hidden(data, _factors(data, part))
            if len(likelihood.groups) >= self.next_cost_check:
                self.next_cost_check *= 2
                plan_groups(likelihood.atoms, list(likelihood.groups.values()), (), self.budget)

    def _check_cost(self, data: EStep) -> None:
        """Refuse at once what surely no grid affords."""
        space = data.space
        work = HIDDEN_ROW_WORK * len(data.incomplete.counts) * bool(space.contexts)
        for row in space.derived.values():
            parameters = [space.network.parameters[name] for name in row.parameters]
            reals = [each.name for each in parameters if each.domain is None]
            if row.values and len(reals) > MOST_REALS:
                message = f"a row of {row.child} has too many parameters for a grid"
                raise TooLargeError(message, variables=reals)
            if any(components_of(*prior_arguments(each)) for each in parameters):
                work += GROUP_WORK
            else:
                work += ROW_WORK if any(each.prior for each in parameters) else ROOT_WORK
        self._afford(work)

    def _afford(self, work: float) -> None:
        if work > self.budget.work:
            raise TooLargeError("the data have too many distinct rows to sum exactly")

    def _measured(self, row: Derived, counts: np.ndarray) -> bool:
        """Multiply by a row's instances as arrays, unless they are shares of a named distribution's states."""
        child = self.likelihood.atoms.network.variables[row.child]
        if isinstance(row.rule, Named) and not child.measured:
            self._afford(ROW_WORK * int(np.count_nonzero(counts)))
            return False
        for state, by_instance in enumerate(counts.reshape(-1, child.size).T):
            if len(seen := np.flatnonzero(by_instance)):
                values = {name: column[seen] for name, column in row.values.items()}
                self.likelihood.measure(MeasuredRows(row.rule, row.child, state, values, by_instance[seen]))
        return True

    def _add_copy(self, data: EStep, part: int, cases: float) -> None:
        assert data.circuit is not None
        space, numbers = data.space, _factors(data, part)
        factors = tuple(space.graph.factors[number] for number in numbers)
        statements = (space.network.conditionals.get(factor.source) for factor in factors)
        tables = tuple(
            table if number in space.uncertain and isinstance(table, Table) else None
            for number, table in zip(numbers, statements, strict=True)
        )
        self.copied += abs(cases) * (
            sum(len(table.uncertain) for table in tables if table) + len(factors) // 16
        )
        measured = any(table and space.network.reads_measurements(table) for table in tables)
        if self.copied > MOST_COPIED or cases < 0 or cases % 1 or measured:
            raise _too_much_hidden(data, numbers)
        states = data.incomplete.evidence_states[:, data.circuit.groups[part]].tolist()
        given = {v: states[v] for v in union(*(factor.scope for factor in factors)) if states[v] >= 0}
        self.likelihood.copies.append(Copy(space.graph, factors, tables, given, int(cases)))


def _factors(data: EStep, part: int) -> list[int]:
    """Those that make up a part. For a long table, all that may."""
    if data.cases.steps:
        return np.flatnonzero(data.incomplete.open.any(axis=1)).tolist()
    assert data.circuit is not None
    group, last = data.circuit.groups[part], data.circuit.variables[part]
    hidden = data.incomplete.evidence_states[:, group] < 0
    scopes = {
        number: [variable for variable in data.space.graph.factors[number].scope if hidden[variable]]
        for number in np.flatnonzero(data.incomplete.open[:, group]).tolist()
    }
    return next(numbers for numbers in connected(scopes.items()) if any(last in scopes[n] for n in numbers))


def _better_copied(data: EStep, part: int, terms: SlotPolynomial, atoms: _SlotAtoms, cases: float) -> bool:
    """Whether a few cases have many completions, which neither grids nor ties among the rows would shorten."""
    if (
        len(terms.logs) <= SHORT
        or data.space.contexts
        or data.cases.steps
        or cases not in range(FEW_CASES + 1)
    ):
        return False
    if len({atoms[slot][0] for slot in terms.slots}) <= max(FEW_PARAMETERS, terms.powers.sum(axis=1).max()):
        return False
    assert data.circuit is not None
    graph, states = data.space.graph, data.incomplete.evidence_states[:, data.circuit.groups[part]]
    entries = (
        graph.entries(v for v in graph.factors[n].scope if states[v] < 0) for n in _factors(data, part)
    )
    return len(terms.logs) > 4 * sum(entries)


def _too_much_hidden(data: EStep, factors: list[int]) -> TooLargeError:
    space = data.space
    scope = union(*(space.graph.factors[number].scope for number in factors))
    names = [
        space.graph.names[variable]
        for variable in scope
        if data.incomplete.evidence_states[variable].min() < 0
    ]
    declared = space.declared
    hidden = list(dict.fromkeys(column_of(declared, name) for name in names if name in declared.variables))
    return too_much_hidden(hidden)
