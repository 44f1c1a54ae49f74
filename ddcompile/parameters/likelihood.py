"""What observations say about the parameters, in the simplest form that holds it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Sum, TableFactor
from ddcompile.lowering.terms import Term
from ddcompile.model.network import Network
from ddcompile.model.rows import expressions_of, parameters_of
from ddcompile.model.statements import Draw, FormulaRow, Named, Row, Table
from ddcompile.parameters.bernstein import entry_polynomial
from ddcompile.parameters.measured import MeasuredRows
from ddcompile.parameters.polynomials import (
    MOST_TERMS,
    Atom,
    Polynomial,
    Source,
    substituted,
)


class CaseGroup(NamedTuple):
    """A group of equal cases with hidden values, whose likelihood is `polynomial ** cases`."""

    polynomial: Polynomial
    cases: float

    @property
    def whole(self) -> bool:
        """Whether it is a polynomial itself. Fractional weights and truncated samples make groups that are not."""
        return self.cases >= 0 and self.cases % 1 == 0


class Copy(NamedTuple):
    """Some `factors` of a graph, summed over their hidden variables and raised to `cases`."""

    graph: FactorGraph
    factors: tuple[TableFactor | Sum, ...]
    tables: tuple[Table | None, ...]  # for each factor, its CPT if that is uncertain
    given: dict[int, int]  # the observed variables' states
    cases: int


class Use(NamedTuple):
    """A source's atoms, by position, each raised to its count. The counts share one scope.

    Uses with the same `table` exclude each other, as the rows of a CPT do.
    """

    source: Source
    counts: dict[int, Term]
    table: Hashable


class Atoms:
    """A network's atoms. Equal rows of different variables share theirs."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._owners: dict[tuple[FormulaRow | Named, Hashable], str] = {}
        self.value = functools.cache(self._value)
        self.parameters = functools.cache(self._parameters)
        self._mixture = functools.cache(lambda atom: self.simplest(Polynomial.of([([(atom, 1)], 0.0)])))

    def __reduce__(self) -> tuple[object, ...]:
        return Atoms, (self.network,), {"_owners": self._owners}

    def of(self, row: Row, child: str) -> list[Atom]:
        """The atom for each of the child's states."""
        if isinstance(row, Draw):
            return [(row.parameter, component) for component in row.order]
        variable = self.network.variables[child]
        source = row, self._owners.setdefault((row, variable.states), child)
        return [(source, state) for state in range(variable.size)]

    def _value(self, atom: Atom) -> Polynomial | None:
        """The atom in terms of simpler ones, if it can be."""
        source, state = atom
        return None if isinstance(source, str) else entry_polynomial(self.network, *source, state)

    def _parameters(self, source: Source) -> tuple[str, ...]:
        return (
            (source,) if isinstance(source, str) else parameters_of(self.network, expressions_of(source[0]))
        )

    def mixtures(self, use: Use) -> list[Polynomial] | None:
        """A use's atoms as short polynomials in components, if they all are. Each is then a mixture of draws."""
        found = [self._mixture((use.source, position)) for position in use.counts]
        plain = all(isinstance(source, str) for polynomial in found for source, _ in polynomial.atoms)
        return found if plain and sum(map(len, found)) <= MOST_TERMS else None

    def parameters_in(self, polynomial: Polynomial) -> tuple[str, ...]:
        sources = dict.fromkeys(source for source, _ in polynomial.atoms)
        return tuple(dict.fromkeys(name for source in sources for name in self.parameters(source)))

    def simplest(self, polynomial: Polynomial) -> Polynomial:
        """With each atom replaced by simpler ones, as far as the result stays short."""
        values = {atom: value for atom in polynomial.atoms if (value := self.value(atom)) is not None}
        simpler = substituted(polynomial, values) if values else None
        return polynomial if simpler is None else self.simplest(simpler)


class Likelihood:
    """The product of exp(`log_constant`), of each component raised to its count, of the groups, the copies and the
    measured rows."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms
        self.counts: dict[str, np.ndarray] = {}
        self.groups: dict[Hashable, CaseGroup] = {}
        self.copies: list[Copy] = []
        self.rows: list[MeasuredRows] = []
        self.log_constant = 0.0

    def observe(self, atom: Atom, count: float) -> None:
        """Multiply by `atom ** count`."""
        source, position = atom
        if isinstance(source, str):
            if source not in self.counts:
                self.counts[source] = np.zeros(len(self.atoms.network.parameters[source].components))
            self.counts[source][position] += count
        elif (value := self.atoms.value(atom)) is not None:
            self.multiply(value, count)
        elif isinstance(source[0], Named) and source[0].at is not None:
            self.rows.append(MeasuredRows(*source, position, {}, np.array([count], float)))
        else:
            self._keep(Polynomial.of([([(atom, 1)], 0.0)]), count)

    def measure(self, rows: MeasuredRows) -> None:
        """Multiply by these rows. Binomial rows are counted as Bernoulli trials, if their chance is a polynomial."""
        if trials := rows.trials():
            outcomes = [((trials.row, rows.child), state) for state in (0, 1)]
            if all(self.atoms.value(outcome) is not None for outcome in outcomes):
                self.log_constant += trials.log_ways
                for outcome, count in zip(outcomes, trials.counts, strict=True):
                    if count:
                        self.observe(outcome, count)
                return
        self.rows.append(rows)

    def multiply(self, polynomial: Polynomial, count: float) -> None:
        """Multiply by `polynomial ** count`. What all its terms share is counted, and costs nothing."""
        if not len(polynomial):
            self.log_constant = -np.inf
            return
        common, peak = polynomial.powers.min(axis=0), float(polynomial.logs.max())
        self.log_constant += count * peak
        for place in np.flatnonzero(common).tolist():
            self.observe(polynomial.atoms[place], count * int(common[place]))
        if len(polynomial) == 1:
            return
        powers = polynomial.powers - common
        varied = np.flatnonzero(powers.any(axis=0)).tolist()
        rest = Polynomial(
            tuple(polynomial.atoms[p] for p in varied), powers[:, varied], polynomial.logs - peak
        )
        if (simpler := self.atoms.simplest(rest)) is rest:
            self._keep(rest, count)
        else:
            self.multiply(simpler, count)

    def parameters(self) -> set[str]:
        """Those that the groups, copies and rows depend on."""
        sources = {source for group in self.groups.values() for source, _ in group.polynomial.atoms}
        sources.update((rows.row, rows.child) for rows in self.rows)
        for table in {table for copy in self.copies for table in copy.tables if table}:
            sources.update(self.atoms.of(row, table.child)[0][0] for row in table.uncertain.values())
        return {name for source in sources for name in self.atoms.parameters(source)}

    def _keep(self, polynomial: Polynomial, count: float) -> None:
        old = self.groups.get(polynomial.key, CaseGroup(polynomial, 0))
        self.groups[polynomial.key] = CaseGroup(old.polynomial, old.cases + count)
