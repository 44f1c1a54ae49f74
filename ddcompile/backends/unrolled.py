"""An open loop, answered by the ordinary network of as many steps as a question needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Answers, Backend, Event, Findings, Names
from ddcompile.backends.wrapper import Make, unpickled
from ddcompile.compiler.cache import Cache
from ddcompile.errors import DataError, EvidenceError, ImpossibleEvidenceError, TooLargeError, listing
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import Seed, as_list
from ddcompile.inference.results import Explanation
from ddcompile.inference.rows import Scores, answer_count
from ddcompile.model.cases import Cases
from ddcompile.model.findings import split_tests
from ddcompile.model.network import Network
from ddcompile.model.unrolling import unrolled
from ddcompile.model.variables import Variable
from ddcompile.render.sheets import Section
from ddcompile.sequences.columns import LoopColumns
from ddcompile.sequences.evidence import SeriesEvidence, written
from ddcompile.sequences.results import Path, Samples

if TYPE_CHECKING:
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

MOST_VARIABLES = 50_000  # of an unrolled network, which then takes some ten seconds to compile
BYTES_PER_VARIABLE = 2000  # that its network and its plan hold


class UnrolledBackend(Backend):
    """`make` builds the back end for each length. Its `variables`, and a table's, are the series and those outside."""

    limits = (
        "a fixed number of steps, and this model has an open loop; model.unroll(steps) gives such a model"
    )

    def __init__(self, source: SavedCircuit, cache: Cache, make: Make) -> None:
        self.source = source
        self.columns = LoopColumns(source.network)
        self.cache = cache
        self.make = make

    def __reduce__(self) -> tuple[object, ...]:
        return unpickled, (type(self), self.source, self.make)

    @property
    def flat(self) -> Network:
        return self.columns.flat

    @property
    def variables(self) -> tuple[str, ...]:
        named = self.flat.names if self.source.targets is None else self.source.targets
        return tuple(name for name in named if name not in self.columns.inputs)

    def unrolled(self, steps: int, call: str) -> Backend:
        count = steps * len(self.columns.loop.series)
        if count > MOST_VARIABLES:
            raise TooLargeError(
                f"{call} needs the loop unrolled, and {steps:,} steps pass the limit of {MOST_VARIABLES:,} variables",
                advice="Ask about a shorter stretch of the series.",
            )

        def made() -> Backend:
            source = SavedCircuit(unrolled(self.network, steps), memory=self.source.memory)
            return self.make(source, self.cache.part())

        return self.cache.get(("unrolled", steps), made, lambda _: count * BYTES_PER_VARIABLE)

    def given(self, findings: Findings | SeriesEvidence) -> UnrolledAnswers:
        evidence = (
            findings if isinstance(findings, SeriesEvidence) else SeriesEvidence(self.columns, findings)
        )
        states = evidence.states
        if absent := [name for name in self.source.observed if name not in states or states[name].min() < 0]:
            raise EvidenceError(
                f"this circuit was compiled with observed=[...], so it needs {listing(absent)} at every step"
            )
        return self.conditioned(evidence.extended(evidence.horizon(evidence.tests)))

    def conditioned(self, evidence: SeriesEvidence) -> UnrolledAnswers:
        answers = UnrolledAnswers(self, evidence)
        answers.closed("this evidence")  # Impossible evidence is refused at once.
        return answers

    def log_partition(self) -> float:
        return self.unrolled(1, "log_partition").log_partition()

    def sections(self) -> list[Section]:
        return [
            f"Circuit for {self.network.name}: an open loop, which is unrolled to the length of each evidence"
        ]

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture | None:
        """Only evidence gives it a length, and so sums and products."""
        if not isinstance(answers, UnrolledAnswers):
            return None
        return self.unrolled(max(answers.evidence.length, 1), "render").draw(
            answers.closed("render"), focus, caption
        )

    def _each_case(self, cases: Cases) -> Iterator[tuple[int, slice, dict[str, Any]]]:
        """Its number, its positions, and its findings."""
        steps, variables = cases.steps, self.flat.variables
        assert steps is not None
        outside, inside = (
            {
                name: written(variables[name], states, part.values.get(name))
                for name, states in zip(part.columns, part.evidence_states, strict=True)
            }
            for part in (cases, steps)
        )
        for case, (start, stop) in enumerate(zip(steps.starts[:-1], steps.starts[1:], strict=True)):
            blank = {next(iter(self.columns.loop.named)): [None] * (stop - start)}
            series = blank | {name: cells[start:stop] for name, cells in inside.items()}
            yield case, slice(start, stop), series | {name: cells[case] for name, cells in outside.items()}

    def _answers_or_none(self, findings: dict[str, Any], cases: Cases, case: int) -> UnrolledAnswers | None:
        try:
            return UnrolledBackend.conditioned(self, SeriesEvidence(self.columns, findings))
        except ImpossibleEvidenceError:
            return None
        except EvidenceError as error:
            raise DataError(f"in the case that starts here, {error}", int(cases.rows[case])) from None

    def score_steps(self, cases: Cases, targets: Sequence[str], device: str) -> Scores:
        """A row's log evidence takes a query on the steps up to it, so the cost is quadratic in a case's length."""
        assert cases.steps is not None
        longest = int(cases.steps.lengths.max())
        if longest**2 * len(self.columns.loop.series) > 2 * MOST_VARIABLES:
            raise TooLargeError(
                f"this batch unrolls the loop for each row, and a case of {longest:,} steps is too long for that",
                advice="Give the series to circuit.given instead.",
            )
        size = cases.steps.starts[-1]
        log_steps, exact, converged = np.full(size, -np.inf), True, np.ones(size, bool)
        found = {name: np.full((size, answer_count(self.flat, name)), np.nan) for name in targets}
        for case, span, findings in self._each_case(cases):
            answers, before = None, 0.0
            for length in range(1, span.stop - span.start + 1):
                first = {
                    n: cells[:length] if self.columns.looped(n) else cells for n, cells in findings.items()
                }
                if (answers := self._answers_or_none(first, cases, case)) is None:
                    break
                log_steps[span.start + length - 1] = answers.log_evidence() - before
                before = answers.log_evidence()
            if answers:
                for name in targets:
                    found[name][span] = answers.answers(name)
                exact, converged[span] = exact and answers.exact, answers.converged
        answered = np.hstack([np.empty((size, 0)), *found.values()]).T
        return Scores(log_steps, answered, exact, None if exact else converged)

    def map_steps(self, cases: Cases, targets: Sequence[str], device: str) -> np.ndarray:
        assert cases.steps is not None
        found = np.full((len(targets), cases.steps.starts[-1]), -1, np.int32)
        for case, span, findings in self._each_case(cases):
            if answers := self._answers_or_none(findings, cases, case):
                best = answers.map(targets)
                for line, name in zip(found, targets, strict=True):
                    cells = best.series(name) if self.columns.looped(name) else [best.get(name)]
                    line[span] = [
                        -1 if cell is None else self.flat.variables[name].index(cell) for cell in cells
                    ]
        return found


