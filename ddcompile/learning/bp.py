"""Belief propagation between the Dirichlets and the cases.

A *link* joins a group of cases to a parameter that their open families may draw from. The parameter sends the
means that it has without one of those cases, the case is solved exactly on its circuit, and it replies with the
chance that it drew each component. On the paper's grid that reply is kept as it is. A continuous parameter keeps
it as the change of pseudo-counts that gives the same means and total variance, as in expectation propagation.

A *cell* is one component of one link; a link's cells are consecutive, and links are in the order of their groups.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from ddcompile.data.casewise import CasewisePasses
from ddcompile.data.estep import EStep
from ddcompile.data.space import weighted_sum
from ddcompile.engine.program import DOWNWARD
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.learning.conjugacy import GRIDDED, non_conjugate
from ddcompile.learning.factorised import FactorisedPosterior, GridBelief
from ddcompile.learning.labels import Labels
from ddcompile.learning.result import Result
from ddcompile.progress import progress

STARTS = 16  # where some variable is never seen, and so there may be several fixed points
SCOUTING = 40  # steps like EM's from each start, by when the classes have parted
MOST_ITERATIONS = 2000  # rounds: enough to converge at the heaviest damping
TOLERANCE = 1e-4  # standard deviations by which no mean may move
BYTES_PER_CELL = 200  # with the temporaries of an update
ADVICE = "Raise the budget with memory=..., or use method='gibbs'."


class _Links:
    def __init__(self, passes: CasewisePasses) -> None:
        from scipy import sparse

        self.passes = passes
        space = passes.space
        entries = np.flatnonzero(passes.sources >= 0)
        shape = space.size, len(passes.sources)
        self.gather = sparse.csr_array((np.ones(len(entries)), (passes.sources[entries], entries)), shape)
        self.even = space.probabilities(1 / space.totals(np.ones((1, space.size))))
        groups = [np.zeros(0, int)]
        components = [np.zeros(0, int)]
        for block in passes.blocks():
            found = np.nonzero(space.totals(self._drawn(block, self.even).T))
            groups.append(found[0] + block.start)
            components.append(found[1])
            if (needed := BYTES_PER_CELL * sum(map(len, groups))) > space.memory:
                raise TooLargeError("the messages are too many to keep", needed, space.memory, (), ADVICE)
        self.groups = np.concatenate(groups)
        self.components = np.concatenate(components)
        firsts = self.components == space.starts[space.owners[self.components]]
        self.links = firsts.cumsum() - 1
        self.counts = passes.incomplete.counts[self.groups]

    def _drawn(self, block: slice, probabilities: np.ndarray) -> np.ndarray:
        """The chance that an open family drew each component, with axes (component, group)."""
        marginals = self.passes.run(block, probabilities, DOWNWARD).marginals
        return self.gather @ (marginals * self.passes.incomplete.open[self.passes.owners, block])

    def replies(self, means: np.ndarray) -> np.ndarray:
        """For each cell's mean, the chance that a case of its group drew it."""
        chances = np.empty(len(means))
        for block in self.passes.blocks():
            cells = slice(*np.searchsorted(self.groups, [block.start, block.stop]))
            places = self.components[cells], self.groups[cells] - block.start
            probabilities = np.repeat(self.even.T, len(self.passes.incomplete.counts[block]), axis=1)
            probabilities[places] = means[cells]
            chances[cells] = self._drawn(block, probabilities.T)[places]
        return chances

    def totals(self, cells: np.ndarray) -> np.ndarray:
        """For each cell, the sum over its link."""
        return np.bincount(self.links, cells)[self.links]


class _DirichletMessages:
    """`messages` holds what one case adds to the pseudo-count of each cell."""

    def __init__(self, links: _Links, known: np.ndarray, chances: np.ndarray) -> None:
        self.links = links
        self.known = known
        self.messages = chances
        space = links.passes.space
        # A negative message sharpens the variance, but a sparse parameter has no pseudo-count to spare for one.
        self.sparse = (space.totals(1.0 * (known < 1)) > 0)[links.components]

    def pseudo_counts(self) -> np.ndarray:
        links = self.links
        added = np.bincount(links.components, links.counts * self.messages, len(self.known))
        return np.maximum(self.known + added, self.known / 10)

    def cavities(self) -> np.ndarray:
        components = self.links.components
        return np.maximum(self.pseudo_counts()[components] - self.messages, self.known[components] / 10)

    def update(self, cavities: np.ndarray, chances: np.ndarray, step: float) -> None:
        totals = self.links.totals
        weight = totals(cavities)
        drawn = totals(chances)
        means = cavities / weight
        hit, miss = (1 - means) / (weight + 1), -means / (weight + 1)
        shift = chances * hit + (drawn - chances) * miss
        between = chances * hit**2 + (drawn - chances) * miss**2 - shift**2
        within = (1 - drawn) * means * (1 - means) / (weight + 1) + (
            chances * (means + hit) * (1 - means - hit)
            + (drawn - chances) * (means + miss) * (1 - means - miss)
        ) / (weight + 2)
        matched = (
            totals((means + shift) * (1 - means - shift)) / np.maximum(totals(within + between), 1e-300) - 1
        )
        least = weight / (1 - drawn / (weight + 1))
        matched = np.where(self.sparse | (matched <= 0), least, matched)
        self.messages += step * (matched * (means + shift) - cavities - self.messages)


