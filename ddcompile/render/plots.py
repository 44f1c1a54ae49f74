"""Distributions, intervals and series, drawn with Matplotlib."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ddcompile.errors import Error, TooLargeError
from ddcompile.render.style import BLUE, ORANGE, PALE_GREY, SERIES_COLOURS, VERMILION, printable
from ddcompile.render.summaries import (
    Belief,
    DiscreteBelief,
    Estimated,
    binned,
    has_mean,
    is_discrete,
    likeliest_positions,
    numeric_states,
    state_name,
    summarise,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ddcompile.model.network import Network

MOST_LINES = 1000  # of a tornado plot, each with its own label
MOST_LABELLED = 40  # intervals, which fill a page; more of them share that height and are labelled in groups
MOST_INTERVALS = 5000  # several to a pixel
LONGEST_LABEL = 60
MOST_BARS = 30
MOST_STEPS = 1000  # that a series shows singly: about one for each pixel
POINTS = 600  # along a curve
UNLIKE = 30  # the ratio of two parameters' sizes beyond which one axis shows both only if it is logarithmic
MOST_DECADES = 6  # on such an axis
TAIL = 0.005  # the probability at each end of a curve that may be cut off, if it lies far out


def _prepared(axes: Axes | None, width: float, height: float) -> Axes:
    """The given axes, or those of a new figure of this size in inches."""
    if axes is None:
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise Error("plots need Matplotlib: pip install 'ddcompile[plot]'") from error
        axes = plt.subplots(figsize=(width, height), layout="constrained")[1]
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _label(name: object, longest: int = LONGEST_LABEL) -> str:
    # Matplotlib reads what lies between two dollar signs as a formula.
    return printable(name, longest).replace("$", r"\$")


def _lines(axes: Axes | None, names: list[object], longest: int = LONGEST_LABEL) -> Axes:
    """Axes with a labelled line for each name, from the top down."""
    labels = [_label(name, longest) for name in names]
    axes = _prepared(axes, 5 + 0.08 * max(map(len, labels)), 1.1 + 0.28 * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="x", color=PALE_GREY)
    axes.set_axisbelow(True)
    return axes


def _grouped_lines(axes: Axes | None, names: list[str]) -> Axes:
    """Axes with a band for each run of lines of one CPT or one stem, and as many labels as have room."""
    stems = (re.split(r"[=\[]", name.removeprefix("P("))[0] for name in names)
    runs = [(stem, len(list(run))) for stem, run in itertools.groupby(stems)]
    ends = np.cumsum([0, *(count for _, count in runs)]) - 0.5
    places: list[float] = []
    labels: list[object] = []
    for (stem, count), middle in zip(runs, (ends[:-1] + ends[1:]) / 2, strict=True):
        if not places or middle - places[-1] >= len(names) / (2 * MOST_LABELLED):
            places.append(middle)
            labels.append(f"{stem} ({count:,})" if count > 1 else stem)
    axes = _lines(_prepared(axes, 7, 12), labels)
    axes.set_yticks(places, list(map(_label, labels)), fontsize=8)
    axes.set_ylim(ends[-1], ends[0])
    for start, stop in zip(ends[1::2], ends[2::2], strict=False):
        axes.axhspan(start, stop, color=PALE_GREY, linewidth=0, zorder=0)
    axes.set_title(
        f"{len(names):,} estimates. To label each, plot up to {MOST_LABELLED} by name.", fontsize=10
    )
    return axes


def one_side(network: Network, name: str) -> str:
    """The name or, for a Dirichlet with two components, that of the second, since the first is its mirror image."""
    components = (
        network.parameters[name].components if isinstance(name, str) and name in network.parameters else ()
    )
    return (components[1] or name) if len(components) == 2 else name


def plot_intervals(estimates: Mapping[str, Estimated], axes: Axes | None = None) -> Axes:
    """A line per estimate: a dot at its mean and, unless it is a point estimate, its 95% interval.

    One without a finite mean has its dot at the median. One whose states are names has no line.
    """
    if not estimates:
        raise Error("there are no parameters to plot")
    first = next(iter(estimates))
    if not (estimates := {name: each for name, each in estimates.items() if has_mean(each)}):
        raise Error(
            f"the states of {first} are names, so it has no interval; use fit.parameters()[{first!r}].plot()"
        )
    if len(estimates) > MOST_INTERVALS:
        raise TooLargeError(
            f"a plot holds {MOST_INTERVALS:,} intervals, not {len(estimates):,}", advice="Plot some by name."
        )
    summaries = list(map(summarise, estimates.values()))
    crowding = max(len(estimates) / MOST_LABELLED, 1)
    axes = _grouped_lines(axes, list(estimates)) if crowding > 1 else _lines(axes, list(estimates))
    spread = [(line, *summary.interval) for line, summary in enumerate(summaries) if summary.interval]
    if spread:
        axes.hlines(*zip(*spread, strict=True), color=BLUE, linewidth=2 / crowding**0.5)
    dots = [
        summary.mean if np.isfinite(summary.mean) else getattr(estimate, "median", np.nan)
        for summary, estimate in zip(summaries, estimates.values(), strict=True)
    ]
    axes.plot(dots, range(len(dots)), "o", color=BLUE, markersize=6 / crowding**0.5)
    sizes = np.array([np.abs(summary.interval or summary.mean).max() for summary in summaries])
    least = max(sizes.min(), sizes.max() * 10.0**-MOST_DECADES)
    if sizes.max() > max(UNLIKE * least, 1):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)))
        axes.autoscale(axis="x")
    axes.set_xlabel("mean and 95% interval" if spread else "estimate")
    return axes


def plot_tornado(
    swings: Mapping[str, tuple[float, float]], base: float, spread: float, axes: Axes | None = None
) -> Axes:
    """A line per entry, with bars from `base` to the probability when the entry is lowered and when it is raised."""
    if not swings:
        raise Error("no entry moves the event's probability, so there is nothing to plot")
    if len(swings) > MOST_LINES:
        raise TooLargeError(f"a plot holds {MOST_LINES:,} lines, not {len(swings):,}", advice="Lower count.")
    axes = _lines(axes, list(swings), 2 * LONGEST_LABEL)  # An entry's name lists its parents' states.
    ends = np.array(list(swings.values())).T
    for reached, colour, word in zip(ends, (ORANGE, BLUE), ("lower", "higher"), strict=True):
        axes.barh(
            range(len(swings)), reached - base, left=base, color=colour, label=f"{100 * spread:g}% {word}"
        )
    axes.axvline(base, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_xlabel("probability of the event")
    axes.legend(frameon=False, loc="lower right")
    return axes


def plot_distribution(
    name: str, belief: Belief, prior: Belief | None = None, axes: Axes | None = None
) -> Axes:
    """Bars for a few states or for named ones, and a curve for many numbers. A prior is drawn beside it."""
    if not (prior is None or is_discrete(prior) or hasattr(type(prior), "interval")):
        raise Error(f"prior is a marginal, such as circuit.given().marginal({name!r}), not {prior!r}")
    beliefs = {"posterior": belief} | ({} if prior is None else {"prior": prior})
    discrete = list(filter(is_discrete, beliefs.values()))
    alike = len(discrete) == len(beliefs) and discrete[0].states == discrete[-1].states
    named = any(numeric_states(distribution) is None for distribution in discrete)
    if named and not alike:
        raise Error(f"the prior's states are not those of {name}")
    if named or (alike and len(discrete[0].states) <= MOST_BARS):
        axes = _bars(dict(zip(beliefs, discrete, strict=True)), axes)
        axes.set_title(_label(name))
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    else:
        axes = _curves(beliefs, axes)
        axes.set_xlabel(_label(name))
        place = {"loc": "best"}
    if prior is not None:
        axes.legend(frameon=False, **place)
    return axes


def plot_series(
    name: str, first: int, answers: np.ndarray, states: Sequence[object], axes: Axes | None = None
) -> Axes:
    """`answers` has axes (step, state), and is stacked. Without `states` it has each step's mean and std."""
    if not len(answers):
        raise Error(f"there is no step of {name} to plot: give a series as evidence, even one of None")
    axes = _prepared(axes, 8, 3)
    width = -(-len(answers) // MOST_STEPS)
    starts = np.arange(0, len(answers), width)
    edges = first - 0.5 + np.append(starts, len(answers))

    def averaged(values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return np.add.reduceat(np.where(known, values, 0), starts) / np.add.reduceat(known * 1.0, starts)

    if states:
        shares = np.nan_to_num(averaged(answers))
        labels = [state_name(state) for state in states]
        if len(states) > len(SERIES_COLOURS):
            shown = likeliest_positions(shares.sum(axis=0), len(SERIES_COLOURS) - 1)
            labels = [*(labels[at] for at in shown), f"{len(states) - len(shown):,} others"]
            shares = np.column_stack([shares[:, shown], np.delete(shares, shown, axis=1).sum(axis=1)])
        tops = shares.cumsum(axis=1)
        bands = [
            axes.stairs(top, edges, baseline=top - share, fill=True, color=colour, linewidth=0)
            for top, share, colour in zip(tops.T, shares.T, SERIES_COLOURS, strict=False)
        ]
        axes.legend(
            bands[::-1],
            list(map(_label, labels[::-1])),
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
        axes.set(ylim=(0, 1), ylabel="probability", title=_label(name))
    else:
        means, stds = answers.T
        places = (edges[:-1] + edges[1:]) / 2
        low, high = np.fmin.reduceat(means - 2 * stds, starts), np.fmax.reduceat(means + 2 * stds, starts)
        axes.stairs(high, edges, baseline=low, fill=True, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(places, averaged(means), color=BLUE)
        if width == 1:
            axes.plot(places[stds == 0], means[stds == 0], "o", color=VERMILION, markersize=3)
        axes.use_sticky_edges = False
        axes.set(ylabel="mean and 2 std", title=_label(name))
    axes.set(xlim=(edges[0], edges[-1]), xlabel="step" if width == 1 else f"step, in averages of {width:,}")
    axes.locator_params(axis="x", integer=True)
    return axes


def _bars(distributions: dict[str, DiscreteBelief], axes: Axes | None) -> Axes:
    states, probabilities = distributions["posterior"].states, distributions["posterior"].probabilities
    shown = likeliest_positions(probabilities, MOST_BARS)
    axes, height = _lines(axes, [state_name(states[place]) for place in shown]), 0.76 / len(distributions)
    looks: list[dict[str, Any]] = [{"color": BLUE}, {"color": "white", "edgecolor": ORANGE, "hatch": "////"}]
    for number, (label, distribution) in enumerate(distributions.items()):
        places = np.arange(len(shown)) + (number + 0.5) * height - 0.38
        axes.barh(places, distribution.probabilities[shown], height, label=label, **looks[number])
    axes.set_xlabel(
        "probability" if len(shown) == len(states) else f"probability of the likeliest of {len(states):,}"
    )
    return axes


def _curves(beliefs: dict[str, Belief], axes: Axes | None) -> Axes:
    axes = _prepared(axes, 6, 3.4)
    for label, belief in beliefs.items():
        places, heights = _density(belief)
        if label == "prior":
            axes.plot(places, heights, "--", color=ORANGE, label=label)
        else:
            axes.plot(places, heights, color=BLUE, label=label)
            axes.fill_between(places, heights, color=BLUE, alpha=0.15, linewidth=0)
    axes.set_ylabel("density")
    axes.locator_params(axis="x", nbins=6)
    axes.set_ylim(bottom=0)
    return axes


def _density(belief: Belief) -> tuple[np.ndarray, np.ndarray]:
    """Probability per unit, where there is any to see. A real variable is normal."""
    if not is_discrete(belief):
        mean, std = cast(Estimated, belief).mean, cast(Estimated, belief).std
        if not std:
            return np.array([mean, mean]), np.array([0, 1])
        scores = np.linspace(-4.5, 4.5, POINTS)
        return mean + std * scores, np.exp(-(scores**2) / 2) / (std * np.sqrt(2 * np.pi))
    values = np.array(belief.states, float)
    low, high = _window(values, belief.probabilities)
    # Draws are spaced at random, unless they lie on a grid and so repeat.
    if low < high and 0 < (draws := getattr(belief, "sample_size", 0)) < 4 * len(values):
        # Shifted first, since draws may differ only in their last digits.
        bins = round(1.5 * draws ** (1 / 3))
        shares, edges = np.histogram(values - low, bins, (0, high - low), weights=belief.probabilities)
        return low + (edges[:-1] + edges[1:]) / 2, shares / np.diff(edges)
    firsts, lasts, probabilities = np.transpose(binned(values, belief.probabilities, POINTS))
    places = (firsts + lasts) / 2
    if len(places) == 1:
        return places.repeat(2), np.array([0, 1])
    widths = np.gradient(places)
    # Where cells change width their edges are not halfway between points, but the distribution function is right.
    below = probabilities.cumsum() - probabilities / 2
    even = np.allclose(widths, widths[0], atol=0)
    heights = probabilities / widths if even else np.gradient(below, places, edge_order=2).clip(0)
    shown = (lasts >= low) & (firsts <= high)
    return places[shown], heights[shown]


def _window(values: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """The range of the values, without a heavy tail that would squeeze all the rest into a spike."""
    order = np.argsort(values)
    low, high = values[order[probabilities[order].cumsum().searchsorted([TAIL, 1 - TAIL])]]
    margin = (high - low) / 2 or np.inf
    return max(low - margin, values.min()), min(high + margin, values.max())
