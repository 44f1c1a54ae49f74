"""KL divergence and projections among marginals, parameters' components and family members."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
from scipy import special

from ddcompile import families
from ddcompile.errors import ModelError, TooLargeError, listing
from ddcompile.families import Family
from ddcompile.families.named import state_probabilities
from ddcompile.inference.estimates import BetaMixture, Estimate, Histogram
from ddcompile.inference.results import Joint, Marginal
from ddcompile.information import reals
from ddcompile.information.densities import LogitDensity
from ddcompile.information.matching import match, state_order
from ddcompile.model.network import Network
from ddcompile.model.statements import Factor
from ddcompile.model.variables import Variable

Small = Marginal | Family

SIDES = ("the first marginal", "the second")
MOST_TERMS = 10**6

# The named distribution of the language that puts each family on a variable's states.
_BINNED: dict[type[Family], str] = {
    families.Gaussian: "normal",
    families.Gamma: "gamma",
    families.Exponential: "exponential",
    families.Poisson: "poisson",
    families.Geometric: "geometric",
}


# A family's values are bounded (0), bounded below (1) or unbounded (2), and include those of any that reaches less far.
_REACH: dict[type, int] = {
    **dict.fromkeys((families.Bernoulli, families.Categorical, families.Beta), 0),
    **dict.fromkeys((families.Poisson, families.Geometric, families.Gamma, families.Exponential), 1),
    families.Gaussian: 2,
}


def described(p: Small) -> str:
    if isinstance(p, Marginal):
        return f"the marginal of {p.name}"
    return f"{'an' if isinstance(p, families.Exponential) else 'a'} {type(p).__name__}"


def _as_beta(p: Small) -> Small:
    """A Dirichlet of two components as the beta of its first. Anything else stays as it is."""
    return families.Beta(*p.exponents) if isinstance(p, families.Dirichlet) and len(p.exponents) == 2 else p


def density(p: Small) -> LogitDensity | None:
    """p as a continuous distribution between 0 and 1, if it is one. One with a resolution is discrete."""
    if reals.is_real(p):
        return None
    p = _as_beta(p)
    return LogitDensity.of(p) if isinstance(p, Histogram | BetaMixture | families.Beta) else None


def relative_entropy(p: np.ndarray, q: np.ndarray) -> float:
    return max(float(special.rel_entr(p, q).sum()), 0.0)


def _variables(p: Marginal) -> tuple[Variable, ...]:
    return p.variables if isinstance(p, Joint) else (p.variable,)


def as_network(p: Marginal) -> Network:
    """The Markov network whose one factor is p."""
    variables = {variable.name: variable for variable in _variables(p)}
    table = p.probabilities.reshape([len(variable.states) for variable in variables.values()])
    return Network(variables, {}, factors=(Factor(tuple(variables), table),))


def numbers(variable: Variable, family: type[Family]) -> np.ndarray:
    if variable.numbers is None:
        raise ModelError(
            f"a {family.__name__} is over numbers, and the states of {variable.name} are {listing(variable.states)}"
        )
    return variable.numbers


def _points(p: Marginal, family: type[Family], size: int | None = None) -> np.ndarray:
    """What p's states are to a family. A Bernoulli or Categorical with a value for each state counts them from 0."""
    variables, count = _variables(p), len(p.probabilities)
    if issubclass(family, families.MultivariateGaussian | families.Dirichlet):
        axes = np.meshgrid(*(numbers(variable, family) for variable in variables), indexing="ij")
        return np.stack(axes, axis=-1).reshape(count, -1)
    values = variables[0].numbers if len(variables) == 1 else None
    finite = issubclass(family, families.Bernoulli | families.Categorical)
    if finite and count == (2 if family is families.Bernoulli else size or count):
        return (
            values
            if values is not None and np.array_equal(np.sort(values), np.arange(count))
            else np.arange(count)
        )
    if finite and values is None:
        raise ModelError(f"{p.name} has {count} states, and the {family.__name__} has {size or 2} values")
    if len(variables) != 1:
        raise ModelError(f"a {family.__name__} is over one number, not over {p.name}")
    return numbers(variables[0], family)


def _states_for(p: Marginal, member: Family) -> np.ndarray:
    size = len(member.probabilities) if isinstance(member, families.Categorical) else None
    return _points(p, type(member), size)