class _GridMessages:
    """`cells` has axes (link, component), and `messages`, which are logarithms, (link, point)."""

    def __init__(self, links: _Links, name: str, known: np.ndarray) -> None:
        space = links.passes.space
        span = space.spans[name]
        resolution = space.network.parameters[name].resolution or 0
        count = span.stop - span.start
        self.cells = np.flatnonzero(
            (span.start <= links.components) & (links.components < span.stop)
        ).reshape(-1, count)
        needed = 40.0 * min(math.comb(resolution - 1, count - 1), 10**200) * (len(self.cells) + count)
        if needed > space.memory / 4:
            raise TooLargeError(
                f"method='bp' cannot list the grid of {name}", needed, space.memory / 4, (), ADVICE
            )
        cuts = np.array(list(itertools.combinations(range(1, resolution), count - 1)), int)
        self.steps = np.diff(cuts, prepend=0, append=resolution)
        self.values = self.steps / resolution
        self.counts = links.counts[self.cells[:, 0]]
        self.prior = np.log(self.values) @ (known[span] - 1)
        self.messages = np.zeros((len(self.cells), len(self.steps)))

    def weights(self, without: np.ndarray | float = 0.0) -> np.ndarray:
        from scipy.special import softmax

        return softmax(self.prior + self.counts @ self.messages - without, axis=-1)

    def update(self, means: np.ndarray, chances: np.ndarray, step: float) -> None:
        drawn = chances[self.cells]
        replies = np.log(
            (1 - drawn.sum(axis=1, keepdims=True)).clip(0) + drawn / means[self.cells] @ self.values.T
        )
        self.messages += step * (replies - self.messages)


def bp(estep: EStep, labels: Labels, random: np.random.Generator, iterations: int | None) -> Result:
    space = estep.space
    statistics = estep.statistics
    gridded = _gridded(estep)
    known = space.pseudo_counts + statistics.counts[: space.size]
    start = np.exp(_start(estep, labels, random))
    links = _Links(CasewisePasses(space, estep.incomplete, estep.device))
    means = start[links.components].clip(1e-300)
    chances = links.replies(means)
    free = _DirichletMessages(links, known, chances.copy())
    grids = {name: _GridMessages(links, name, known) for name in gridded}
    for grid in grids.values():
        grid.update(means, chances, 1.0)

    step = 1.0
    change = math.inf
    swing = np.zeros(len(means))
    with progress("Passing messages", None) as advance:
        for iteration in range(1, (iterations or MOST_ITERATIONS) + 1):
            cavities = free.cavities()
            before = means
            weights = links.totals(cavities)
            means = cavities / weights
            for grid in grids.values():
                means[grid.cells] = grid.weights(grid.messages) @ grid.values
            chances = links.replies(means)
            moved = (means - before) / np.sqrt(means * (1 - means) / (weights + 1) + 1e-30)
            if (change := float(np.abs(moved).max(initial=0)) / step) <= TOLERANCE and iteration > 1:
                break
            # Messages that swing back and forth are damped.
            step = max(step / 2, 1 / 16) if moved @ swing < 0 else min(step * 1.2, 1.0)
            swing = moved
            free.update(cavities, chances, step)
            for grid in grids.values():
                grid.update(means, chances, step)
            advance(1)

    # Each parameter keeps its likeliest case's reply whole, which makes it exact if that is the only one.
    pseudo_counts = known.copy()
    extras = np.zeros(space.size)
    order = np.lexsort((links.links, links.totals(chances)))
    pseudo_counts[links.components[order]] = cavities[order]
    extras[links.components[order]] = chances[order]
    result = FactorisedPosterior(
        space, pseudo_counts, extras, {n: GridBelief(g.steps, g.weights()) for n, g in grids.items()}
    )
    result.method = "bp"
    result.converged = change <= TOLERANCE
    result.diagnostics = {"iterations": iteration, "change": change}
    result.notes.append(
        f"{iteration:,} rounds of messages. They ignore how parameters vary together, so intervals may be too narrow."
    )
    if labels.swaps:
        result.notes.append("Where the data is weak, the messages leave interchangeable classes alike.")
    return result


def _gridded(estep: EStep) -> list[str]:
    """The parameters that have a resolution. A parameter that messages cannot serve is refused."""
    space = estep.space
    statistics = estep.statistics
    if space.contexts:
        raise ModelError("method='bp' cannot learn from measurements; use method='auto', 'exact' or 'gibbs'")
    causes = non_conjugate(space, statistics)
    users = np.zeros(space.size + 1, int)
    for factor, sources in space.uncertain.items():
        users[sources[sources < space.size]] += statistics.open[factor]
    causes |= {
        space.names[owner]: "is tied across tables with missing values"
        for owner in space.owners[users[:-1] > 1]
    }
    for name, cause in causes.items():
        if cause != GRIDDED:
            raise ModelError(
                f"method='bp' cannot learn {name}, which {cause}; use method='auto', 'exact' or 'gibbs'",
                space.network.parameters[name].where,
            )
    return list(causes)


def _start(estep: EStep, labels: Labels, random: np.random.Generator) -> np.ndarray:
    """Logarithms of means from which symmetric hidden states can part: the best of some short climbs."""
    space = estep.space
    logs = space.start(estep.statistics.counts, STARTS if estep.statistics.latent(space) else 1, random)
    for _ in range(SCOUTING):
        labels.favour(logs, space.pseudo_counts)
        likelihoods, counts = estep.counts(logs)
        logs = space.log_means(counts)
    return logs[(likelihoods + weighted_sum(space.pseudo_counts, logs)).argmax()]
