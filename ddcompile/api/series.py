"""A posterior over the steps of an open loop."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from ddcompile.api.posterior import Evidence, Posterior
from ddcompile.backends.base import Names
from ddcompile.backends.unrolled import UnrolledAnswers
from ddcompile.formats.files import FilePath
from ddcompile.render.parts import DEPTH
from ddcompile.render.sheets import Section, Tabular
from ddcompile.render.style import counted
from ddcompile.sequences.evidence import SeriesEvidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ddcompile.render.picture import Picture


class SeriesPosterior(Posterior):
    """Its variables are the steps of the evidence. A step past them, when it is named, is a forecast."""

    __slots__ = ()
    answers: UnrolledAnswers

    @property
    def steps(self) -> int:
        """How many steps the evidence has."""
        return self.answers.evidence.length

    def given(self, evidence: Evidence = None) -> Posterior:
        answers = self.answers
        both = SeriesEvidence(answers.columns, evidence, answers.evidence)
        return SeriesPosterior(answers.backend.given(both), self._backend)

    def plot(self, name: str, axes: Axes | None = None) -> Axes:
        """Draw a series with Matplotlib: its states' probabilities stacked, or its mean within a band."""
        from ddcompile.render.plots import plot_series

        columns = self.answers.columns
        variable = columns.flat.variables[columns.series(name)]
        return plot_series(variable.name, columns.loop.first, self.series(name), variable.states, axes)

    def render(
        self,
        path: FilePath | None = None,
        around: Names | None = None,
        depth: int = DEPTH,
        expanded: bool = False,
    ) -> Picture:
        """The unrolled network. See `Posterior.render`."""
        return Posterior(self.answers.closed("render"), self._backend).render(path, around, depth, expanded)

    @property
    def summary(self) -> list[str]:
        from ddcompile.render.text import evidence_lines

        evidence, columns = self.answers.evidence, self.answers.columns
        findings: dict[str, Any] = {
            name: f"({counted(self.steps, 'step')})" if columns.looped(name) else evidence.cells(name)[0]
            for name, states in evidence.states.items()
            if states.max() >= 0 or name in evidence.likelihoods
        }
        measured = (findings.keys() & evidence.values.keys()) - columns.inputs
        real = any(not columns.flat.variables[name].whole for name in measured)
        lines = evidence_lines(findings | evidence.tests, self.log_evidence, self.exact, real)
        if not self.steps:
            lines.append("There are no steps: give a series as evidence, or ask about one step.")
        return [*lines, *self.answers.remarks()]

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import MOST_ITEMS, marginal_sections

        evidence, columns, marginals = self.answers.evidence, self.answers.columns, self.marginals()
        given = {name for name, states in evidence.states.items() if states.min() >= 0}

        def hidden(name: str) -> bool:
            column, position = columns.place(name)
            return column not in evidence.states or evidence.states[column][position or 0] < 0

        names = filter(hidden, marginals) if not given.issuperset(self._backend.variables) else ()
        shown = list(itertools.islice(names, MOST_ITEMS + 1))
        rest = ["and later steps, which series(name) gives"] * (len(shown) > MOST_ITEMS)
        sections = marginal_sections({name: marginals[name] for name in shown[:MOST_ITEMS]})
        return [*self.summary, *sections, *rest, *self._parameter_sections()]

    _repr_html_ = Tabular._repr_html_

    def __repr__(self) -> str:
        return f"<Posterior of {self.answers.network.name!r}: {counted(self.steps, 'step')}>"
