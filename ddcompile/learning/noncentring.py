"""Partial non-centring: the data's precision for each pooled coordinate, which says how far to centre it."""

from __future__ import annotations

import numpy as np

from ddcompile.learning.target import Target

PROBES = 64  # draws at which the data's curvature is measured
NUDGE = 1e-4  # of a coordinate, for that measurement


def tune_noncentring(target: Target, values: np.ndarray, random: np.random.Generator) -> None:
    """Change the target's `Coordinates.settings` to suit these draws, which have axes (draw, component).

    All the coordinates of a level are nudged at once, with random signs (Hutchinson, 1989). The lowest level comes
    first, so that what it passes up is measured with its own coordinates held still.
    """
    coordinates = target.coordinates
    settings = coordinates.settings
    probes = values[:: -(-len(values) // PROBES)]
    free = coordinates.free(probes)
    centres, precisions = np.zeros((2, *free.shape))
    for at, centre, precision in coordinates.priors(probes):
        centres[:, at] = centre
        precisions[:, at] = precision
    for at in reversed(coordinates.pooled):
        middle = target.unconstrained(probes)
        nudges = np.zeros_like(middle)
        nudges[:, at] = random.choice([-NUDGE, NUDGE], (len(middle), len(at)))
        below, above = (target.gradient(middle + sign * nudges)[1][:, at] for sign in (-1, 1))
        joint = precisions[:, at] + settings[at]
        strengths = (below - above) / (2 * nudges[:, at]) * joint - precisions[:, at]
        slopes = (below + above) / 2 * np.sqrt(joint) + precisions[:, at] * (free - centres)[:, at]
        # Where the prior is tight, it drowns the data's share.
        weights = joint**-2.0 / (joint**-2.0).sum(axis=0)
        strength = (weights * strengths).sum(axis=0).clip(0)
        pull = (weights * (slopes + strength * free[:, at])).sum(axis=0) * (strength > 0)
        sound = np.isfinite(strength + pull)
        settings[at[sound]] = strength[sound]
        settings[at[sound] + coordinates.continuous] = pull[sound]