class UnrolledAnswers(Answers):
    """In a list of variables, the name of a series stands for all its steps."""

    limits = UnrolledBackend.limits

    def __init__(self, backend: UnrolledBackend, evidence: SeriesEvidence) -> None:
        self.backend = backend
        self.columns = backend.columns
        self.evidence = evidence
        self._closed: dict[int, Answers] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return self.backend.conditioned, (self.evidence,)

    def closed(self, call: str, texts: Iterable[object] = ()) -> Answers:
        """Those of the unrolled network, which reaches the steps that these names or expressions mention."""
        steps = max(self.evidence.horizon(texts), 1)
        if steps not in self._closed:
            backend = self.backend.unrolled(steps, call)
            findings = self.evidence.by_step()
            if self.evidence.tests:
                from ddcompile.backends.censored import given_tests

                answers = given_tests(backend, findings, split_tests(backend.network, self.evidence.tests)[1])
            else:
                answers = backend.given(findings)
            self._closed = {
                length: each for length, each in self._closed.items() if length <= self.evidence.length
            }
            self._closed[steps] = answers
        return self._closed[steps]

    @property
    def network(self) -> Network:
        return self.backend.network

    @cached_property
    def exact(self) -> bool:  # type: ignore[override]
        return self.closed("exact").exact

    @cached_property
    def converged(self) -> bool:  # type: ignore[override]
        return self.closed("converged").converged

    def remarks(self) -> list[str]:
        return self.closed("remarks").remarks()

    def variable(self, name: str) -> Variable:
        return self.columns.flat.variables[self.columns.place(name).column]

    def findings(self) -> dict[str, Any]:
        return self.evidence.described()

    def log_weight(self) -> float:
        return self.closed("log_weight").log_weight()

    def log_evidence(self) -> float:
        return self.closed("log_evidence").log_evidence()

    def distribution(self) -> Any:
        if not self.evidence.length:
            self.network.closed("KL or a projection")
        return self.closed("KL or a projection").distribution()

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        return self.closed("parameters").parameters(components) if self.network.parameters else {}

    def steps(self, column: str) -> list[str]:
        """The names of a column's variables."""
        return [self.columns.name(column, at) for at in self.columns.positions(column, self.evidence.length)]

    def answers(self, column: str) -> np.ndarray:
        """A marginal, or a mean and std, for each step or else once. It is NaN where there is no distribution."""
        closed, flat = self.closed("series"), self.columns.flat
        positions = self.columns.positions(column, self.evidence.length)
        found = np.full((positions.stop, answer_count(flat, column)), np.nan)
        for position, name in zip(positions, self.steps(column), strict=True):
            if name in closed.network.variables:
                marginal = closed.marginal(name)
                measured = flat.variables[column].measured
                found[position] = (marginal.mean, marginal.std) if measured else marginal.probabilities
        return found

    def series(self, name: str) -> np.ndarray:
        return self.answers(self.columns.series(name))

    def marginals(self) -> Any:
        covered = {name for column in self.backend.variables for name in self.steps(column)}
        return {name: each for name, each in self.closed("marginals").marginals().items() if name in covered}

    def marginal(self, name: str) -> Any:
        (spelt,) = self.named([name], "marginal")
        return self.closed("marginal", [spelt]).marginal(spelt)

    def named(self, names: Names, single: str = "") -> list[str]:
        """As the unrolled network has them. For a call that takes `single` variables, a whole series is refused."""
        found = []
        for name in as_list(names):
            if str(name) in self.network.parameters or (
                self.network.component(name) and not self.columns.find(name)
            ):
                found.append(name)
                continue
            column, position = self.columns.place(name)
            if position is not None or not self.columns.looped(column):
                found.append(self.columns.name(column, position))
            elif single:
                first = self.columns.name(column, self.columns.positions(column, 0).start)
                raise EvidenceError(
                    f"{column} is a series: ask for series({column!r}), or name a step in {single}, as in {first!r}"
                )
            else:
                closed = self.closed("a question about a whole series").network.variables
                found += (step for step in self.steps(column) if step in closed)
        return found

    def _asked(self, call: str, names: Names | None) -> tuple[Answers, list[str] | None]:
        spelt = None if names is None else self.named(names)
        return self.closed(call, spelt or ()), spelt

    def joint(self, names: Names | None) -> Any:
        closed, spelt = self._asked("joint", names)
        return closed.joint(spelt)

    def _path(self, best: Explanation, names: list[str] | None) -> Any:
        """An explanation that has parameters stays as it is."""
        places = [self.columns.find(name) for name in best]
        if not all(places):
            return best
        length = self.evidence.reaching([place.position for place in places if place])
        listed = [self.columns.place(name) for name in names or ()]
        cells = {
            column: [None] * self.columns.positions(column, length).stop
            for column, _ in filter(None, [*places, *listed])
        }
        for (column, position), state in zip(filter(None, places), best.values(), strict=True):
            cells[column][position or 0] = state
        return Path(
            self.columns,
            {column: _array(line) for column, line in cells.items()},
            lambda: best.log_probability,
        )

    def map(self, names: Names | None) -> Any:
        names = None if names is None else as_list(names)
        closed, spelt = self._asked("map", names)
        return self._path(closed.map(spelt), names)

    def top(self, count: int, names: Names | None) -> list[Any]:
        names = None if names is None else as_list(names)
        closed, spelt = self._asked("top", names)
        return [self._path(best, names) for best in closed.top(count, spelt)]

    def _event(self, call: str, event: Event) -> tuple[Answers, Event]:
        if isinstance(event, Mapping):
            shared = {name: state for name, state in event.items() if name in self.network.parameters}
            cells: dict[str, Any] = {}
            for name, value in event.items():
                if name not in shared and isinstance(value, list | np.ndarray):
                    column = self.columns.series(name)
                    cells |= {
                        self.columns.name(column, at): cell
                        for at, cell in enumerate(value)
                        if cell is not None
                    }
                elif name not in shared:
                    cells[self.named([name], call)[0]] = value
            event = shared | cells
        return self.closed(call, event if isinstance(event, Mapping) else [event]), event

    def probability(self, event: Event) -> float:
        closed, event = self._event("probability", event)
        return closed.probability(event)

    def about(self, event: Event, call: str) -> Any:
        closed, event = self._event(call, event)
        return closed.about(event, call)

    def expectation(self, text: str) -> float:
        return self.closed("expectation", [text]).expectation(text)

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        drawn, found = self.closed("sample").sample(count, seed), {}
        for column, variable in self.columns.flat.variables.items():
            names = (self.columns.name(column, at) for at in range(self.evidence.length))
            lines = [drawn.get(name) for name in names]
            if column in drawn:
                found[column] = drawn[column]
            elif any(line is not None for line in lines):
                blank = np.full(count, np.nan if variable.measured else None)
                found[column] = np.column_stack([blank if line is None else line for line in lines])
        return Samples(self.columns, found)

    def entropy(self, names: Names | None) -> float:
        closed, spelt = self._asked("entropy", names)
        return closed.entropy(spelt)

    def mutual_information(self, first: Names, second: Names) -> float:
        first, second = self.named(first), self.named(second)
        return self.closed("mutual_information", [*first, *second]).mutual_information(first, second)

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        target, others = self.named(target), None if candidates is None else self.named(candidates)
        return self.closed("most_informative", [*target, *(others or ())]).most_informative(target, others)


def _array(cells: list[Any]) -> np.ndarray:
    """Of numbers if they all are."""
    return np.array(cells, object if any(cell is None or isinstance(cell, str) for cell in cells) else None)
