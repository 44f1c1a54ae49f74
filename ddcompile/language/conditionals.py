"""Tables and noisy-ORs of discrete variables, with the parameters that their rows declare or draw on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.formula_checks import FormulaChecker
from ddcompile.language.names import Names, Step, check_resolution
from ddcompile.language.noisy_or import resolve_noisy_or
from ddcompile.language.resolver import Resolver
from ddcompile.language.rows import WrittenPrior
from ddcompile.language.sharing import Sharing
from ddcompile.language.source import UNCERTAIN_ENTRIES
from ddcompile.language.tables import TableDraft, conditional_table
from ddcompile.model.expressions import Component, Expression, Number, Operation, components_of
from ddcompile.model.inline import InlineRows, inline_parameter
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import Draw, FormulaRow, Named, NoisyOr, Row, Table
from ddcompile.model.variables import Variable


class ConditionalBuilder:
    """Builds each variable's conditional; `finish` completes them once every parameter is known."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._sharing = Sharing(names)
        self._drafts: dict[object, TableDraft] = {}
        self._tables: list[tuple[Table, InlineRows | None]] = []
        self._noisy: list[NoisyOr] = []
        self._densities: set[Row | WrittenPrior] = set()

    def build(
        self, resolver: Resolver, statement: syntax.Distribution, name: str, at: int
    ) -> Table | NoisyOr:
        names = self.names
        child, parent_names = names.variables[name], names.parents[name]
        parents = [names.variables[parent] for parent in parent_names]
        content = statement.rows[0].content
        if statement.rows[0].keys is None and isinstance(content, syntax.Call) and content.name == "noisy_or":
            self._noisy.append(resolve_noisy_or(resolver, content, child, parents, at))
            return self._noisy[-1]
        key = self._sharing.key(statement, resolver.scope, [*parents, child])
        if (draft := self._drafts.get(key)) is None:
            draft = self._drafts[key] = conditional_table(resolver, child, parents, statement.rows, at)
            if child.measured:
                self._densities.update(row for row, _, _ in draft.uncertain)
        if not draft.uncertain:
            return Table(name, parent_names, draft.numbers, {}, names.source.locate(at))
        tied = names.loop is not None and any(isinstance(value, Step) for value in resolver.scope.values())
        if tied:
            *parents, child = _in_slice(names, [*parents, child])
        block = None if tied else self._block(draft, child, parents)
        covering: list[tuple[int, Row | WrittenPrior]] = []
        for row, start, configurations in draft.uncertain:
            if not (block and isinstance(row, WrittenPrior)):
                names.source.spend(UNCERTAIN_ENTRIES, len(configurations) * child.size, start)
                covering += ((configuration, row) for configuration in configurations.tolist())
        rows: dict[int, Row] = {}
        for configuration, row in sorted(covering, key=lambda pair: pair[0]):
            rows[configuration] = (
                self._inline(row, child, parents, configuration, tied)
                if isinstance(row, WrittenPrior)
                else row
            )
        table = Table(name, parent_names, draft.numbers, rows, names.source.locate(at))
        self._tables.append((table, block))
        return _with_rows(table, block, rows)

    def _block(self, draft: TableDraft, child: Variable, parents: Sequence[Variable]) -> InlineRows | None:
        """The table's inline priors as one array, unless one of them has a resolution or uses parameters."""
        priors = [(row, covered) for row, _, covered in draft.uncertain if isinstance(row, WrittenPrior)]
        if not priors or any(prior.resolution is not None or prior.formulas for prior, _ in priors):
            return None
        if draft.dirichlets is None:
            positions = np.concatenate([covered for _, covered in priors])
            order = positions.argsort(kind="stable")
            lines = [prior.sized(child.size)[0] for prior, _ in priors]
            if len(set(lines)) == 1:
                pseudo_counts = np.broadcast_to(lines[0], (len(positions), child.size))
            else:
                owners = np.repeat(np.arange(len(priors)), [len(covered) for _, covered in priors])
                pseudo_counts = np.array(lines)[owners[order]]
            draft.dirichlets = positions[order], pseudo_counts
        block = InlineRows(
            child, tuple(parents), *draft.dirichlets, self.names.source.locate(priors[0][0].at)
        )
        block.check_names()
        self.names.parameters.add(block)
        return block

    def _inline(
        self,
        prior: WrittenPrior,
        child: Variable,
        parents: Sequence[Variable],
        configuration: int,
        tied: bool,
    ) -> Draw:
        """All the steps of an open loop are `tied`: they draw on the one parameter."""
        pseudo_counts, dependent = prior.sized(child.size)
        where = self.names.source.locate(prior.at)
        parameter = inline_parameter(
            child, parents, configuration, pseudo_counts, prior.resolution, where, dependent
        )
        check_resolution(parameter)
        if not (tied and parameter.name in self.names.parameters):
            self.names.add_parameter(parameter, prior.at)
        return Draw(parameter.name, tuple(range(child.size)))

    def _formulas(self) -> list[tuple[FormulaRow | Named, int]]:
        drafts = self._drafts.values()
        return [
            (row, at)
            for draft in drafts
            for row, at, _ in draft.uncertain
            if isinstance(row, FormulaRow | Named)
        ]

    def _priors(self) -> list[tuple[FormulaRow | Named, int]]:
        return [(each.prior, 0) for each in self.names.parameters.listed.values() if each.prior is not None]

    def size_parameters(self) -> None:
        """Gives each `dirichlet(a)` that is never a whole row the length of a row that lists its parts."""
        names = self.names
        for row, at in [*self._formulas(), *self._priors()] if names.unsized else ():
            mentioned: dict[str, set[str]] = {}
            for component in components_of(*expressions_of(row)):
                stem, _, index = component.rpartition("[")
                mentioned.setdefault(stem, set()).add(index)
            for stem, indices in mentioned.items():
                complete = indices == {f"{number}]" for number in range(1, len(indices) + 1)}
                if stem in names.unsized and complete and len(indices) > 1:
                    names.fit(stem, len(indices), at)
        for name, parameter in names.parameters.listed.items():
            if name in names.unsized:
                message = f"no row tells how many components {name} has; give it one pseudo-count for each"
                raise ModelError(message, parameter.where)

    def finish(self, checker: FormulaChecker) -> list[Table]:
        """Checks every formula, and returns the tables whose rows turn out to be bare parameters."""
        draws: dict[Row, Draw | None] = {}
        for row, at in self._formulas():
            if row not in draws:
                draws[row] = _as_draw(row, self.names) if isinstance(row, FormulaRow) else None
                if draws[row] is None:
                    checker.check_row(row, self.names.source.locate(at), density=row in self._densities)
        checked: set[Expression] = set()
        for noisy in self._noisy:
            for strength in (*noisy.strengths, noisy.leak):
                if not isinstance(strength, Number) and strength not in checked:
                    checker.check_probabilities([strength], "a probability of this noisy_or", noisy.where)
                    checked.add(strength)
        if not any(draws.values()):
            return []
        return [
            _with_rows(table, block, {c: draws.get(row) or row for c, row in table.uncertain.items()})
            for table, block in self._tables
        ]

    def check_names(self) -> None:
        """Refuses a name that is declared, and is also that of an inline row or of one of its components."""
        names = self.names
        for name in (*names.variables, *names.parameters.listed, *names.components.listed, *names.macros):
            if found := names.parameters.locate(name) or names.parameters.locate(name, component=True):
                raise ModelError(f"{name} is already declared, as a {names.kind(name)}", found[0].where)


