"""Learning a network's graph from a table."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.api.model import Model
from ddcompile.errors import Error, ModelError, suggestion
from ddcompile.formats.files import FilePath
from ddcompile.inference.arguments import Seed, budget, generator
from ddcompile.inference.results import UnknownKeyError
from ddcompile.model.variables import Matcher
from ddcompile.render.parts import DEPTH, MOST_DRAWN_UNASKED, focus_on
from ddcompile.render.sheets import Section, ShareBar, Sheet, Tabular, as_text
from ddcompile.render.style import counted, probability
from ddcompile.structure import constraints, networks
from ddcompile.structure.learner import Learner
from ddcompile.structure.scorer import Criterion
from ddcompile.tables.survey import survey

if TYPE_CHECKING:
    import networkx as nx

    from ddcompile.backends.base import Names
    from ddcompile.render.picture import Picture

SCORES = ("bdeu", "bic")
LEAST_PRINTED = 0.05  # the probability of an edge
MOST_WEIGHED_UNASKED = 14  # variables; a notebook shows a larger graph without waiting for its probabilities

Edge = tuple[str, str]


def learn_structure(
    table: Any,
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    tiers: Iterable[Iterable[str]] = (),
    max_parents: int | None = None,
    score: str = "bdeu",
    seed: Seed = 0,
    *,
    bins: Any = None,
    counts: str | None = None,
    strength: float = 1.0,
    memory: float | None = None,
) -> Structure:
    """Learn a Bayesian network's graph from a table, by a score-based search over orders of the variables.

    Missing cells are handled by structural EM. The result's `model` is ready for `learn`.

    Args:
        table: A file's path, a data frame, a dict of columns or a `dataset`.
        required: (parent, child) edges that the graph must have.
        forbidden: Edges that it may not have.
        tiers: Groups of columns, from the earliest. No edge goes back to an earlier tier.
        max_parents: The most parents of any variable.
        score: "bdeu" or "bic".
        seed: Makes the search repeatable.
        bins: How to discretise numeric columns, as for `Model.from_data`.
        counts: The column that holds each row's count.
        strength: BDeu's equivalent sample size.
        memory: The budget in bytes, within which the network found must compile.
    """
    if not (isinstance(score, str) and score.lower() in SCORES):
        raise Error(f"score is 'bdeu' or 'bic', not {score!r:.60}{suggestion(score, SCORES)}")
    if not (isinstance(strength, numbers.Real) and 1e-6 <= float(strength) <= 1e9):
        raise ModelError(f"strength is a number of cases from 1e-6 to 1e9, not {strength!r:.60}")
    random, memory = generator(seed), budget(memory)
    kept = constraints.listed_edges(required, "required")
    banned = constraints.listed_edges(forbidden, "forbidden", either_way=True)
    groups = constraints.listed_tiers(tiers)
    surveyed = survey(table, counts, bins, itertools.chain(*kept))
    known = constraints.constraints_of(surveyed, kept, banned, groups, max_parents)
    return Structure(Learner(surveyed, known, Criterion(score.lower(), float(strength)), memory, random))


class Structure(Tabular):
    """What `learn_structure` found. `edges` lists (parent, child) pairs, and `notes` are printed with it."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._names = names = learner.survey.names
        self._probabilities: dict[bool, EdgeProbabilities] = {}
        self.edges = [
            (names[parent], names[child]) for child, parents in enumerate(learner.graph) for parent in parents
        ]
        self.cases = learner.survey.cases
        notes = learner.survey.notes
        if learner.missing_cells:
            notes.append(
                f"Structural EM summed out {counted(learner.missing_cells, 'missing cell')}; no row was dropped."
            )
        if learner.dropped:
            notes.append(
                f"{counted(learner.dropped, 'edge')} had to go, so that it compiles within the memory budget."
            )
        self.notes = tuple(notes)

    @cached_property
    def model(self) -> Model:
        """The graph with BDeu's priors in its rows, ready for `learn`."""
        learner = self._learner
        return Model(networks.bdeu_network(learner.survey, learner.graph, learner.criterion.strength))

    @cached_property
    def graph(self) -> nx.DiGraph:
        """The graph as a frozen networkx `DiGraph`."""
        return self.model.graph

    @property
    def score(self) -> float:
        """The graph's score in nats, of which more is better. `score_name` says what it is."""
        return self._learner.score

    @property
    def score_name(self) -> str:
        """BDeu or BIC, or what stands for it where cells are missing."""
        if self._learner.criterion.kind == "bic":
            return "BIC of the observed cells, at EM's estimate" if self._learner.missing_cells else "BIC"
        return "Cheeseman-Stutz lower bound on BDeu" if self._learner.missing_cells else "BDeu"

    def edge_probabilities(self, sample: bool = False) -> EdgeProbabilities:
        """Each (parent, child) edge's posterior probability, if all the allowed graphs were equally likely beforehand.

        They are `exact` for a complete table of up to 18 variables. Otherwise, or with `sample`, they are estimated.
        """
        if sample not in self._probabilities:
            self._probabilities[sample] = EdgeProbabilities(
                self._names, *self._learner.edge_probabilities(sample)
            )
        return self._probabilities[sample]

    def render(
        self, path: FilePath | None = None, around: Names | None = None, depth: int = DEPTH
    ) -> Picture:
        """The graph with the edge probabilities as line weights. The arguments are those of `Model.render`."""
        from ddcompile.render.edges import draw_edges

        focus = focus_on(around, depth)
        focus = focus._replace(
            names=tuple(self._names[self._learner.survey.position(name)] for name in focus.names)
        )
        found = self.edge_probabilities()
        return draw_edges(self._names, dict.fromkeys(self.edges), found, found.exact, focus).written(path)

    def _sections(self) -> list[Section]:
        survey = self._learner.survey
        size = f"{counted(len(self._names), 'variable')} and {counted(len(self.edges), 'edge')}"
        rows = [
            (
                v.name,
                counted(v.size, "bin" if v.bins else "state"),
                ", ".join(self._names[p] for p in parents),
            )
            for v, parents in zip(survey.variables, self._learner.graph, strict=True)
        ]
        return [
            f"Structure of {size}, from {self.cases:,.15g} cases.",
            f"{self.score_name}: {self.score:,.2f} nats",
            *self.notes,
            Sheet(("variable", "values", "parents"), rows),
        ]

    def _repr_html_(self) -> str:
        if len(self._names) > MOST_DRAWN_UNASKED:
            return super()._repr_html_()
        weighed = False in self._probabilities or len(self._names) <= MOST_WEIGHED_UNASKED
        return (self if weighed else self.model).render().as_html() + super()._repr_html_()

    __repr__ = Tabular.__str__


