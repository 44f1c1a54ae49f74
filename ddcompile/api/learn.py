"""Learning from a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddcompile.api.fit import Fit
from ddcompile.api.fitting import learnt_from
from ddcompile.api.model import Model
from ddcompile.engine.runner import check_device
from ddcompile.errors import Error, EvidenceError, ModelError, listing, suggestion
from ddcompile.inference.arguments import Seed, generator, positive_count
from ddcompile.inference.expectation import event_test
from ddcompile.learning import methods
from ddcompile.learning.result import Effort, Settings
from ddcompile.model.expressions import Expression, components_of, variables_of


def learn(
    model: Model,
    table: Any = None,
    counts: str | None = None,
    *,
    method: str = "auto",
    seed: Seed = None,
    device: str = "cpu",
    memory: float | None = None,
    iterations: int | None = None,
    draws: int | None = None,
    chains: int | None = None,
    selected: Mapping[str, Any] | str | None = None,
    order_by: str | None = None,
    scheduler: str | None = None,
) -> Fit:
    """The posterior of a model's parameters given a table, as a `Fit`. Without a table, the prior.

    Missing cells and variables with no column are summed out, which assumes that values are missing at random.

    Args:
        model: A model with priors. `Model.with_priors` puts them on one that has none.
        table: A file's path, a data frame, a dict of columns or a `dataset`, with one case in each row. For an open
            loop each row is one step, and `dataset` names the columns of cases and steps.
        counts: The column that holds each row's count or weight.
        method: "exact"; "gibbs" or "nuts", which sample; "bp", which is belief propagation; "em", for the posterior
            mode; or "auto", which is exact where that is quick, and otherwise samples.
        seed: Makes a random method repeatable.
        device: "cpu" or "cuda".
        memory: The budget in bytes.
        iterations: The most steps that any method but "exact" may take.
        draws: The effective sample size that a sampler must reach.
        chains: How many chains a sampler runs.
        selected: For truncated data, a test such as "K > 0" that a case had to pass to be recorded.
        order_by: Against label switching, what a hidden variable's states ascend in, such as "P(Y=yes | Class)".
        scheduler: The address of a Dask cluster that reads a Parquet table. A Dask frame needs none.
    """
    effort = Effort(iterations, draws, chains)
    _check(model, table, counts, method, effort)
    check_device(device)
    if model.network.loop is not None:
        _check_long(method, selected, scheduler)
    settings = Settings(
        method,
        effort,
        _selection(model, selected, method),
        order_by,
        memory,
        int(seed) if isinstance(seed, int | np.integer) else None,
        counts,
    )
    return Fit(learnt_from(model.network, table, settings, generator(seed), device, scheduler))


def _check(model: Any, table: Any, counts: Any, method: Any, effort: Effort) -> None:
    if not isinstance(model, Model):
        from ddcompile.api.structure import Structure

        hint = "; pass its .model" if isinstance(model, Structure) else ""
        raise Error(
            f"learn takes a Model, from ddc.load or ddc.parse, and not a {type(model).__name__}{hint}"
        )
    if model.network.gaussian:
        raise ModelError(
            "this linear Gaussian network has nothing to learn; declare its coefficients and scales as parameters, "
            "as in: parameter b ~ normal(0, 10)"
        )
    if not model.network.parameters:
        raise ModelError(
            "this model has nothing to learn, since all its probabilities are fixed; "
            "put priors on them with model.with_priors(1.0), or write dirichlet(...) in its rows"
        )
    if method not in methods.METHODS:
        hint = suggestion(method, methods.METHODS)
        raise Error(f"method is one of {listing(methods.METHODS)}, not {method!r}{hint}")
    if table is None and counts is not None:
        raise EvidenceError("counts= names a column of the table, which was not given")
    for name, number in effort._asdict().items():
        if number is not None:
            positive_count(name, number, Error)


def _check_long(method: str, selected: object, scheduler: str | None) -> None:
    if method == "bp":
        raise ModelError("method='bp' cannot learn a model with an open loop; use method='auto' or 'em'")
    if selected is not None:
        raise ModelError(
            "selected= cannot take a model with an open loop; use model.unroll(steps), with a column for each step"
        )
    if scheduler:
        raise ModelError(
            "a cluster cannot learn a model with an open loop, whose cases span rows; omit scheduler="
        )


def _selection(model: Model, selected: Mapping[str, Any] | str | None, method: str) -> Expression | None:
    if selected is None:
        return None
    if not isinstance(selected, Mapping | str):
        raise EvidenceError(f"selected is a test, such as 'K > 0', and not {selected!r}")
    if method == "bp":
        raise Error("method='bp' cannot learn from a selected sample; use method='auto'")
    test = event_test(model.network, selected)
    if components := components_of(test):
        raise EvidenceError(f"selected is a test of a case's variables, and {components[0]} is a parameter")
    for name in variables_of(test):
        linear = model.network.normals[name].linear if name in model.network.normals else ()
        for needed in (*model.network.requirements.get(name, ()), *linear):
            if needed not in model.network.inputs:
                raise EvidenceError(
                    f"selected cannot test {name}, since its chance of passing differs with {needed}, "
                    "which is measured and no input"
                )
    return test
