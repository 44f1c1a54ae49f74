"""What solving an influence diagram gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Findings, Names
from ddcompile.backends.deciding import Decider
from ddcompile.compiler.factors import aligned
from ddcompile.compiler.planner import ADVICE
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError
from ddcompile.inference.arguments import as_list, positive_count
from ddcompile.inference.conflicts import blame
from ddcompile.inference.induction import TIE, ActionValues
from ddcompile.inference.results import UnknownKeyError
from ddcompile.model.readonly import ReadOnlyDict
from ddcompile.model.variables import State, Variable
from ddcompile.render.sheets import Section, Sheet, Tabular, as_text
from ddcompile.render.style import counted, probability
from ddcompile.render.summaries import state_name
from ddcompile.render.text import evidence_lines

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 40  # of a printed policy
MOST_OPTIONS = 8  # that get a column each; with more, only the best one's value is printed
SMALLER = "Give more evidence, let the decisions know less, or raise the budget with memory=..."

Situation = tuple[State, ...]


class Policy(Tabular, Mapping[Situation, State]):
    """One decision's best option in each situation, which is a tuple with a state for each variable of `known`.

    Of equally good options it takes the first, as it does in a situation that cannot arise.
    """

    def __init__(
        self,
        decision: Variable,
        known: Sequence[Variable],
        best: np.ndarray,
        values: Callable[[], ActionValues],
    ) -> None:
        self.decision = decision.name
        self.known = tuple(variable.name for variable in known)
        self._states = decision.states
        self._axes = known
        self._best = best  # It is read through `flat`, since it repeats along what does not matter.
        self._find_values = values

    @cached_property
    def _values(self) -> tuple[np.ndarray, np.ndarray]:
        chances, values = self._find_values()
        return chances.ravel(), values.reshape(-1, len(self._states))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_values": self._values, "_find_values": None}

    def _row(self, situation: Any) -> int:
        if isinstance(situation, Mapping) and situation.keys() >= set(self.known):
            situation = tuple(situation[name] for name in self.known)
        states = situation if isinstance(situation, tuple) else (situation,)
        if len(states) != len(self._axes):
            raise self._unknown()
        row = 0
        for variable, state in zip(self._axes, states, strict=True):
            if (position := variable.find(state)) is None:
                raise self._unknown(f"{variable.lacks(state)}; ")
            row = row * variable.size + position
        return row

    def _unknown(self, cause: str = "") -> UnknownKeyError:
        known = ", ".join(self.known)
        return UnknownKeyError(f"{cause}the policy for {self.decision} takes the states of ({known})")

    def _situation(self, row: int) -> list[State]:
        states = []
        for variable in reversed(self._axes):
            row, position = divmod(row, variable.size)
            states.append(variable.states[position])
        return states[::-1]

    def __getitem__(self, situation: Any) -> State:
        return self._states[self._best.flat[self._row(situation)]]

    def __iter__(self) -> Iterator[Situation]:
        return itertools.product(*(variable.states for variable in self._axes))

    def __len__(self) -> int:
        return self._best.size

    def options(self, situation: Any = ()) -> dict[State, float]:
        """The expected total utility of each option, if later decisions are the best. NaN where it cannot arise."""
        return dict(zip(self._states, self._values[1][self._row(situation)].tolist(), strict=True))

    def probability(self, situation: Any = ()) -> float:
        """The probability that the situation arises, if every decision follows its policy."""
        return float(self._values[0][self._row(situation)])

    def to_pandas(self) -> pd.DataFrame:
        """Indexed by situation, with the `best` option, the `probability`, and `value[OPTION]` for each option."""
        import pandas as pd

        chances, values = self._values
        states = [variable.states for variable in self._axes]
        columns = {"best": [self._states[at] for at in self._best.flat], "probability": chances}
        columns |= {f"value[{state}]": values[:, at] for at, state in enumerate(self._states)}
        return pd.DataFrame(columns, pd.MultiIndex.from_product(states, names=self.known) if states else None)

    def _sections(self, most: int | None = MOST_ROWS) -> list[Section]:
        chances, values = self._values
        possible = np.flatnonzero(~np.isnan(values[:, 0]))
        few = len(self._states) <= MOST_OPTIONS
        rows = []
        for row in possible[:most].tolist():
            best = self._best.flat[row]
            rows.append(
                (
                    *map(state_name, (*self._situation(row), self._states[best])),
                    *[probability(chances.item(row))] * bool(self.known),
                    *map(amount, values[row] if few else [values[row, best]]),
                )
            )
        numbers = ["probability"] * bool(self.known)
        numbers += [f"if {state_name(state)}" for state in self._states] if few else ["utility"]
        header = (*self.known, f"best {self.decision}", *numbers)
        rest = [f"and {counted(len(possible) - len(rows), 'more situation')}"] * (len(rows) < len(possible))
        return [Sheet(header, rows, tuple(range(len(self.known) + 1, len(header)))), *rest]

    __repr__ = Tabular.__str__


def amount(value: float) -> str:
    """Six digits, and no exponent for a sum of money."""
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"


class Solution(Tabular):
    """The best policies and their `expected_utility`. Get one from `Model.solve` or `Fit.solve`."""

    def __init__(self, decider: Decider, findings: Findings) -> None:
        self._decider = decider
        try:
            self._diagram, self._answers, self._program = decider.pose(findings)
            self._induction = self._diagram.induction(self._program)
            self.expected_utility, self._tables = self._induction.solve(self._program)
        except ImpossibleEvidenceError as error:
            blame(error, decider.network, decider.pose, findings)
            raise
        except TooLargeError as error:
            raise (error.reworded(advice=SMALLER) if error.advice == ADVICE else error) from None

    def __reduce__(self) -> tuple[object, ...]:
        return Solution, (self._decider, self.evidence)

    @property
    def exact(self) -> bool:
        """False for a fit that is known through draws, or at one point."""
        return self._answers.exact

    @property
    def converged(self) -> bool:
        """Whether a fit converged, and the evidence leaves it enough effective draws."""
        return self._answers.converged

    @property
    def evidence(self) -> dict[str, Any]:
        """The findings, under their declared names."""
        return self._answers.findings()

    @cached_property
    def policy(self) -> Mapping[str, Policy]:
        """The `Policy` of each decision that the evidence leaves open, by name, in the order in which they are made."""
        diagram, variables, evidence = self._diagram, self._decider.network.variables, self.evidence
        policies = {}
        for number, (name, key) in enumerate(diagram.keys.items()):
            known = [Variable(n, (evidence[n],)) if n in diagram.given else variables[n] for n in key]
            free = [n for n in key if n not in diagram.given]
            best = aligned(self._induction.policy(self._tables, number), diagram.needed[name], free)  # type: ignore[arg-type]
            best = np.broadcast_to(best, [variables[n].size for n in free])
            policies[name] = Policy(variables[name], known, best, partial(self._action_values, number))
        return ReadOnlyDict(policies)

    @cached_property
    def _action_values(self) -> Callable[[int], ActionValues]:
        diagram, program = self._diagram, self._program
        scopes = [
            program.lowered.scope(n for n in key if n not in diagram.given) for key in diagram.keys.values()
        ]
        return self._induction.action_values(program, self._tables, scopes)

    def value_of_information(self, *names: Names) -> float:
        """The expected value of perfect information (EVPI) about these variables or parameters.

        That is what knowing them before every decision would add to the expected utility.
        """
        network, told = self._decider.network, dict[str, None]()
        for name in (name for each in names for name in as_list(each)):
            variables, components = network.resolve([name], "variable or parameter")
            owner = variables[0] if variables else network.components[components[0]][0]
            if components and len(network.parameters[owner].components) > max(len(components), 2):
                raise EvidenceError(f"{name} is one component of a parameter; ask about the whole of {owner}")
            told[owner] = None
        diagram, _, program = self._decider.pose(self.evidence, tuple(told))
        # Both on the same grids, whose errors then cancel.
        informed, uninformed = (diagram.induction(program, each).solve(program)[0] for each in (True, False))
        gain = informed - uninformed
        return gain if gain > TIE * abs(informed) else 0.0

    def to_string(self, max_rows: int | None = None) -> str:
        """The solution as `print` shows it, but with every situation of each policy unless `max_rows` is given."""
        return as_text(self._sections(None if max_rows is None else positive_count("max_rows", max_rows)))

    def _sections(self, most: int | None = MOST_ROWS) -> list[Section]:
        heading = evidence_lines(self.evidence, None, self.exact)
        policies = (section for policy in self.policy.values() for section in policy._sections(most))
        value = f"Expected utility = {amount(self.expected_utility)}"
        remarks = getattr(self._answers, "discrete", self._answers).remarks()
        return [*heading, *remarks, value, *policies]

    __repr__ = Tabular.__str__
