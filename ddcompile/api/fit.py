"""What learning gives."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.api.assessment import Assessment
from ddcompile.api.fitting import learnt_from
from ddcompile.api.model import Model
from ddcompile.api.predictions import Predictions
from ddcompile.backends.fitted import FittedBackend
from ddcompile.errors import DataError, Error, EvidenceError, TooLargeError
from ddcompile.formats.files import FilePath, split_name
from ddcompile.inference.arguments import Seed, generator, whole_count
from ddcompile.inference.estimates import Estimate
from ddcompile.learning.em import PointEstimate
from ddcompile.learning.plug_in import network_at
from ddcompile.learning.result import BYTES_PER_DRAWN, Learnt, Result
from ddcompile.learning.saved import read_fit, write_fit
from ddcompile.model.cases import require_inputs
from ddcompile.render.parts import DEPTH, focus_on
from ddcompile.render.sheets import Section, Tabular
from ddcompile.render.style import counted
from ddcompile.tables import read_cases
from ddcompile.tables.grouping import appended
from ddcompile.tables.layout import IfPresent, keyed

if TYPE_CHECKING:
    from ddcompile.api.posterior import Evidence
    from ddcompile.api.solution import Solution
    from ddcompile.backends.base import Names
    from ddcompile.backends.deciding import Decider
    from ddcompile.explorer.widget import Explorer


class Fit(Predictions, Assessment, Tabular):
    """What `learn` found out about a model's parameters.

    `method` is the one that ran. `log_evidence` is ln P(the rows, in their order), or None unless the method is
    "exact". `notes` are printed with the fit, and `diagnostics` holds the method's own figures. `usage` has the
    `unused` columns and the `unobserved` variables.
    """

    def __init__(self, learnt: Learnt) -> None:
        self.usage = learnt.usage
        self._learnt = learnt
        self._result = result = learnt.result
        self._random = np.random.default_rng([learnt.seed, 1])
        self.cases = learnt.size
        self.method = result.method
        self.exact = result.exact
        self.converged = result.converged
        self.log_evidence = result.log_evidence
        self.notes = tuple(result.notes)
        self.diagnostics = result.diagnostics

    @cached_property
    def _estimates(self) -> Mapping[str, Estimate]:
        return self._result.by_name()

    def parameters(self) -> Mapping[str, Estimate]:
        """Each component's posterior, with `mean`, `std` and `interval`. EM's `mean` is the mode, and all it has."""
        return dict(self._estimates) if isinstance(self._estimates, dict) else self._estimates

    @cached_property
    def prior(self) -> Model:
        """The model that was learnt, with its priors."""
        return Model(self._result.space.declared)

    @cached_property
    def model(self) -> Model:
        """The network at the posterior means, with each discrete parameter in its most probable state.

        EM's means are given the expected counts. The uncertainty is lost, so `given` and `batch` predict better.
        """
        return Model(network_at(self._result.space, self._result.means()))

    @cached_property
    def mode(self) -> Model:
        """For EM, the network at the mode, in which a state that the data never shows may be impossible."""
        if not isinstance(self._result, PointEstimate):
            raise EvidenceError(
                "only EM finds the mode; learn with method='em', or take the means in fit.model"
            )
        return Model(network_at(self._result.space, self._result.mode))

    def solve(self, evidence: Mapping[str, Any] | None = None) -> Solution:
        """The best policies for a new case, whose expected utility averages over the posterior. See `Model.solve`."""
        from ddcompile.api.solution import Solution

        return Solution(self._decider, evidence)

    @cached_property
    def _decider(self) -> Decider:
        from ddcompile.backends.deciding import Decider

        return Decider(self.circuit.backend.source, partial(FittedBackend, self._learnt))

    def draws(self, n: int, seed: Seed = None) -> dict[str, np.ndarray]:
        """Joint draws of every component. A discrete parameter's are its states.

        Without a seed, each call goes on with the fit's own stream. A fit that sampled chooses among its stored draws,
        and warns if it has to repeat them.
        """
        space = self._result.space
        n = whole_count(n, "draws")
        if (needed := BYTES_PER_DRAWN * n * space.size) > space.memory:
            raise TooLargeError(
                f"{n:,} draws are too many", needed, space.memory, advice="Draw them in parts."
            )
        if (stored := self._result.stored) is not None and n > stored:
            warnings.warn(
                f"the fit stores {stored:,} draws, so these {n:,} repeat some; learn with draws={n} for more",
                stacklevel=2,
            )
        return self._result.named(self._result.draws(n, self._random if seed is None else generator(seed)))

    def update(self, table: Any, counts: str | None = None, *, seed: Seed = None) -> Fit:
        """A new fit to the earlier rows and these, with the same settings. The columns may differ.

        `counts` names a column of row counts. The default is the earlier one, if the table has it. So it is with a
        long table's columns of cases and steps, and the rows of a case that the fit has seen continue it.
        """
        earlier = self._learnt.kept_cases("update")
        settings = self._learnt.settings
        network = self._result.space.declared
        remembered = None if settings.counts is None else IfPresent(settings.counts)
        more = read_cases(keyed(table, earlier), network, remembered if counts is None else counts)
        require_inputs(network, more.columns, more.evidence_states, more.rows, more.file)
        if seed is None:
            seed = self._learnt.seed if settings.seed is None else settings.seed
        settings = replace(settings, counts=settings.counts if counts is None else counts)
        try:
            cases = appended(earlier, more, network)
            return Fit(learnt_from(network, cases, settings, generator(seed), self._learnt.device))
        except DataError as error:
            if error.row is None:
                raise
            if error.row > earlier.length:
                raise DataError(error.message, error.row - earlier.length, error.column, more.file) from None
            raise DataError(
                error.message, error.row, error.column, earlier.file or "the earlier rows"
            ) from None

    def save(self, path: FilePath) -> None:
        """Write a .ddf file for `load_fit`. It holds the data too, as its distinct rows."""
        if split_name(path)[1] != ".ddf":
            raise Error(
                f"cannot write {os.fspath(path)}: a fit's file name must end in .ddf; "
                "fit.model.save writes the network of means"
            )
        write_fit(self._learnt, path)

    def explore(
        self,
        evidence: Evidence = None,
        *,
        around: Names | None = None,
        depth: int = DEPTH,
        steps: int | None = None,
    ) -> Explorer:
        """A notebook widget for a new case, whose beliefs average over the posterior. See `Model.explore`."""
        from ddcompile.api.exploring import fit_subject, widget_for

        return widget_for(fit_subject(self), evidence, focus_on(around, depth), steps)

    @property
    def summary(self) -> list[str]:
        """The lines above the printed table: what ran, how far to trust it, and the notes."""
        kind = "a point estimate" if self.method == "em" else "approximate"
        trust = (
            ""
            if self.exact
            else f" ({kind}, not exact; {'converged' if self.converged else 'did NOT converge'})"
        )
        data = f"{self.cases:,.15g} case{'s' * (self.cases != 1)}" if self.cases else "no cases, so the prior"
        if self.cases and (cases := self._learnt.cases) and cases.steps:
            data += f", with {counted(int(cases.steps.starts[-1]), 'step')}"
        evidence = [] if self.log_evidence is None else [f"ln P(data) = {self.log_evidence:.8g}"]
        name = self._result.space.declared.name
        return [
            f"Fit of {name} to {data}. Method: {self.method}{trust}.",
            *evidence,
            *self.usage.lines(),
            *self.notes,
        ]

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import estimate_sections, first_few

        estimates, rest = first_few(self._estimates, "component")
        return [*self.summary, *estimate_sections(estimates), *rest]

    __repr__ = Tabular.__str__


def load_fit(path: FilePath, *, memory: float | None = None) -> Fit:
    """The fit that `Fit.save` wrote to a .ddf file. `memory` replaces the budget that it was learnt with."""
    saved, result = read_fit(path, memory)

    def refitted(method: str) -> Result:
        settings = replace(saved.settings, method=method)
        return learnt_from(saved.network, saved.cases, settings, generator(saved.seed)).result

    if result is None:
        # An exact posterior that needs a circuit is not stored. The method that was asked for takes the very same
        # steps, though with less memory "auto" may sample.
        result = refitted(saved.settings.method)
        result = result if result.exact else refitted("exact")
    return Fit(saved.learnt(result))