def _in_slice(names: Names, family: Sequence[Variable]) -> list[Variable]:
    """The parents and then the child, under the names that they have at every step, such as Weather[t-1]."""
    assert names.loop is not None
    places = [names.loop.parse(variable.name) for variable in family]
    now = places[-1][1] if places[-1] else 0
    return [
        replace(variable, name=place[0].back(now - place[1])) if place else variable
        for variable, place in zip(family, places, strict=True)
    ]


def _with_rows(table: Table, block: InlineRows | None, rows: Mapping[int, Row]) -> Table:
    return block.table(table.numbers, rows, table.where) if block else replace(table, uncertain=rows)


def _as_draw(row: FormulaRow, names: Names) -> Draw | None:
    """The row as a draw, if it is one parameter's components in some order, or `x` and `1 - x`."""
    owners = set()
    order = []
    for entry in row.entries:
        match entry:
            case Component(name):
                owner, position = names.components[name]
            case Operation("+", (Number(1.0), Operation("neg", (Component(name),)))) if len(row.entries) == 2:
                owner, position = names.components[name]
                position = 1 - position
            case _:
                return None
        owners.add(owner)
        order.append(position)
    parameter = names.parameters[owner]
    whole = len(owners) == 1 and parameter.simplex and sorted(order) == list(range(len(parameter.components)))
    return Draw(owner, tuple(order)) if whole else None
