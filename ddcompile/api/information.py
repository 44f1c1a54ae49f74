"""KL divergence, projections and the exponential-family view, for whatever kind of distribution is given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ddcompile import families
from ddcompile.api.circuit import Circuit
from ddcompile.api.model import Model
from ddcompile.api.posterior import Posterior
from ddcompile.backends.base import APPROXIMATE
from ddcompile.backends.gaussian import GaussianAnswers
from ddcompile.errors import ModelError, TooLargeError, listing
from ddcompile.families import Family, MultivariateGaussian
from ddcompile.gaussian import information as gaussian_information
from ddcompile.gaussian import projection as gaussian_projection
from ddcompile.gaussian.system import System
from ddcompile.inference.estimates import Estimate
from ddcompile.inference.results import Joint, Marginal
from ddcompile.information import gaussians, marginals, moments, parameters, variational
from ddcompile.information.distribution import JointDistribution
from ddcompile.information.divergence import divergence
from ddcompile.information.family import NetworkFamily
from ddcompile.information.matching import match
from ddcompile.information.parameters import WholeParameter
from ddcompile.information.parts import Names, part, suited
from ddcompile.information.structure import SIDES, with_graph
from ddcompile.model.binding import needs_binding, not_discrete_error
from ddcompile.model.network import Network
from ddcompile.render.sheets import Section

Subject = Model | Circuit | Posterior | Marginal | Family

if TYPE_CHECKING:
    import networkx as nx

    Onto: TypeAlias = Model | nx.Graph | type[Family] | None

_NETWORKS = (JointDistribution, GaussianAnswers)


class Projection(Model):
    """The member of a structure that is nearest to a distribution. `converged` says whether the search settled."""

    def __init__(self, network: Network, kl: float | TooLargeError, converged: bool) -> None:
        super().__init__(network)
        self._kl, self.converged = kl, converged

    @property
    def kl(self) -> float:
        """What was minimised, in nats: KL(p || this) for an M-projection, and KL(this || p) for an I-projection."""
        if isinstance(self._kl, TooLargeError):
            raise self._kl.reworded()
        return self._kl

    @property
    def _loss(self) -> str:
        kl = "KL too wide to compute" if isinstance(self._kl, TooLargeError) else f"KL {self._kl:.6g} nats"
        return kl if self.converged else f"{kl}, did NOT converge"

    def _sections(self) -> list[Section]:
        return [f"Projection: {self._loss}", *super()._sections()]

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {self._loss}>"


def _distribution(given: Any) -> Any:
    """What the information layer computes with."""
    if isinstance(given, Posterior):
        return given.answers.distribution()
    if isinstance(given, Model):
        if needs_binding(given.network):
            raise not_discrete_error(given.network, "KL or a projection")
        return given._prior
    if isinstance(given, Circuit):
        return _distribution(given._prior)
    if getattr(given, "measured", False):
        raise ModelError(f"{given.name} is measured, and its predictive mixture has no KL or projection")
    if isinstance(given, Estimate) and not given.exact:
        raise ModelError(f"{marginals.described(given)} {APPROXIMATE}")
    if isinstance(given, Marginal | Family):
        return given
    if isinstance(given, NetworkFamily | gaussians.GaussianFamily):
        return given.distribution if isinstance(given, NetworkFamily) else given.joint
    raise ModelError(
        f"a model, circuit, posterior, marginal or family member is needed, not a {type(given).__name__}"
    )


def _listed(of: object) -> Names | None:
    if isinstance(of, Iterable) and not isinstance(of, str):
        return list(of)
    return None if of is None else str(of)


def _default_part(p: JointDistribution | GaussianAnswers, family: type[Family]) -> Names:
    observed = (
        p.findings() if isinstance(p, GaussianAnswers) else [p.network.names[v] for v in p.evidence.known]
    )
    return suited(p.network, observed, family)


def _marginalised(p: Any, of: Names | None, other: Any) -> Any:
    """The part of a network that `of` names or, failing that, that a marginal is about or a family suits."""
    if not isinstance(p, _NETWORKS):
        return p
    if of is None and isinstance(other, Marginal):
        of = [variable.name for variable in other.variables] if isinstance(other, Joint) else other.name
    elif of is None:
        of = _default_part(p, other if isinstance(other, type) else type(other))
    if isinstance(p, JointDistribution):
        return part(p, of)
    return p.marginal(of) if isinstance(of, str) else p.joint(of)


def _refuse_pruned(first: Network, second: Network) -> None:
    if lacking := sorted((first.left_out & set(second.names)) | (second.left_out & set(first.names))):
        raise ModelError(
            f"one side leaves {listing(lacking)} out; add to its compile(targets=[...]), or compare a part with of=..."
        )


def kl(p: Subject, q: Subject, *, of: Names | None = None) -> float:
    """KL(p || q) in nats, which is inf where q rules out something that p allows.

    Each side is a model, circuit, posterior, marginal or family member. Two networks are compared over all their
    variables, unless `of` names a variable, a list of them, a parameter or a component.
    """
    first, second = _distribution(p), _distribution(q)
    if of is None and isinstance(first, _NETWORKS) and isinstance(second, _NETWORKS):
        if first.network.left_out != second.network.left_out:
            _refuse_pruned(first.network, second.network)
        if isinstance(first, JointDistribution) and isinstance(second, JointDistribution):
            return divergence(first, second)
        match(first.network.variables.values(), second.network.variables.values())
        return gaussian_information.kl(first.system, second.system)  # type: ignore[union-attr]
    if of is not None and not (isinstance(first, _NETWORKS) or isinstance(second, _NETWORKS)):
        raise ModelError("of= names a part of a model, circuit or posterior, and neither side is one")
    of = _listed(of)
    first, second = _marginalised(first, of, second), _marginalised(second, of, first)
    if not (isinstance(first, WholeParameter) or isinstance(second, WholeParameter)):
        return marginals.divergence(first, second)
    if not all(isinstance(side, WholeParameter | families.Dirichlet) for side in (first, second)):
        raise ModelError("a whole parameter is compared with a Dirichlet, or with another whole parameter")
    return parameters.divergence(first, second)


def _onto_family(p: Any, family: type[Family], of: Names | None, moment: bool) -> Family:
    if isinstance(p, JointDistribution) and family is MultivariateGaussian and moment:
        places = p.network.positions(_default_part(p, family) if of is None else of)
        values = [marginals.numbers(p.network.variables[p.network.names[place]], family) for place in places]
        return MultivariateGaussian(*moments.mean_and_covariance(p, places, values))
    p = _marginalised(p, of, family)
    if not isinstance(p, WholeParameter):
        return (marginals.m_projection if moment else marginals.i_projection)(p, family)
    if family is not families.Dirichlet:
        raise ModelError(
            f"all of {p.name} is projected onto a Dirichlet; for a {family.__name__}, name a component"
        )
    return (parameters.m_projection if moment else parameters.i_projection)(p)


def _onto_structure(p: Any, onto: Network | None, moment: bool) -> Projection | Family:
    if isinstance(p, Family) and onto is None and np.ndim(p.mean) == 0:  # type: ignore[attr-defined]
        return p
    if isinstance(p, MultivariateGaussian):
        if onto is None:
            return gaussians.factorised(p, moment)
        p = gaussians.as_system(p, onto)
    elif isinstance(p, GaussianAnswers):
        match(p.network.variables.values(), (onto or p.network).variables.values(), SIDES)
        p = p.system
    if isinstance(p, System):
        return Projection(
            *(gaussian_projection.m_project if moment else gaussian_projection.i_project)(p, onto)
        )
    if isinstance(p, JointDistribution):
        return Projection(*(moments.m_projection if moment else variational.i_projection)(p, onto))
    raise ModelError(f"{marginals.described(p)} is projected onto a family, such as onto=families.Gaussian")


def _project(p: Subject, onto: Any, of: Names | None, moment: bool) -> Any:
    subject, of = _distribution(p), _listed(of)
    if of is not None and not isinstance(subject, _NETWORKS):
        raise ModelError("of= names a part of a model, circuit or posterior, and this is none of them")
    if isinstance(onto, Family):
        onto = onto._family()
    if isinstance(onto, type) and issubclass(onto, Family) and onto is not Family:
        return _onto_family(subject, onto, of, moment)
    subject = subject if of is None else _marginalised(subject, of, None)
    if isinstance(subject, Marginal) and not isinstance(subject, Estimate):
        subject = JointDistribution(marginals.as_network(subject))
    if onto is None or isinstance(onto, Model):
        return _onto_structure(subject, onto.network if onto else None, moment)
    import networkx as nx

    if not (isinstance(onto, nx.Graph) and isinstance(subject, _NETWORKS)):
        raise ModelError(
            "onto= is a model, a family such as families.Gaussian, or a networkx graph over a network's "
            f"variables, not a {type(onto).__name__}"
        )
    return _onto_structure(subject, with_graph(subject.network, onto), moment)


def m_project(p: Subject, onto: Onto = None, *, of: Names | None = None) -> Any:
    """The moment projection: the q with the least KL(p || q), which has p's expected sufficient statistics.

    `onto` is a networkx graph or a model (by default no edges), which gives a `Projection`, or a family, which
    gives a member. `of` projects only the variable, variables, parameter or component that it names.
    """
    return _project(p, onto, of, moment=True)


def i_project(p: Subject, onto: Onto = None, *, of: Names | None = None) -> Any:
    """The information projection: a q with locally the least KL(q || p). Onto no edges, it is mean field.

    It takes the arguments of `m_project`, and is never worse than that by this measure.
    """
    return _project(p, onto, of, moment=False)