class EdgeProbabilities(Tabular, dict[Edge, float]):
    """{(parent, child): probability}, from the likeliest. An approximate one omits edges that it never drew."""

    def __init__(self, names: tuple[str, ...], matrix: np.ndarray, exact: bool) -> None:
        listed = ~np.eye(len(names), dtype=bool) if exact else matrix > 0
        pairs = sorted(np.argwhere(listed).tolist(), key=lambda pair: -matrix[pair[0], pair[1]])
        dict.__init__(
            self, {(names[parent], names[child]): float(matrix[child, parent]) for child, parent in pairs}
        )
        self.exact = exact
        self._matcher = Matcher(names)
        self._names = names

    def __missing__(self, edge: Edge) -> float:
        if not (isinstance(edge, tuple) and len(edge) == 2):
            raise UnknownKeyError(f"a key is a (parent, child) pair, not {edge!r}")
        parent, child = map(self._declared, edge)
        return self.get((parent, child), 0.0)

    def _declared(self, name: str) -> str:
        if (position := self._matcher.find(name)) is None:
            raise UnknownKeyError(f"there is no variable {name!r}{suggestion(name, self._names)}")
        return self._names[position]

    def to_string(self, bars: bool = True) -> str:
        """The table that `print` shows, with or without its bars."""
        return as_text(self._sections(), bars)

    def _sections(self) -> list[Section]:
        rows = [(*edge, probability(p, 3), ShareBar(p)) for edge, p in self.items() if p >= LEAST_PRINTED]
        return [
            f"Edge probabilities ({'exact' if self.exact else 'approximate, not exact'}), from {LEAST_PRINTED} up.",
            Sheet(("parent", "child", "probability", ""), rows, (2,)),
        ]
