"""A circuit under evidence, and the questions that it answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Answers, Backend, Event, Names
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError
from ddcompile.formats.files import FilePath
from ddcompile.inference.arguments import as_list
from ddcompile.render.parts import DEPTH, MOST_DRAWN_UNASKED, focus_on
from ddcompile.render.sheets import Section, Tabular, as_html

if TYPE_CHECKING:
    import pandas as pd

    from ddcompile.api.rankings import Ranking, Sensitivities
    from ddcompile.inference.estimates import Estimate
    from ddcompile.inference.results import Explanation
    from ddcompile.render.picture import Picture

Evidence = Mapping[str, Any] | str | None


def _refuse_states(call: str, names: Names | None) -> None:
    """Evidence or an event, where names belong, would pass for a list of its keys and lose its states."""
    if isinstance(names, Mapping) and any(map(np.isscalar, names.values())):
        raise EvidenceError(
            f"{call} takes names, such as {list(names)[:3]!r}, and no states; evidence goes to given({{...}})"
        )


def answers_for(backend: Backend, findings: Evidence) -> Answers:
    try:
        return _answers(backend, findings)
    except ImpossibleEvidenceError as error:
        from ddcompile.inference.conflicts import blame

        blame(error, backend.flat, partial(_answers, backend), findings, backend.source.observed)
        raise


def _answers(backend: Backend, findings: Evidence) -> Answers:
    """No back end takes tests, so the usual evidence never pays for looking for them."""
    try:
        return backend.given(findings)  # type: ignore[arg-type]
    except EvidenceError:
        from ddcompile.model.findings import split_tests

        others, tests = split_tests(backend.network, findings)
        if not tests:
            raise
    from ddcompile.backends.censored import given_tests

    return given_tests(backend, others, tests)


class Posterior(Tabular):
    """The distribution of the variables and parameters, given evidence. Get one from `Circuit.given`.

    For real variables a marginal is a `families.Gaussian`, and probabilities of values are densities.
    """

    __slots__ = ("_backend", "answers")

    def __init__(self, answers: Answers, backend: Backend) -> None:
        self.answers = answers
        self._backend = backend

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.answers, self._backend)

    def given(self, evidence: Evidence = None) -> Posterior:
        """The posterior with these findings too. Two findings on one variable both hold, so likelihoods multiply."""
        from ddcompile.model.findings import combined, split_tests

        answers, backend = self.answers, self._backend
        known, tests = split_tests(backend.network, answers.findings())
        more, further = split_tests(backend.network, evidence)
        findings = combined(backend.network, known, answers.log_scale(), more)
        for text, holds in further.items():
            if tests.get(text, holds) != holds:
                raise ImpossibleEvidenceError(f"the evidence already says the opposite about {text}")
        return Posterior(
            answers_for(backend, findings | tests | further if tests or further else findings), backend
        )

    @property
    def exact(self) -> bool:
        """False for a relaxed model, and for a fit that is known through draws."""
        return self.answers.exact

    @property
    def converged(self) -> bool:
        """Whether a relaxed model's compensation settled, or a fit converged and leaves enough effective draws."""
        return self.answers.converged

    @property
    def evidence(self) -> dict[str, Any]:
        """The findings, under their declared names."""
        return self.answers.findings()

    @property
    def log_evidence(self) -> float:
        """ln P(evidence)."""
        return self.answers.log_evidence()

    @property
    def log_weight(self) -> float:
        """ln of the evidence's unnormalised weight, which unlike `log_evidence` needs no ln Z."""
        return self.answers.log_weight()

    def marginals(self) -> dict[str, Any]:
        """Every variable's posterior marginal, by name, from one pass up the circuit and one down."""
        return self.answers.marginals()

    def to_pandas(self) -> pd.DataFrame:
        """The marginals, a line per `variable`, `state` and `probability`. A measured one has `mean` and `std`."""
        import pandas as pd

        lines: list[dict[str, Any]] = []
        for name, marginal in self.marginals().items():
            if isinstance(marginal, Mapping) and not self.answers.variable(name).measured:
                pairs = zip(marginal, np.asarray(marginal).tolist(), strict=True)
                lines += ({"variable": name, "state": state, "probability": p} for state, p in pairs)
            else:
                lines.append({"variable": name, "mean": marginal.mean, "std": marginal.std})
        return pd.DataFrame(lines)

    def series(self, name: str) -> np.ndarray:
        """The smoothed marginals of one series of an open loop, given all the evidence.

        The axes are (step, state), or for a real or count variable (step, mean and std).
        """
        return self.answers.series(name)

    def parameters(self, names: Names | None = None) -> dict[str, Estimate]:
        """The posterior of each component of the named parameters, or of all, with `mean`, `std` and `interval()`."""
        if names is None:
            return self.answers.parameters(None)
        variables, components = self.answers.network.resolve(as_list(names))
        if variables:
            raise EvidenceError(f"{variables[0]} is a variable, and a parameter is needed here")
        return self.answers.parameters(components)

    def marginal(self, name: str) -> Any:
        """The posterior marginal of one variable, or of one component of a parameter.

        A discrete variable's maps each state to its probability. One over numbers has `mean`, `std` and
        `interval()`.
        """
        if isinstance(name, list | set):
            raise EvidenceError("marginal takes one name; for a list, use joint(names) or marginals()")
        return self.answers.marginal(name)

    def joint(self, names: Names | None = None) -> Any:
        """The joint distribution of the named variables, or of all, over tuples of states. Its `table` has an axis
        for each.
        """
        _refuse_states("joint", names)
        return self.answers.joint(names)

    def map(self, names: Names | None = None) -> Explanation:
        """The most probable explanation (MPE) of all the variables or, with `names`, the marginal MAP of those.

        Names may be of variables or parameters, and all else is summed out. The result maps each name to its
        state, and has a `probability`.
        """
        _refuse_states("map", names)
        return self.answers.map(names)

    def top(self, count: int, names: Names | None = None) -> list[Explanation]:
        """The `count` most probable explanations, as `map` gives them, best first. Impossible ones are never listed."""
        _refuse_states("top", names)
        return self.answers.top(count, names)

    def probability(self, event: Event) -> float:
        """The probability of some states, given as evidence is, or of a test such as "Total > 200"."""
        return self.answers.probability(event)

    def expectation(self, expression: str) -> float:
        """The expected value of an expression over variables and parameters, such as "Cost + 10 * (Rain == yes)"."""
        return self.answers.expectation(expression)

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """`count` independent draws of every variable from the posterior, as an array of states by each name."""
        return self.answers.sample(count, seed)

    def explain(self, event: Event) -> Ranking:
        """Each finding's weight of evidence for an event, such as {"Ill": "yes"}, strongest first.

        That is the event's log odds with the finding, less its log odds with only the other findings.
        """
        from ddcompile.api.reasons import explain

        return explain(self.answers, partial(_answers, self._backend), event)

    def conflict(self) -> float:
        """The conflict measure: ln of the product of each finding's probability, over their joint probability.

        Above zero, the findings are less likely together than apart, which suggests that one is wrong.
        """
        from ddcompile.api.reasons import conflict

        return conflict(self.answers, partial(_answers, self._backend))

    def sensitivity(self, event: Event) -> Sensitivities:
        """Sensitivity analysis: the derivative of the event's probability by each CPT entry and parameter, largest
        first.

        The rest of a row co-varies in proportion. The result's `plot()` draws a tornado plot.
        """
        from ddcompile.api.reasons import sensitivity

        return sensitivity(self.answers, event)

    def tune(self, event: Event, to: float) -> Ranking:
        """Parameter tuning: the value at which each CPT entry alone gives the event the probability `to`.

        The smallest change comes first, and an entry that cannot get there is left out.
        """
        from ddcompile.api.reasons import tune

        return tune(self.answers, event, to)

    def importance(self, event: Event) -> Ranking:
        """The importance measures of fault tree analysis, for a top event such as {"Top": True}.

        Each unobserved root has `birnbaum`, `fussell_vesely`, and the risk's `achievement_worth` and
        `reduction_worth`.
        """
        from ddcompile.api.reasons import importance

        return importance(self.answers, event)

    def entropy(self, names: Names | None = None) -> float:
        """The joint entropy in nats of the named variables, or of all."""
        return self.answers.entropy(names)

    def mutual_information(self, first: Names, second: Names) -> float:
        """The mutual information in nats between two variables, or two lists of them, given the evidence."""
        return self.answers.mutual_information(first, second)

    def most_informative(
        self, target: Names, candidates: Names | None = None, costs: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Each unobserved variable's mutual information with the target, best first: what to observe next.

        With `costs`, it is in nats per unit of cost, and the candidates are by default those that have one.
        """
        _refuse_states("most_informative", target)
        if costs is not None:
            from ddcompile.api.reasons import by_cost

            return by_cost(self.answers, target, candidates, costs)
        return self.answers.most_informative(target, candidates)

    def render(
        self,
        path: FilePath | None = None,
        around: Names | None = None,
        depth: int = DEPTH,
        expanded: bool = False,
    ) -> Picture:
        """The network with a bar chart in each node and the evidence marked. See `Model.render`."""
        from ddcompile.render.network import Beliefs, draw_network

        evidence = {
            name: value for name, value in self.evidence.items() if name in self.answers.network.variables
        }
        beliefs = Beliefs(self.marginals(), self._known_parameters, evidence, self.summary)
        return draw_network(self.answers.network, focus_on(around, depth), expanded, beliefs).written(path)

    @property
    def summary(self) -> list[str]:
        """The lines above the printed table: the evidence, its probability, and how far to trust the answers."""
        from ddcompile.render.text import evidence_lines

        try:
            log_evidence = self.log_evidence
        except (TooLargeError, EvidenceError):  # It needs a ln Z that is too wide, or that has no estimate.
            log_evidence = None
        network, evidence = self.answers.network, self.evidence
        measured = (
            v for name in evidence if name not in network.inputs and (v := network.variables.get(name))
        )
        density = any(variable.measured and not variable.whole for variable in measured)
        lines = evidence_lines(evidence, log_evidence, self.exact, density)
        return [*lines, *self.answers.remarks()]

    def _parameter_sections(self) -> list[Section]:
        from ddcompile.render.text import estimate_sections, first_few

        shown, rest = first_few(self.answers.network.components, "component")
        estimates = self._known_parameters(shown) if shown else {}
        return [*estimate_sections(estimates), *rest] if estimates else []

    def _known_parameters(self, components: Iterable[str]) -> dict[str, Estimate]:
        try:
            return self.answers.parameters(components)
        except EvidenceError:
            if self.exact:
                raise
            return {}  # A relaxed model knows nothing of them.

    def _marginal_sections(self) -> list[Section]:
        from ddcompile.render.text import first_few, marginal_sections

        evidence = self.evidence
        unknown = {
            name: marginal
            for name, marginal in self.marginals().items()
            if name not in evidence or isinstance(evidence[name], Mapping)
        }
        marginals, rest = first_few(unknown, "variable")
        return [*marginal_sections(marginals), *rest]

    def _sections(self) -> list[Section]:
        return [*self.summary, *self._marginal_sections(), *self._parameter_sections()]

    def _repr_html_(self) -> str:
        if len(self.answers.network.variables) > MOST_DRAWN_UNASKED:
            return super()._repr_html_()
        return self.render().as_html(as_html(self._marginal_sections())) + as_html(self._parameter_sections())

    def __repr__(self) -> str:
        return f"<Posterior of {self.answers.network.name!r}: {len(self.evidence):,} findings>"
