"""Lowering expressions over continuous parameters: formulas onto sticks, and comparisons onto level sets.

Each stick is a variable of the factor graph whose size is still open.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ddcompile.lowering.graph import Lowering
from ddcompile.lowering.query import Query
from ddcompile.lowering.terms import ExpressionLowering, Term
from ddcompile.model import densities
from ddcompile.model.expressions import (
    COMPARISONS,
    ONE,
    Component,
    Expression,
    Number,
    Operation,
    can_be_undefined,
    map_operands,
    minus,
    operation,
    walk,
)
from ddcompile.model.linear import Linear, as_expression, linear, product, summed
from ddcompile.model.network import Network
from ddcompile.model.statements import FormulaRow, Named
from ddcompile.parameters import level_sets
from ddcompile.parameters.comparisons import NormalForm
from ddcompile.parameters.density_bounds import LogDensity
from ddcompile.parameters.formulas import GridEntry, Symbols
from ddcompile.parameters.level_sets import Level, LevelSet
from ddcompile.parameters.polynomials import Atom
from ddcompile.parameters.reals import RealAxis, Support, real_axes
from ddcompile.parameters.sticks import Stick, break_up, logit, proportion, wanted_sets


class BetaPrior(NamedTuple):
    """A stick's beta, and whose it is."""

    parameter: str
    hits: float
    misses: float


