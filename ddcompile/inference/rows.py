"""The evidence of many cases, and the answers for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import DataError
from ddcompile.model.binding import overflow_message
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.model.readonly import ReadOnlyDict


class Rows(NamedTuple):
    """`states` has axes (column, row), with -1 for a missing cell. `values` has each measured column, with NaN there.

    `numbers` are what messages call the rows, where those are not 1, 2, 3 and so on. All rows share the `likelihoods`.
    """

    columns: tuple[str, ...]
    states: np.ndarray
    values: Mapping[str, np.ndarray] = ReadOnlyDict()
    numbers: np.ndarray | None = None
    likelihoods: Mapping[str, np.ndarray] = ReadOnlyDict()

    @staticmethod
    def of(evidence: Evidence) -> Rows:
        """One row."""
        names, known = evidence.network.names, evidence.known
        return Rows(
            tuple(names[place] for place in known),
            evidence.states[known],
            {name: np.array([value]) for name, value in evidence.values.items()},
            likelihoods={names[place]: likelihood for place, likelihood in evidence.likelihoods.items()},
        )

    @property
    def size(self) -> int:
        return self.states.shape[1]

    @property
    def numbered(self) -> np.ndarray:
        return np.arange(1, self.size + 1) if self.numbers is None else self.numbers

    def take(self, chosen: slice | np.ndarray) -> Rows:
        if self.numbers is None and isinstance(chosen, slice):
            numbers = np.arange(*chosen.indices(self.size)) + 1
        else:
            numbers = self.numbered[chosen]
        values = {name: column[chosen] for name, column in self.values.items()}
        return self._replace(states=self.states[:, chosen], values=values, numbers=numbers)

    def only(self, names: set[str]) -> Rows:
        """Without the other columns."""
        kept = [place for place, name in enumerate(self.columns) if name in names]
        return self._replace(
            columns=tuple(self.columns[place] for place in kept),
            states=self.states if len(kept) == len(self.columns) else self.states[kept],
            values={name: column for name, column in self.values.items() if name in names},
        )

    def distinct(self) -> tuple[Rows, np.ndarray]:
        """The first of each kind of row, and each row's place among those."""
        from ddcompile.engine.records import number_records

        parts = (self.states.T, *(column[:, None] for column in self.values.values()))
        groups, firsts = number_records(
            np.hstack([np.array(part, order="C").view(np.uint8) for part in parts])
        )
        return self.take(firsts), groups

    def column(self, name: str) -> np.ndarray:
        """A variable's states."""
        return self.states[self.columns.index(name)] if name in self.columns else np.full(self.size, -1)

    def answerable(self, network: Network, name: str) -> np.ndarray:
        """Which rows give all the inputs and measurements that a variable depends on."""
        found = np.ones(self.size, bool)
        for needed in network.requirements.get(name, ()):
            found &= self.column(needed) >= 0
        return found

    def check_overflow(self) -> None:
        """For rows that got no weight: blame a measurement that is too large for floats, if there is one."""
        for name, column in self.values.items():
            row = int(np.nan_to_num(np.abs(column)).argmax())
            if message := overflow_message({name: column.item(row)}):
                raise DataError(message, int(self.numbered[row]))

    def findings(self, network: Network, row: int) -> dict[str, Any]:
        """One row as a user would write it."""
        return {
            name: self.values[name].item(row)
            if name in self.values
            else network.variables[name].states[state]
            for name, state in zip(self.columns, self.states[:, row].tolist(), strict=True)
            if state >= 0
        }


class Scores(NamedTuple):
    """ln P(each row), and the targets' answers end to end, with axes (answer, row).

    A discrete target has the probability of each state, and a measured one its mean and std. An impossible row has -inf
    and NaNs. Answers from draws are not `exact`, and `converged` says for each row whether enough draws bear on it.
    """

    log_evidence: np.ndarray
    answers: np.ndarray
    exact: bool = True
    converged: np.ndarray | None = None

    @staticmethod
    def joined(parts: Sequence[tuple[np.ndarray, Scores]]) -> Scores:
        """From those of each of some sets of rows, which together are all."""
        lines, scores = zip(*parts, strict=True)
        order = np.concatenate(lines).argsort()
        log_evidence, answers, exact, converged = zip(*scores, strict=True)
        enough = None if all(exact) else np.concatenate(converged)[order]
        return Scores(np.concatenate(log_evidence)[order], np.hstack(answers)[:, order], all(exact), enough)


def answer_count(network: Network, target: str) -> int:
    return len(network.variables[target].states) or 2
