"""The hidden normal variables that stay within one step. Each group becomes a likelihood of its discrete parents."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ddcompile.gaussian import mixtures
from ddcompile.inference.predictive import MixtureTerms, Predictive
from ddcompile.inference.row_groups import RowMixtures
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.model.groups import NormalGroup
from ddcompile.model.unrolling import shift
from ddcompile.sequences.template import Family, Template


class StepGroups(RowMixtures):
    """Of one phase, where some steps give the `observed` columns and all give the `complete` ones.

    A real parent at an earlier step counts as given, since a finding that lacks one is refused.
    """

    def __init__(
        self,
        template: Template,
        phase: int,
        observed: Collection[str],
        complete: frozenset[str],
        draws: Draws | None = None,
    ) -> None:
        self.template = template
        self.phase = phase
        self._families = {family.name: family for family in template.families[phase]}
        core = template.core
        hiding = not template.integrable <= complete
        open_names = {name for name in self._families if hiding}
        seen = [name for name in open_names if self._families[name].child.column in observed]
        given = [name for (column, _), name in template.names.items() if column in complete | template.inputs]
        super().__init__(core, draws, seen, [*given, *(core.normals.keys() - open_names)])

    def family(self, name: str) -> Family:
        """With all that its posterior depends on as its parents."""
        family = self._families[name]
        if self.plain(name):
            return family
        members = map(self._families.__getitem__, self.about([name]).members)
        keys = dict.fromkeys(key for member in members for key in (*member.parents, member.child))
        return family._replace(parents=tuple(key for key in keys if key != family.child))

    def filled(self, group: NormalGroup, rows: Rows) -> Rows:
        """No finding depends on a parent that is missing, so any value serves."""
        parents = {parent for name in group.members for parent in self.network.normals[name].linear}
        values = {name: np.nan_to_num(rows.values[name], nan=1.0) for name in parents - set(group.members)}
        return rows._replace(values={**rows.values, **values})

    def log_entries(self, carrier: str, rows: Rows) -> np.ndarray:
        """With axes (draw, state of the free parents, one entry, row)."""
        group = self.carriers[carrier]
        return self.log_likelihood(group, self.filled(group, rows))[:, :, None]

    def moments_of(self, name: str, rows: Rows) -> np.ndarray:
        """With a component's mean and variance as the entries."""
        group = self.about([name])
        return self.posterior_moments(group, [name], self.filled(group, rows))[name]

    def predictive(self, name: str, row: Rows, weights: np.ndarray, called: str, later: int) -> Predictive:
        """At a step so much `later` than this phase. The `weights` have axes (draw, state of the free parents)."""
        variables, rename = self.network.variables, shift(self.template.loop, later)
        group = self.about([name])
        if not self.uncertain(group):
            weights = weights.sum(axis=0, keepdims=True)
        kept = np.nonzero(weights > 0)
        means, variances = self.moments_of(name, row)[..., 0][kept].T
        free = [replace(variables[parent], name=rename(parent)) for parent in self.free(group)]
        states = np.unravel_index(kept[1], (1, *(parent.size for parent in free)))[1:]
        terms = MixtureTerms(
            "normal", (means, np.sqrt(variances)), weights[kept], dict(zip(free, states, strict=True))
        )
        return Predictive(replace(variables[name], name=called), [terms], self.draws is None)

    def drawn(self, group: NormalGroup, rows: Rows, random: np.random.Generator) -> dict[str, np.ndarray]:
        """The hidden members, for rows that give all the discrete parents."""
        states = {name: rows.column(name).clip(0) for name in group.discrete}
        values = self.filled(group, rows).values
        settings = mixtures.Settings(states, values, self.draws.values if self.draws else {})
        found = mixtures.draw(self.network, group, settings, rows.size, random)
        return {name: np.where(np.isnan(values[name]), each, values[name]) for name, each in found.items()}