def divergence(p: Small, q: Small) -> float:
    """KL(p || q) in nats."""
    if isinstance(p, Family) and type(p) is type(q):
        return p.kl(q)
    p, q = _as_beta(p), _as_beta(q)
    if reals.is_real(p) and isinstance(q, families.Gaussian | families.Gamma | families.Exponential):
        covered = isinstance(q, families.Gaussian) or reals.positive(p)
        return _by_projection(p, reals.entropy(p), q) if covered else math.inf
    if reals.is_real(p) or reals.is_real(q):
        raise ModelError(
            "the KL of a real parameter is taken from its posterior to a Gaussian, a Gamma or an Exponential, "
            f"and not from {described(p)} to {described(q)}"
        )
    ours, theirs = density(p), density(q)
    if ours and theirs:
        return ours.kl(theirs)
    if ours and isinstance(q, families.Gaussian | families.Gamma | families.Exponential):
        return _by_projection(p, ours.entropy(), q)
    if isinstance(p, Family) and isinstance(q, Family) and p.discrete == q.discrete:
        return _across_families(p, q)
    kinds = [
        not continuous and (isinstance(side, Marginal) or side.discrete)
        for continuous, side in ((ours, p), (theirs, q))
    ]
    if not all(kinds):
        first, second = ("discrete" if kind else "continuous" for kind in kinds)
        raise ModelError(
            f"KL needs two distributions over the same values, but {described(p)} is {first} "
            f"and {described(q)} is {second}" + ("" if any(kinds) else ", between 0 and 1")
        )
    if isinstance(p, Family):
        assert isinstance(q, Marginal)
        probabilities = np.exp(p.log_density(_states_for(q, p)))
        unbounded = isinstance(p, families.Poisson | families.Geometric) and p.mean > 0
        if unbounded or probabilities.sum() < 1 - 1e-12:
            return math.inf
        return relative_entropy(probabilities, q.probabilities)
    if isinstance(q, Family):
        return q.kl_from(_states_for(p, q), p.probabilities)
    if len(_variables(p)) == len(_variables(q)) == 1:
        order = state_order(_variables(p)[0], _variables(q)[0], SIDES)
        return relative_entropy(p.probabilities, q.probabilities[order])
    alignment = match(_variables(p), _variables(q), SIDES)
    table = alignment.to_host(
        range(len(alignment.places)), q.probabilities.reshape([len(v.states) for v in _variables(q)])
    )
    return relative_entropy(p.probabilities, table.transpose(np.argsort(alignment.places)).ravel())


def _by_projection(p: Small, entropy: float, q: Family) -> float:
    """KL by the Pythagorean theorem at p's M-projection onto q's family, whose base measure must be constant."""
    nearest = m_projection(p, q._family())
    return max(nearest.entropy() - entropy, 0.0) + nearest.kl(q)


def _across_families(p: Family, q: Family) -> float:
    if isinstance(p, families.Bernoulli | families.Categorical):
        probabilities = np.array([1 - p.p, p.p]) if isinstance(p, families.Bernoulli) else p.probabilities
        return q.kl_from(np.arange(len(probabilities)), probabilities)
    ours, theirs = (_REACH.get(side._family()) for side in (p, q))
    if ours is None or theirs is None or p._family() is q._family():
        return p.kl(q)
    if not p.entropy() and p.discrete:
        return q.kl_from([0], [1])
    if ours > theirs:
        return math.inf
    if isinstance(p, families.Geometric) and isinstance(q, families.Poisson):  # It has no closed form.
        if (reach := 50 / p.p) > MOST_TERMS:
            raise TooLargeError(f"the KL from {p!r} to a Poisson needs more than {MOST_TERMS:,} terms")
        counts = np.arange(reach)
        return q.kl_from(counts, np.exp(p.log_density(counts)))
    return _by_projection(p, p.entropy(), q)


