"""How well a fit explains its data, and its draws for other tools."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.api.names import parameters_named
from ddcompile.inference.arguments import as_list
from ddcompile.inference.estimates import Estimate
from ddcompile.learning.result import Learnt

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from ddcompile.learning.bridge import MarginalLikelihood


class Assessment:
    """A part of `Fit`."""

    _learnt: Learnt

    def parameters(self) -> Mapping[str, Estimate]:
        raise NotImplementedError

    def marginal_likelihood(self) -> MarginalLikelihood:
        """ln P(the rows, in their order | their inputs) as `.log`, with its standard `.error` in nats.

        An exact fit knows it, and its error is 0. A sampled fit estimates it by bridge sampling. If that estimate
        cannot be trusted its error is infinite, and `.doubt` says why.
        """
        return self._marginal_likelihood

    @cached_property
    def _marginal_likelihood(self) -> MarginalLikelihood:
        from ddcompile.learning.marginal_likelihood import marginal_likelihood

        return marginal_likelihood(self._learnt)

    def _chains(self) -> np.ndarray:
        """The same on every call, with axes (chain, draw, component)."""
        return self._learnt.result.chains(np.random.default_rng([self._learnt.seed, 3]))

    def to_pandas(self) -> pd.DataFrame:
        """A row for each draw, with the columns `chain` and `draw`, and one for each component.

        These are a sampler's own chains. An exact fit makes independent draws.
        """
        from ddcompile.api.export import to_pandas

        return to_pandas(self._learnt.result, self._chains())

    def to_arviz(self, log_likelihood: bool = True) -> Any:
        """The draws of `to_pandas` for ArviZ, with indexed parameters as arrays, and any divergences.

        Unless `log_likelihood` is false it also has the cases, and each one's log likelihood at each draw, with its
        hidden values summed out.
        """
        from ddcompile.api.export import to_arviz

        return to_arviz(self._learnt, self._chains(), log_likelihood)

    def plot(self, names: Iterable[str] | str | None = None, axes: Axes | None = None) -> Axes:
        """The mean and 95% interval of the named parameters or components, or of all, with Matplotlib.

        A variable's name, or its CPT's as in "P(Wet | Rain)", stands for the parameters in its rows.
        Of a parameter with two components only the second is drawn, unless the first is named.
        """
        from ddcompile.render.plots import one_side, plot_intervals

        network = self._learnt.result.space.declared
        asked: Iterable[str] = network.parameters
        if names is not None:
            asked = (each for name in as_list(names) for each in parameters_named(network, name))
        _, chosen = network.resolve(one_side(network, name) for name in asked)
        estimates = self.parameters()
        return plot_intervals({name: estimates[name] for name in chosen}, axes)