class GridLowering:
    """It is filled in while a network is lowered through its `terms`, and only read after that.

    `gridded` has the pseudo-counts of the parameters to integrate over, which are none for a real one, and `chains`
    the components of those that are discrete or have a `resolution`. `expressions` are all that may be lowered,
    and `network` is the one that the atoms belong to.
    """

    def __init__(
        self,
        lowering: Lowering,
        network: Network,
        gridded: Mapping[str, Sequence[float]],
        chains: Mapping[str, Sequence[Term]],
        normal: NormalForm,
        expressions: Sequence[Expression],
        query: Query,
    ) -> None:
        self.graph, self.network = lowering.graph, network
        self.chains, self.normal = chains, normal
        self.terms = ExpressionLowering(
            self.graph, lowering.network, lowering.numbers, self._special, normal.of
        )
        self.symbols = Symbols({}, {}, {}, set())
        self.priors: dict[int, BetaPrior | RealAxis] = {}
        self.level_sets: dict[Expression, LevelSet] = {}
        self.roots: dict[int, list[float]] = defaultdict(list)
        self.measured = False  # whether some entry is a density
        self._leaves: dict[Expression, Component] = {}

        expressions = list(map(normal.of, expressions))
        self._levels: dict[Expression, set[Level]] = defaultdict(set)
        for part in (part for expression in expressions for part in walk(expression)):
            if isinstance(part, Operation) and normal.is_comparison(part):
                self._levels[part.operands[0]].add(self._level(part))
        sets = (
            wanted_sets(self.network, expressions, query) if any(len(c) > 2 for c in gridded.values()) else {}
        )
        self.supports = {name: Support.within(*normal.ranges[name]) for name in gridded if not gridded[name]}
        reals = {}
        if self.supports:
            every = network.parameters.values()
            unbounded = (each.name for each in every if not each.simplex and each.domain is None)
            reals = real_axes(network.parameters, {n: Support.within(*normal.ranges[n]) for n in unbounded})
        self.trees = {
            name: self._break_up(name, counts, sets.get(name, [])) if counts else self._add_real(reals[name])
            for name, counts in gridded.items()
        }
        self.symbols.proportions.update((logit(axis).name, (axis, 0)) for axis in self.priors)

    def _add_real(self, real: RealAxis) -> Stick:
        """One with two ends is a uniform stick, stretched."""
        axis = self.graph.variable(real.parameter, 1)
        self.priors[axis] = BetaPrior(real.parameter, 1, 1) if real.support.bounded else real
        self.symbols.proportions[proportion(axis, 0).name] = axis, 0
        if not real.support.bounded:
            self.symbols.reals.add(axis)
        return Stick(axis, ((0,), ()), (None, None))

    def _break_up(self, name: str, pseudo_counts: Sequence[float], sets: list[frozenset[int]]) -> Stick:
        label = self.network.parameters[name].components[0] if len(pseudo_counts) == 2 else None
        tree = break_up(
            tuple(range(len(pseudo_counts))),
            sets,
            lambda: self.graph.variable(label, 1) if label else self.graph.auxiliary(name, 1),
        )
        assert tree is not None
        for axis, members, _ in tree.walk():
            self.priors[axis] = BetaPrior(
                name, *(math.fsum(pseudo_counts[m] for m in side) for side in members)
            )
            self.symbols.proportions.update((proportion(axis, side).name, (axis, side)) for side in (0, 1))
        return tree

    def _special(self, expression: Expression) -> Term | None:
        if isinstance(expression, Component):
            parameter, position = self.network.components[expression.name]
            return self.chains[parameter][position]
        if not (isinstance(expression, Operation) and self.normal.is_comparison(expression)):
            return None
        level_set = self._level_set(expression.operands[0])
        passes = 1.0 * (
            np.arange(len(level_set.levels) + 1) <= level_set.levels.index(self._level(expression))
        )
        return Term((level_set.variable,), np.append(passes, [np.nan] * level_set.partial))

    def _level(self, test: Operation) -> Level:
        """`<=` is `<` unless the two sides can tie, so that no state is left for the boundary alone."""
        function, threshold = test.operands
        assert isinstance(threshold, Number)
        return Level(Fraction(threshold.value), test.operator == "<=" and self.normal.can_tie(function))

    def _level_set(self, expression: Expression) -> LevelSet:
        if expression not in self.level_sets:
            levels = tuple(sorted(self._levels[expression]))
            positive, negative = self._signed_parts(
                linear(expression), not any(level.threshold for level in levels)
            )
            partial = can_be_undefined(expression)
            variable = self.graph.auxiliary("a comparison", len(levels) + 1 + partial)
            self.level_sets[expression] = level_set = LevelSet(variable, positive, negative, levels, partial)
            axes = self.symbols.axes(positive, negative)
            if len(axes) == 1:
                name = self.priors[axes[0]].parameter
                self.roots[axes[0]] += level_sets.roots(level_set, self.symbols, self.graph.sizes, name)
        return self.level_sets[expression]

    def formula(self, expression: Expression) -> Expression:
        """The expression over proportions and leaves."""
        return self._formula(self.normal.of(expression))

    def _formula(self, expression: Expression) -> Expression:
        """The same for one that is in normal form."""
        if isinstance(expression, Number):
            return Number(float(expression.value))
        if not self.normal.varies(expression):
            if expression not in self._leaves:
                term = self.terms.lowered(expression, "a formula")
                self._leaves[expression] = leaf = Component(f"leaf {len(self._leaves)}")
                self.symbols.leaves[leaf.name] = term
            return self._leaves[expression]
        form = linear(expression)
        if list(form.values()) == [1] and isinstance(inner := next(iter(form)), Operation):
            return map_operands(inner, self._formula)
        positive, negative = self._signed_parts(form)
        return (
            positive if negative == Number(0.0) else Operation("+", (positive, Operation("neg", (negative,))))
        )

    def _signed_parts(self, form: Linear, any_scale: bool = False) -> tuple[Expression, Expression]:
        """A sum as its positive and its negative part. With `any_scale`, a factor common to both may be left out."""
        sides: tuple[list[Expression], list[Expression]] = [], []
        weights: dict[str, dict[int, Fraction]] = defaultdict(dict)
        discrete: Linear = {}
        constant = form.get(ONE, Fraction(0))
        for term, coefficient in form.items():
            if not self.normal.varies(term):
                discrete |= {} if term == ONE else {term: coefficient}
            elif isinstance(term, Component) and term.name in self.supports:
                rising = proportion(self.trees[term.name].axis, 0)
                value = self.supports[term.name].formula(Operation("log", (rising,)), rising)
                sides[coefficient < 0].append(product([Number(float(abs(coefficient))), value]))
            elif isinstance(term, Component):
                parameter, position = self.network.components[term.name]
                weights[parameter][position] = coefficient
            else:
                sides[coefficient < 0].append(product([Number(float(abs(coefficient))), self._formula(term)]))
        for parameter, given in weights.items():
            tree = self.trees[parameter]
            if any_scale and len(given) == len(form) > 1:
                tree = tree.enclosing(set(given))
            # The components add to one, so 1 - p is a proportion too, and loses nothing to cancellation.
            if 0 < (lift := -min(given.values())) <= constant:
                constant -= lift
                given = {
                    position: given.get(position, 0) + lift for side in tree.members for position in side
                }
            for side, sign in zip(sides, (1, -1), strict=True):
                if chosen := {
                    position: sign * weight for position, weight in given.items() if sign * weight > 0
                }:
                    side.append(tree.weighted_sum(chosen))
        if constant:
            sides[constant < 0].append(Number(float(abs(constant))))
        for side, sign in zip(sides, (1, -1), strict=True):
            if chosen_terms := {
                term: sign * weight for term, weight in discrete.items() if sign * weight > 0
            }:
                side.append(self._formula(as_expression(chosen_terms)))
        return summed(sides[0]), summed(sides[1])

    def entry(self, atom: Atom) -> GridEntry:
        source, position = atom
        if isinstance(source, str):
            if source in self.trees:
                return GridEntry(
                    (product([proportion(*step) for step in self.trees[source].path(position)]),)
                )
            return self.leaf(atom, self.chains[source][position])
        row, child = source
        if isinstance(row, FormulaRow):
            return GridEntry((self.formula(row.entries[position]),))
        if row.at is not None:
            self.measured = True
            return GridEntry(self.log_entry(row, position, Number(row.at)), density=True)
        arguments = tuple(self.formula(argument) for argument in row.arguments)
        first = GridEntry(arguments, row, self.network.variables[child])
        self.symbols.states.setdefault(first, set()).add(position)
        return first._replace(state=position)

    def leaf(self, key: object, term: Term) -> GridEntry:
        self.symbols.leaves[name := f"component {key}"] = term
        return GridEntry((Component(name),))

    def in_logits(self, expression: Expression) -> Expression:
        """The expression over the grids' logits, leaves and measurements, as densities are."""
        if isinstance(expression, Component):
            return self.component_in_logits(*self.network.components[expression.name])
        if not isinstance(expression, Operation):
            return expression
        if expression.operator in COMPARISONS and any(map(self.normal.varies, expression.operands)):
            return self.formula(expression)
        return map_operands(expression, self.in_logits)

    def component_in_logits(self, name: str, position: int) -> Expression:
        if name in self.chains:
            return self.leaf((name, position), self.chains[name][position]).expressions[0]
        if name in self.supports:
            return self.supports[name].of_logit(logit(self.trees[name].axis))
        odds = (minus(logit(axis)) if side else logit(axis) for axis, side in self.trees[name].path(position))
        return product([operation("logistic", each) for each in odds])

    def log_entry(
        self, row: FormulaRow | Named, state: int, measurement: Expression | None = None
    ) -> LogDensity:
        """Of a formula's entry, or of a named distribution at a measurement."""
        if isinstance(row, FormulaRow):
            return LogDensity.plain(densities.log_of(self.in_logits(row.entries[state])))
        assert measurement is not None
        inside = list(map(self.in_logits, densities.within_support(row, measurement)))
        return LogDensity.named(
            row.distribution, list(map(self.in_logits, row.arguments)), measurement, inside
        )
