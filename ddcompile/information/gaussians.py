"""Between linear Gaussian networks and the multivariate Gaussian family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from ddcompile.errors import ModelError
from ddcompile.families import MultivariateGaussian
from ddcompile.gaussian.information import joint
from ddcompile.gaussian.system import System
from ddcompile.inference.arguments import budget
from ddcompile.information.family import assigned, is_linear
from ddcompile.model.network import Network


def factorised(p: MultivariateGaussian, moment: bool) -> MultivariateGaussian:
    """With independent coordinates: the M-projection keeps the variances, the I-projection the precision's diagonal."""
    variances = p.covariance.diagonal() if moment else 1 / p.precision.diagonal()
    return MultivariateGaussian(p.mean, np.diag(variances))


def as_system(p: MultivariateGaussian, network: Network) -> System:
    """p as equations over the network's variables in their declared order, each given all before it."""
    if not network.gaussian or len(network.names) != len(p.mean):
        raise ModelError(f"a Gaussian of {len(p.mean)} coordinates is projected onto as many real variables")
    root = np.linalg.cholesky(p.precision[::-1, ::-1])[::-1, ::-1].T
    stds = 1 / root.diagonal()
    weights = scipy.sparse.csr_array(-np.tril(root * stds[:, None], -1))
    return System(network.names, weights, p.mean - weights @ p.mean, stds, np.arange(len(stds)), budget())


class GaussianFamily:
    """A linear Gaussian network as `joint`, the multivariate Gaussian over its variables in their declared order."""

    def __init__(self, network: Network, system: System) -> None:
        self.network = network
        self.linear = is_linear(network)
        self.joint = joint(system, np.arange(len(system)))

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.network.names
        return (*names, *(f"{first} * {second}" for first in names for second in names))

    @property
    def natural_parameters(self) -> np.ndarray:
        return self.joint.natural_parameters

    @property
    def log_partition(self) -> float:
        return self.joint.log_partition

    @property
    def expected_statistics(self) -> np.ndarray:
        return self.joint.expected_statistics

    def statistics(self, assignment: Mapping[str, Any]) -> np.ndarray:
        """The sufficient statistics of a value for every variable."""
        return self.joint.statistics(list(assigned(self.network, assignment).values()))

    def entropy(self) -> float:
        return self.joint.entropy()
