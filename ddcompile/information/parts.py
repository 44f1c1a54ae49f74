"""The part of a model that a question is about: named with `of=`, or the only one that suits a family."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ddcompile import families
from ddcompile.errors import EvidenceError, listing
from ddcompile.inference.joint_marginals import joint
from ddcompile.inference.parameters import marginal
from ddcompile.inference.results import Marginal
from ddcompile.information.distribution import JointDistribution
from ddcompile.information.parameters import WholeParameter
from ddcompile.model.network import Network

Names = Iterable[str] | str


def part(p: JointDistribution, of: Names) -> Marginal | WholeParameter:
    """A variable, several, a component, or a whole parameter. One of two components stands for both."""
    if not isinstance(of, str):
        return joint(p.conditioned, of)
    if (parameter := p.network.parameters.get(of)) is None:
        return marginal(p.conditioned, of)
    if len(parameter.components) > 2:
        return WholeParameter(p.conditioned, of)
    return marginal(p.conditioned, parameter.components[0])


def suited(network: Network, observed: Collection[str], family: type[families.Family]) -> Names:
    """The one part of a model that a family can describe."""
    unknown = [variable for name, variable in network.variables.items() if name not in observed]
    numeric = [variable.name for variable in unknown if variable.numbers is not None]
    pairs = [name for name, parameter in network.parameters.items() if len(parameter.components) == 2]
    if issubclass(family, families.MultivariateGaussian):
        return [variable.name for variable in unknown]
    if family is families.Dirichlet:
        kind, found = "parameter", [name for name, each in network.parameters.items() if each.simplex]
    elif family is families.Beta:
        kind, found = "parameter of two components", pairs
    elif family in (families.Bernoulli, families.Categorical):
        kind, found = "unobserved variable", [variable.name for variable in unknown]
    else:
        scalars = [
            name
            for name, each in network.parameters.items()
            if len(each.components) <= 2 and (each.domain is not None) == family.discrete
        ]
        kind, found = "unobserved numeric variable", numeric or scalars
    if len(found) == 1:
        return found[0]
    there = f"{len(found):,}: {listing(found)}" if found else "none"
    raise EvidenceError(
        f"a {family.__name__} describes one {kind}, and this model has {there}; name what is meant with of=..."
    )
