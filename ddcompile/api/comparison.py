"""Fits of rival models to the same data, side by side."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ddcompile.api.export import LeaveOneOut, leave_one_out, load_arviz
from ddcompile.api.fit import Fit
from ddcompile.errors import DataError, Error, EvidenceError, TooLargeError, listing, suggestion
from ddcompile.inference.results import UnknownKeyError
from ddcompile.learning.bridge import MarginalLikelihood
from ddcompile.model.cases import Cases, Steps
from ddcompile.model.statements import Input
from ddcompile.model.unrolling import variable_of_column
from ddcompile.render.sheets import Cell, Section, Sheet, Tabular
from ddcompile.render.style import counted, exponential, probability

if TYPE_CHECKING:
    import pandas as pd


class Score(NamedTuple):
    """How one model did. `odds` are against the best one, and like `probability` they assume equal prior odds.

    `loo` is the expected log predictive density by leave-one-out, and `loo_warning` is ArviZ's.
    What is not known is NaN.
    """

    log_marginal_likelihood: float
    error: float
    odds: float
    probability: float
    loo: float
    loo_error: float
    loo_warning: bool


class Comparison(Tabular, Mapping[str, Score]):
    """Each fit's `Score` by its name, the greatest marginal likelihood first. `notes` are printed below the table."""

    def __init__(self, scores: dict[str, Score], notes: list[str]) -> None:
        self._scores = scores
        self.notes = tuple(notes)

    def __getitem__(self, name: str) -> Score:
        if name not in self._scores:
            raise UnknownKeyError(f"no fit is named {name!r}{suggestion(name, self._scores)}")
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def to_pandas(self) -> pd.DataFrame:
        """A row for each fit, and a column for each field of a `Score`."""
        import pandas as pd

        return pd.DataFrame(list(self.values()), index=list(self)).rename_axis("model")

    def _sections(self) -> list[Section]:
        best = next(iter(self.values())).log_marginal_likelihood
        header: tuple[str, ...] = ("model", "ln P(data)", "error", "odds", "probability")
        if scored := any(not math.isnan(score.loo) for score in self.values()):
            header += ("leave-one-out", "error", "")
        rows = []
        for name, score in self.items():
            log = score.log_marginal_likelihood
            row: list[Cell] = [str(name), f"{log:.2f}", f"{score.error:.2g}" if score.error else "exact"]
            known = not math.isnan(score.odds)
            row += [exponential(log - best, 3), probability(score.probability)] if known else ["?", "?"]
            row += [f"{score.loo:.2f}", f"{score.loo_error:.2f}", "warning" * score.loo_warning] * scored
            rows.append(tuple(row))
        return [Sheet(header, rows, tuple(range(1, 7))), *self.notes]

    __repr__ = Tabular.__str__


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """The marginal likelihood, posterior odds and leave-one-out score of named fits to the same data.

    The models may have different inputs and hidden variables. The leave-one-out scores need ArviZ.
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())):
        raise Error("compare takes fits by name, from ddc.learn, such as {'two': a, 'three': b}")
    _require_same_data(fits)
    evidence = {name: _evidence(name, fit) for name, fit in fits.items()}
    notes = [
        f"The marginal likelihood of {name} is NOT to be trusted: {e.doubt}."
        for name, e in evidence.items()
        if e.doubt
    ]
    logs = np.array([found.log for found in evidence.values()])
    odds = np.full(len(logs), np.nan) if notes else np.exp(logs - logs.max())
    left_out = _left_out(fits, notes)
    scores = {}
    for name, share in zip(fits, odds.tolist(), strict=True):
        loo = left_out.get(name, LeaveOneOut(math.nan, math.nan, 0))
        log, error, _ = evidence[name]
        scores[name] = Score(
            log, error, share, share / float(odds.sum()), loo.score, loo.error, loo.doubtful > 0
        )
    names = list(fits)
    return Comparison({names[at]: scores[names[at]] for at in np.argsort(-logs, kind="stable")}, notes)


def _evidence(name: str, fit: Fit) -> MarginalLikelihood:
    try:
        return fit.marginal_likelihood()
    except EvidenceError as error:
        raise EvidenceError(f"{name} cannot be compared: {error}") from None


def _left_out(fits: Mapping[str, Fit], notes: list[str]) -> dict[str, LeaveOneOut]:
    """Adds to the notes."""
    if any(fit._learnt.kept_cases("a comparison").counts.dtype.kind == "f" for fit in fits.values()):
        notes.append("Rows with fractional weights have no leave-one-out score.")
        return {}
    if any(fit.cases == 1 and fit._learnt.kept_cases("a comparison").steps for fit in fits.values()):
        notes.append("A leave-one-out score leaves whole cases out, and this table is one case.")
        return {}
    try:
        load_arviz()
    except Error:
        notes.append("Leave-one-out scores need ArviZ: pip install 'ddcompile[arviz]'")
        return {}
    try:
        chains = {name: fit._chains() for name, fit in fits.items()}
    except TooLargeError:
        notes.append("Leave-one-out scores need more draws than the memory budget holds.")
        return {}
    scores = {name: leave_one_out(fit._learnt, chains[name]) for name, fit in fits.items()}
    notes += (
        f"ArviZ warns that the leave-one-out score of {name} is unreliable: Pareto k is high for "
        f"{counted(score.doubtful, 'case')}."
        for name, score in scores.items()
        if score.doubtful
    )
    return scores


def _require_same_data(fits: Mapping[str, Fit]) -> None:
    """The same outcomes in the same cases, in any order, and with the same values of any inputs that both read."""
    (first, ours), *others = ((name, _Observations(fit)) for name, fit in fits.items())
    for name, theirs in others:
        shared = sorted(ours.columns.keys() & theirs.columns.keys())
        if odd := sorted(ours.outcomes ^ theirs.outcomes):
            difference = f"only one explains {listing(odd)}"
        elif odd := sorted((ours.real ^ theirs.real) & ours.outcomes):
            difference = f"one has a density for {listing(odd)}, and the other a probability"
        elif not math.isclose(ours.counts.sum(), theirs.counts.sum(), rel_tol=1e-12):
            difference = f"they have {ours.counts.sum():,.15g} and {theirs.counts.sum():,.15g} cases"
        elif ours.tally(shared) != theirs.tally(shared):
            difference = "their rows differ"
        else:
            continue
        raise DataError(
            f"{first} and {name} are fits to different data, and cannot be compared: {difference}"
        )


class _Observations:
    """A fit's cases by what their cells say, whatever the order of the model's states. None is a missing cell."""

    def __init__(self, fit: Fit) -> None:
        network = fit._learnt.result.space.declared
        cases = fit._learnt.kept_cases("a comparison")
        self.counts = cases.counts
        self.columns: dict[str, list[object]] = {}
        self.outcomes: set[str] = set()
        self.real: set[str] = set()
        parts: list[Cases | Steps] = [cases, cases.steps] if cases.steps else [cases]
        for part in parts:
            for name, states in zip(part.columns, part.evidence_states, strict=True):
                if not (given := states >= 0).any():
                    continue
                variable = network.variables[variable_of_column(network, name)]
                cells = part.values[name] if variable.measured else np.array(variable.states, object)[states]
                cells = np.where(given, cells.astype(object), np.array(None))
                if isinstance(part, Steps):
                    self.columns[name] = [tuple(series) for series in np.split(cells, part.starts[1:-1])]
                else:
                    self.columns[name] = cells.tolist()
                if not isinstance(network.conditionals.get(variable.name), Input):
                    self.outcomes.add(name)
                if variable.measured and not variable.whole:
                    self.real.add(name)

    def tally(self, names: list[str]) -> dict[tuple[object, ...], str]:
        """Each distinct row's count, to twelve digits, since weights may be added in any order."""
        counts: Counter[tuple[object, ...]] = Counter()
        for count, *cells in zip(self.counts.tolist(), *(self.columns[name] for name in names), strict=True):
            counts[tuple(cells)] += count
        return {cells: f"{count:.12g}" for cells, count in counts.items()}