def m_projection(p: Small, family: type[Family]) -> Family:
    """The M-projection: the member whose expected statistics are p's."""
    if isinstance(p, family):
        return p
    if reals.is_real(p):
        return reals.m_projection(p, family)
    p = _as_beta(p)
    if family is families.Gaussian and isinstance(p, Estimate | Family) and np.ndim(p.mean) == 0:  # type: ignore[union-attr]
        return families.Gaussian(p.mean, p.std)  # type: ignore[union-attr]
    if continuous := density(p):
        if family in (families.Beta, families.Dirichlet):
            beta = continuous.beta or families.Beta.from_moments(continuous.expected_logs())
            return beta if family is families.Beta else families.Dirichlet(beta.exponents)
        if family is families.Gamma:
            return family.from_moments([continuous.expected_logs()[0], continuous.mean()])
        if family is families.Exponential:
            return family.from_moments([continuous.mean()])
    elif isinstance(p, Estimate) and family is families.Dirichlet:
        return family.fit(np.stack([p.points, 1 - p.points], axis=1), p.probabilities)
    elif isinstance(p, Marginal):
        points = _points(p, family)
        if family is families.Categorical:
            return families.Categorical(p.probabilities[np.argsort(points)])
        return family.fit(points, p.probabilities)
    elif (
        family in (families.Poisson, families.Geometric)
        if p.discrete
        else (family, type(p)) == (families.Exponential, families.Gamma)
    ):
        return family.from_moments([p.mean])  # type: ignore[attr-defined]
    elif isinstance(p, families.Exponential) and family is families.Gamma:
        return families.Gamma(1, p.rate)
    elif isinstance(p, families.Bernoulli) and family is families.Categorical:
        return families.Categorical(np.array([1 - p.p, p.p]))
    elif isinstance(p, families.Categorical) and family is families.Bernoulli and len(p.probabilities) == 2:
        return families.Bernoulli(p.probabilities[1])
    raise ModelError(
        f"{described(p)} cannot be projected onto the {family.__name__} family, whose values differ"
    )


def i_projection(p: Small, family: type[Family]) -> Family:
    """The I-projection: the member q with the least KL(q || p) that a local search finds.

    Against a discrete marginal, a member is shared out among the states as the language's named distributions are.
    """
    start, continuous = m_projection(p, family), density(p)
    if continuous and family is families.Dirichlet:
        return m_projection(i_projection(p, families.Beta), family)
    within_family = (
        start is p
        or family in (families.Bernoulli, families.Categorical)
        or (continuous and continuous.beta and family is families.Beta)
        or (isinstance(p, families.Exponential) and family is families.Gamma)
    )
    if within_family:
        return start
    if continuous and isinstance(start, families.Beta):
        return _search(start, [], lambda q: LogitDensity.of(q).kl(continuous), p)  # type: ignore[arg-type]
    if continuous or reals.is_real(p) or not isinstance(p, Marginal) or family not in _BINNED:
        raise ModelError(f"there is no I-projection of {described(p)} onto the {family.__name__} family")

    values, probabilities = _points(p, family), p.probabilities

    def loss(q: Family) -> float:
        arguments = [np.asarray(value) for value in vars(q).values()]
        return relative_entropy(state_probabilities(_BINNED[family], arguments, values), probabilities)

    # KL(q || p) has a local minimum at each peak, so the highest few each get a start.
    ordered = np.pad(probabilities[order := np.argsort(values)], 1)
    peaks = np.flatnonzero((ordered[1:-1] > ordered[:-2]) & (ordered[1:-1] >= ordered[2:]))
    others = []
    for peak in peaks[np.argsort(-ordered[peaks + 1])[:5]].tolist():
        around = order[max(peak - 2, 0) : peak + 3]
        try:
            others.append(family.fit(values[around], probabilities[around]))
        except ModelError:
            continue
    return _search(start, others, loss, p)


def _search(start: Family, others: Iterable[Family], loss: Callable[[Family], float], p: Small) -> Family:
    """Nelder and Mead's method from each start: a Gaussian's mean moves in its std, and all else by factors."""
    from scipy.optimize import minimize

    def descend(origin: Family) -> tuple[float, Family]:
        fields = np.array([value for value in vars(origin).values() if np.ndim(value) == 0])

        def member(steps: np.ndarray) -> Family:
            moved = fields * np.exp(steps)
            if isinstance(origin, families.Gaussian):
                moved[0] = origin.mean + steps[0] * origin.std
            return type(origin)(*moved)

        def cost(steps: np.ndarray) -> float:
            try:
                return min(loss(member(steps)), 1e300)
            except ModelError:
                return 1e300

        simplex = np.vstack([np.zeros(len(fields)), -0.3 * np.eye(len(fields))])
        options = {"initial_simplex": simplex, "xatol": 1e-8, "fatol": 1e-12}
        found = minimize(
            cost, simplex[0], method="Nelder-Mead", bounds=[(-30, 30)] * len(fields), options=options
        )
        return found.fun, member(found.x)

    least, best = min(map(descend, (start, *others)), key=lambda end: end[0])
    if least >= 1e300:
        raise ModelError(f"every {type(start).__name__} gives probability to what {described(p)} rules out")
    return best
