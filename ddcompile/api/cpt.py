"""One variable's distribution given its parents, with labels."""

from __future__ import annotations

import itertools
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.inference.arguments import positive_count
from ddcompile.language.writer import distribution_text, row_texts
from ddcompile.model.dependences import parameters_used
from ddcompile.model.network import Network
from ddcompile.model.rows import fixed_table, parameters_of
from ddcompile.model.statements import Draw, Input, Table
from ddcompile.render.sheets import Section, Sheet, Tabular, as_text
from ddcompile.render.statements import Wording
from ddcompile.render.style import counted, printable
from ddcompile.render.summaries import state_name
from ddcompile.render.text import LONGEST_CELL, MOST_ITEMS, MOST_STATES

if TYPE_CHECKING:
    import pandas as pd


class CPT(Tabular):
    """A conditional probability table. Get one from `Model.cpt`.

    A row that depends on parameters holds its numbers at their prior means, with a discrete one in its most probable
    state, and prints with its prior. Where a measured variable is in the family there are no numbers, and each row is
    its text in the language.
    """

    def __init__(self, network: Network, name: str) -> None:
        self._network = network
        self._child = network.variable(name)
        self.name = self._child.name
        self.states = self._child.states
        self.parents = network.parents(self.name)
        statement = network.conditionals.get(self.name)
        if statement is None or isinstance(statement, Input):
            kind = "a decision, whose policy solve gives" if self.name in network.decisions else "an input"
            raise EvidenceError(f"{self.name} has no table: it is {kind if statement else 'only in factors'}")
        self._statement = statement
        family = [network.variables[member] for member in (*self.parents, self.name)]
        self._measured = [variable.name for variable in family if variable.measured]
        self._keys = [parent for parent in family[:-1] if not parent.measured]

    @property
    def uncertain(self) -> bool:
        """Whether any row depends on a parameter."""
        return bool(parameters_used(self._network, self._statement))

    @cached_property
    def table(self) -> np.ndarray:
        """The probabilities, with axes (*parents, child)."""
        network = self._network
        if self._measured:
            reason = (
                "it is real or a count"
                if self._child.measured
                else f"it depends on {self._measured[0]}'s value"
            )
            raise EvidenceError(
                f"{self.name} has no table: {reason}; model.cpt({self.name!r}) shows its rows"
            )
        return np.array(fixed_table(network, self.name, self._means()), order="C")

    def _means(self) -> dict[Any, np.ndarray]:
        """Of each parameter that it uses, and of its inline rows as one array."""
        network = self._network
        if not (used := parameters_used(network, self._statement)):
            return {}
        from ddcompile.inference.parameters import prior_means

        tests = (constraint.expression for constraint in network.parameter_constraints)
        constrained = {name: place for name in parameters_of(network, tests) if (place := used.locate(name))}
        names = [*used.listed, *constrained]
        means: dict[Any, np.ndarray] = prior_means(network, names) if names else {}
        means.update((block, np.array(block.means(), copy=bool(constrained))) for block in used.blocks)
        for name, (block, index, _) in constrained.items():
            means[block][index] = means[name]
        return means

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype, copy=copy)

    def to_pandas(self) -> pd.DataFrame:
        """A line for each state of the parents and a column for each state, as `Model.with_table` takes it."""
        import pandas as pd

        from ddcompile.formats.frames import to_frame

        if self._measured:
            return to_frame(self._keys, pd.Index([self.name]), self._texts(self._height))
        columns = pd.Index(self.states, name=self.name)
        return to_frame(self._keys, columns, self.table.reshape(-1, len(columns)).copy())

    @property
    def _height(self) -> int:
        return math.prod(parent.size for parent in self._keys) if self._tabular else 1

    @property
    def _tabular(self) -> bool:
        return isinstance(self._statement, Table) or not self._measured

    def _texts(self, count: int) -> list[str]:
        """The first rows as the language has them."""
        if isinstance(self._statement, Table):
            return row_texts(self._network, self._statement, count)
        text = distribution_text(self._network, self._statement)
        return [text.partition(" ~ ")[2] or text] * count

    def _priors(self, count: int) -> list[str]:
        """What stands behind each of the first rows: nothing, a prior, a named parameter, or a formula."""
        if not (isinstance(self._statement, Table) and self._statement.uncertain):
            return [""] * count
        texts = self._texts(count)
        prior = Wording(self._network).prior
        for position in range(count):
            if (row := self._statement.uncertain.get(position)) is None:
                texts[position] = ""
            elif isinstance(row, Draw):
                parameter = self._network.parameters[row.parameter]
                if texts[position].startswith("dirichlet("):
                    texts[position] = prior(parameter)
                elif parameter.inline:  # The steps of an open loop share it.
                    texts[position] = f"{parameter.name} ~ {prior(parameter)}"
                else:
                    texts[position] += f" with {parameter.name} ~ {prior(parameter)}"
        return texts

    def to_string(self, max_rows: int | None = None) -> str:
        """The table as `print` shows it, but with every row and state unless `max_rows` is given."""
        return as_text(self._sections(None if max_rows is None else positive_count("max_rows", max_rows)))

    def _sections(self, most: int | None = MOST_ITEMS) -> list[Section]:
        """With `most` None, every row and state."""
        given = f" | {', '.join(self.parents)}" if self.parents else ""
        sections: list[Section] = [f"P({self.name}{given})"]
        if not isinstance(self._statement, Table):
            sections.append(distribution_text(self._network, self._statement))
        if not self._tabular:
            return sections
        count = min(self._height, most or self._height)
        states = () if self._measured else self.states[: most and MOST_STATES]
        numbers = (
            self.table.reshape(-1, len(self.states))[:count, : len(states)].tolist()
            if states
            else [[]] * count
        )
        notes = self._priors(count) if states else self._texts(count)
        keys = itertools.product(*(map(state_name, parent.states) for parent in self._keys))
        rows = [
            (*key, *(f"{number:.6g}" for number in row), printable(note, most and 2 * LONGEST_CELL))
            for key, row, note in zip(keys, numbers, notes, strict=False)
        ]
        header = (
            *(parent.name for parent in self._keys),
            *(f"{self.name}={state_name(state)}" for state in states),
            "prior" * any(notes) if states else self.name,
        )
        sections.append(Sheet(header, rows, tuple(range(len(self._keys), len(header) - 1))))
        rest = {
            "more row": self._height - count,
            "more state": len(self.states) - len(states) if states else 0,
        }
        return [*sections, *(f"and {counted(number, noun)}" for noun, number in rest.items() if number)]

    __repr__ = Tabular.__str__
