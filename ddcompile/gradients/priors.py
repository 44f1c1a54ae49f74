"""The priors as expressions for a tape, in forms that keep their digits however large a learnt concentration is.

The usual forms are differences of log gammas, which are noise past 1e13. A chain that strays there stays.
"""

from __future__ import annotations

from collections.abc import Sequence

from ddcompile.model.densities import complement, log_density, log_dirichlet, log_gamma, log_of, log_power
from ddcompile.model.expressions import (
    STIRLING_FROM,
    Component,
    Expression,
    Number,
    components_of,
    minus,
    operation,
    plus,
    times,
)
from ddcompile.model.statements import FormulaRow, Named, Parameter


def log_prior(parameter: Parameter) -> Expression:
    """ln of a continuous parameter's density, given the others and without any constraint."""
    prior = parameter.prior
    assert not isinstance(prior, FormulaRow)
    itself = Component(parameter.name)
    if prior is not None and not parameter.simplex:
        if prior.distribution == "gamma" and components_of(prior.arguments[0]):
            return _saddle_point_gamma(itself, *prior.arguments)
        return log_density(prior, itself)
    values = [Component(name) if name else complement(itself) for name in parameter.components]
    pseudo_counts = prior.arguments if prior else tuple(map(Number, parameter.pseudo_counts))
    if components_of(*pseudo_counts):
        return _saddle_point_dirichlet(values, pseudo_counts)
    return log_dirichlet(values, pseudo_counts)


def _saddle_point_gamma(x: Expression, shape: Expression, rate: Expression) -> Expression:
    """The density of ln x is its peak less a deviance, which is small wherever x is probable."""
    gap = plus(log_of(x), log_of(rate), minus(log_of(shape)))
    deviance = times(shape, operation("exp_remainder", gap))
    return plus(_log_peak(shape), minus(deviance), minus(log_of(x)))


def _saddle_point_dirichlet(values: Sequence[Expression], pseudo_counts: Sequence[Expression]) -> Expression:
    """Independent gammas, given that they add to one."""
    concentration = plus(*pseudo_counts)
    pairs = zip(values, pseudo_counts, strict=True)
    gammas = (_saddle_point_gamma(value, count, concentration) for value, count in pairs)
    return plus(*gammas, minus(_log_peak(concentration)))


def _log_peak(shape: Expression) -> Expression:
    """ln of shape ^ shape / (e ^ shape * Gamma(shape)), which Stirling's series continues where those cancel."""
    near = operation("min", shape, STIRLING_FROM)
    far = operation("/", operation("max", shape, STIRLING_FROM), STIRLING_FROM)
    beyond = plus(times(0.5, log_of(far)), times(complement(operation("/", 1, far)), 1 / 12 / STIRLING_FROM))
    return plus(log_power(near, near), minus(near), minus(log_gamma(near)), beyond)


def _log_rising(start: Expression, count: Expression) -> Expression:
    """ln of Gamma(start + count) / Gamma(start), which keeps its digits however large the start is."""
    return plus(operation("lgamma_ratio", start, count), log_power(start, count))


def log_conjugate_integral(prior: Named, gains: Sequence[Expression]) -> Expression:
    """ln of the prior mean of a likelihood that adds these `gains` to the prior's arguments.

    For a Dirichlet that is the product of x ^ count, and for a gamma x ^ events * exp(-time * x).
    """
    if prior.distribution == "dirichlet":
        whole = _log_rising(plus(*prior.arguments), plus(*gains))
        return plus(*map(_log_rising, prior.arguments, gains), minus(whole))
    shape, rate = prior.arguments
    events, time = gains
    growth = operation("log1p", operation("/", time, rate))
    return plus(
        _log_rising(shape, events), minus(times(shape, growth)), minus(log_power(plus(rate, time), events))
    )
