"""Checks on loading that each formula is a distribution, at the probes that the constraints allow.

This is testing, and no proof. A fault that it reports is real, and comes with the values that show it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ddcompile.errors import Location, ModelError
from ddcompile.families.named import ARGUMENTS, valid
from ddcompile.language.algebra import blame
from ddcompile.language.names import Names, describe
from ddcompile.language.probes import POINTS, Probe, moderate, range_of, settings, spread
from ddcompile.language.refuting import refuted
from ddcompile.model.densities import within_support
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    Operation,
    Value,
    can_be_undefined,
    components_of,
    evaluate,
    parts,
    uncompared_components,
    variables_of,
    walk,
)
from ddcompile.model.network import reachable
from ddcompile.model.priors import general_priors, ranges
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import Constraint, FormulaRow, Named, Parameter

_TOLERANCE = 1e-8  # by which a probability may leave [0, 1], or a row miss a sum of one
_HALVINGS = 20  # They come within a millionth of a constraint's edge, as the probes do of a range's.
_KEPT_PROBES = 4  # of up to 8 MiB each


class FormulaChecker:
    """A *group* is a connected component of the parameters that constraints join, named by one of them."""

    def __init__(self, names: Names, constraints: Sequence[Constraint]) -> None:
        self.names = names
        self._members: dict[str, list[str]] = {}
        for constraint in constraints:
            self.check_comparisons(constraint.expression)
            groups = [
                self._members.setdefault(name, [name]) for name in self._parameters(constraint.expression)
            ]
            largest = max(groups, key=len)
            for group in groups:
                if self._members[group[0]] is not largest:
                    largest += group
                    self._members.update(dict.fromkeys(group, largest))
        self._constraints: dict[str, list[Constraint]] = {}
        for constraint in constraints:
            self._constraints.setdefault(self._groups(constraint.expression)[0], []).append(constraint)
        self._passed: set[Hashable] = set()
        self._probes: dict[Hashable, tuple[tuple[str, ...], Probe]] = {}

    @functools.cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        """Of the parameters that are not probabilities, each after those that its prior uses."""
        return ranges(self.names.parameters)

    @functools.cached_property
    def _order(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._ranges)}

    @functools.cached_property
    def _bounds(self) -> set[str]:
        """The parameters that the range of another depends on."""
        return {bound for name in self._ranges for bound in self._bounding(name)}

    def check_priors(self) -> None:
        for parameter in general_priors(self.names.parameters):
            assert parameter.prior is not None
            self.check_row(parameter.prior, parameter.where, density=True)

    def check_constraints(self) -> None:
        for group, constraints in self._constraints.items():
            if len(next(iter(self._probe((group,)).values()))):
                continue
            parameters = self._in_groups((group,))
            for alone in constraints if 1 < len(constraints) <= 20 else ():
                if refuted([alone.expression], parameters, self._ranges):
                    raise ModelError("no value of the parameters satisfies this constraint", alone.where)
            if refuted([constraint.expression for constraint in constraints], parameters, self._ranges):
                others = " together with the earlier ones" if len(constraints) > 1 else ""
                raise ModelError(
                    f"no value of the parameters satisfies this constraint{others}", constraints[-1].where
                )

    def check_comparisons(self, *expressions: Expression) -> None:
        for part in itertools.chain.from_iterable(map(walk, expressions)):
            if isinstance(part, Operation) and part.operator in ("==", "!="):
                for component in itertools.chain.from_iterable(map(uncompared_components, part.operands)):
                    if self._owner(component).continuous:
                        raise ModelError(
                            f"{component} is continuous, so {part.operator} says nothing about it; "
                            "use one shared parameter for two that are equal, or an inequality",
                            part.where,
                        )

    def check_definition(self, expression: Expression) -> None:
        """Looks for an undefined value, with a state of each variable drawn for each point."""
        self.check_comparisons(expression)
        if components_of(expression) and can_be_undefined(expression):
            probe, variables = dict(self._probe(self._groups(expression))), self.names.variables
            random, count = np.random.default_rng(0), len(next(iter(probe.values())))
            for name in variables_of(expression):
                probe[name] = random.integers(len(variables[name].states), size=count)
            undefined = np.isnan(evaluate(expression, variables, probe))
            for point in np.flatnonzero(undefined & self._judged([expression], probe))[:1]:
                raise blame(expression, variables, {name: row[point] for name, row in probe.items()}, "")

    def check_row(self, row: FormulaRow | Named, where: Location | None, density: bool = False) -> None:
        """A row that reads measurements is checked against the data, unless no measurement could suit it."""
        expressions = expressions_of(row)
        slots: dict[str, int] = {}
        shape = (
            isinstance(row, Named) and row.distribution,
            density,
            *[self._shape(e, slots) for e in expressions],
        )
        if shape in self._passed:
            return
        self._passed.add(shape)
        self.check_comparisons(*expressions)
        # Only a parameter with an open range can overpower any measurement.
        closed = [bool(variables_of(each)) and not self._unbounded([each]) for each in expressions]
        if any(closed):
            if isinstance(row, FormulaRow) or row.distribution == "uniform":
                return
            arguments = (
                Number(1.0) if skip else each for each, skip in zip(expressions, closed, strict=True)
            )
            row = Named(row.distribution, tuple(arguments))
        expressions = expressions_of(row)
        measured = [self.names.variables[name] for name in variables_of(*expressions)]
        faults = []
        for setting in settings(measured, expressions) if measured else [{}]:
            try:
                return self._check_row_at(row, setting, where, density)
            except ModelError as fault:
                faults.append(fault)
        raise faults[0]

    def _shape(self, expression: Expression, slots: dict[str, int]) -> Hashable:
        """Equal for formulas that differ only in names, such as those of many groups."""
        match expression:
            case Operation(operator, operands):
                return operator, *[self._shape(operand, slots) for operand in operands]
            case Value(name):
                return slots.setdefault(name, len(slots)), self.names.variables[name].whole
            case Component(name):
                owner, position = self.names.components[name]
                return slots.setdefault(owner, len(slots)), position, self._kind(owner)
        return expression

    def _kind(self, name: str) -> Hashable:
        """Equal for parameters that are probed alike."""
        parameter = self.names.parameters[name]
        if name in self._members or parameter.domain or self._bounding(name) or name in self._bounds:
            return name
        return (
            len(parameter.components),
            parameter.components[-1] is None,
            parameter.resolution,
            self._ranges.get(name),
        )

    def _check_row_at(
        self, row: FormulaRow | Named, setting: Probe, where: Location | None, density: bool
    ) -> None:
        if isinstance(row, FormulaRow):
            values, probe = self.check_probabilities(row.entries, "an entry of this row", where, setting)
            sums = values.sum(axis=0)
            for point in np.flatnonzero(np.abs(sums - 1) > _TOLERANCE)[-1:]:
                raise ModelError(
                    f"this row sums to {sums[point]:.10g}, not 1,{_when(row.entries, probe, point)}", where
                )
            return
        values, probe = self._evaluate(row.arguments, setting)
        if row.distribution == "dirichlet":
            for entry, point in np.argwhere(values <= 0)[:1]:
                when = _when([row.arguments[entry]], probe, point)
                raise ModelError(
                    f"a pseudo-count must be positive, not {values[entry, point]:.4g}{when}", where
                )
            return
        invalid = ~valid(row.distribution, list(values))
        if density and row.distribution == "normal" and row.arguments[1] != Number(0.0):
            invalid |= values[1] == 0
        for point in np.flatnonzero(invalid)[:1]:
            shown = describe(ARGUMENTS[row.distribution], [f"{value:.4g}" for value in values[:, point]])
            when = _when(row.arguments, probe, point)
            raise ModelError(
                f"{row.distribution} cannot take {shown}{when}{self._advice(row.arguments)}", where
            )

    def check_probabilities(
        self,
        expressions: Sequence[Expression],
        what: str,
        where: Location | None,
        setting: Probe | None = None,
    ) -> tuple[np.ndarray, Probe]:
        values, probe = self._evaluate(expressions, setting or {})
        for entry, point in np.argwhere(np.abs(values - 0.5) > 0.5 + _TOLERANCE)[:1]:
            when, advice = _when([expressions[entry]], probe, point), self._advice([expressions[entry]])
            message = f"{what} is {values[entry, point]:.7g}{when}, which is outside [0, 1]{advice}"
            raise ModelError(message, where)
        return values, probe

    def _advice(self, expressions: Sequence[Expression]) -> str:
        general = any(name in self._ranges for name in components_of(*expressions))
        return (
            "; narrow the prior, or use exp(...) for a positive number and logistic(...) for a probability"
            * general
        )

    def _evaluate(self, expressions: Sequence[Expression], setting: Probe) -> tuple[np.ndarray, Probe]:
        """Axes: expression, point."""
        self.check_comparisons(*expressions)
        groups = self._groups(*expressions)
        probe = self._probe(groups, edges=True) if groups else {}
        if setting or self._unbounded(expressions):
            probe = dict(
                zip([*probe, *setting], np.broadcast_arrays(*probe.values(), *setting.values()), strict=True)
            )
            if not (judged := self._judged(expressions, probe)).all():
                probe = {name: values[np.broadcast_to(judged, len(values))] for name, values in probe.items()}
        values = np.stack(np.broadcast_arrays(*(np.atleast_1d(evaluate(e, {}, probe)) for e in expressions)))
        for entry, point in np.argwhere(np.isnan(values))[:1]:
            raise _undefined(expressions[entry], probe, point)
        return values, probe

    def _unbounded(self, expressions: Sequence[Expression]) -> bool:
        ends = (self._ranges.get(name, ()) for name in components_of(*expressions))
        return any(map(math.isinf, itertools.chain.from_iterable(ends)))

    def _judged(self, expressions: Sequence[Expression], probe: Probe) -> np.ndarray:
        """The points at which a fault would be the formula's own. A real parameter may take it past any float."""
        general = any(name in self._ranges for name in components_of(*expressions))
        return moderate(expressions, self.names.variables, probe) if general else np.ones(1, bool)

    def _owner(self, component: str) -> Parameter:
        return self.names.parameters[self.names.components[component][0]]

    def _bounding(self, name: str) -> list[str]:
        """The parameters that this one's range depends on."""
        prior = self.names.parameters[name].prior
        uniform = isinstance(prior, Named) and prior.distribution == "uniform"
        return self._parameters(*filter(None, range_of(self.names.parameters[name]))) if uniform else []

    def _parameters(self, *expressions: Expression) -> list[str]:
        return list(dict.fromkeys(self.names.components[name][0] for name in components_of(*expressions)))

    def _groups(self, *expressions: Expression) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(self._members.get(name, [name])[0] for name in self._parameters(*expressions))
        )

    def _in_groups(self, groups: Iterable[str]) -> list[Parameter]:
        return [self.names.parameters[name] for group in groups for name in self._members.get(group, [group])]

    def _bounding_groups(self, group: str) -> list[str]:
        names = (name for member in self._in_groups([group]) for name in self._bounding(member.name))
        return [self._members.get(name, [name])[0] for name in names]

    def _probe(self, groups: tuple[str, ...], edges: bool = False) -> Probe:
        """A recent probe serves again, under other names, for groups of the same kinds."""
        key = edges, *map(self._kind, groups)
        first, probe = (
            self._probes.pop(key) if key in self._probes else (groups, self._make_probe(groups, edges))
        )
        self._probes = dict([*self._probes.items(), (key, (first, probe))][-_KEPT_PROBES:])
        components = (
            [c for name in each for c in self.names.parameters[name].components] for each in (first, groups)
        )
        renamed = dict(zip(*components, strict=True))
        return {renamed.get(name) or name: values for name, values in probe.items()}

    def _make_probe(self, wanted: tuple[str, ...], edges: bool) -> Probe:
        groups = [*wanted, *sorted(reachable(wanted, self._bounding_groups).difference(wanted))]
        parameters = self._in_groups(groups)
        bounded = [each for each in parameters if self._bounding(each.name)]
        if bounded:
            parameters.sort(key=lambda each: self._order.get(each.name, -1))
        probe = spread(parameters)
        constraints = [constraint for group in groups for constraint in self._constraints.get(group, ())]
        if not constraints:
            return probe
        count = len(next(iter(probe.values())))
        if edges:
            tests = [test for constraint in constraints for test in parts(constraint.expression, "and")]
            probes = [probe, *(self._edge(test, probe, POINTS // 8 // len(tests) + 1) for test in tests)]
            probe = {component: np.concatenate([each[component] for each in probes]) for component in probe}
        verdicts = np.array([evaluate(constraint.expression, {}, probe) for constraint in constraints])
        kept = (verdicts != 0).all(axis=0)
        for each in bounded:
            assert isinstance(each.prior, Named)
            for test in within_support(each.prior, Component(each.name)):
                kept &= evaluate(test, {}, probe) > 0
        undefined_at = np.isnan(verdicts) & kept
        judged = self._judged([constraint.expression for constraint in constraints], probe)
        # Undefined on a line such as a = b is harmless to a continuous prior; undefined over an area is not.
        for constraint, points in zip(constraints, (undefined_at & judged)[:, :count], strict=True):
            if points.mean() > 0.2:
                raise _undefined(constraint.expression, probe, int(np.flatnonzero(points)[-1]))
        kept &= ~undefined_at.any(axis=0)
        return {component: values[kept] for component, values in probe.items()}

    def _edge(self, test: Expression, probe: Probe, most: int) -> Probe:
        """Points that only just pass a test, by bisection. A formula that relies on the test would fail there."""
        parameters = [self.names.parameters[name] for name in self._parameters(test)]
        passes = evaluate(test, {}, probe) > 0
        inside, outside = np.flatnonzero(passes), np.flatnonzero(~passes)
        continuous = all(parameter.continuous for parameter in parameters)
        count = min(most, len(inside), len(outside)) if continuous else 0
        moved = [component for parameter in parameters for component in parameter.named_components]
        good, bad = (np.array([probe[name][side[:count]] for name in moved]) for side in (inside, outside))
        for _ in range(_HALVINGS if count else 0):
            middle = (good + bad) / 2
            passes = evaluate(test, {}, dict(zip(moved, middle, strict=True))) > 0
            good, bad = np.where(passes, middle, good), np.where(passes, bad, middle)
        starts = {name: values[inside[:count]] for name, values in probe.items()}
        return starts | dict(zip(moved, good, strict=True))


def _when(expressions: Sequence[Expression], probe: Probe, point: int) -> str:
    components = (*components_of(*expressions), *variables_of(*expressions))
    shown = describe(components, [f"{probe[name][point]:.6g}" for name in components])
    return f" when {shown}" if components else ""


def _undefined(expression: Expression, probe: Probe, point: int) -> ModelError:
    given = {name: values[point] for name, values in probe.items()}
    return blame(expression, {}, given, _when([expression], probe, point))
