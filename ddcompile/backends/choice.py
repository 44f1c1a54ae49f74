"""The back end for a model and the arguments of `compile`."""

from __future__ import annotations

import functools

from ddcompile.backends.base import Backend
from ddcompile.backends.discrete import DiscreteBackend
from ddcompile.backends.wrapper import Make, TargetedBackend
from ddcompile.compiler.cache import Cache
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import budget
from ddcompile.model.binding import needs_binding


def backend_for(source: SavedCircuit, relaxing: bool = False) -> Backend:
    """With `relaxing`, a network that is too wide has edges deleted, once it is pruned for any targets."""
    network = source.network
    make: Make = DiscreteBackend
    cache, data = Cache(budget(source.memory)), None
    if network.gaussian:
        from ddcompile.backends.gaussian import GaussianBackend

        make = GaussianBackend
    elif source.cases is not None:
        from ddcompile.parameters.cases import DataLikelihood

        data = DataLikelihood.of(network, source.cases, cache.memory)
        make = functools.partial(DiscreteBackend, data=data)
    if needs_binding(network):
        from ddcompile.backends.averaging import with_measurements

        make = functools.partial(with_measurements, make)
    if relaxing:
        from ddcompile.backends.relaxed import exact_or_relaxed

        make = functools.partial(exact_or_relaxed, make)
    if network.loop is not None:
        from ddcompile.backends.looped import LoopBackend, UnrolledBackend
        from ddcompile.data.statespace import columns_of

        return (
            UnrolledBackend(source, cache, make)
            if network.gaussian and not columns_of(network)
            else LoopBackend(source, cache, make, data)
        )
    return make(source, cache) if source.targets is None else TargetedBackend(source, cache, make)
