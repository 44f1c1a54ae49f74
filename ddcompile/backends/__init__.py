"""What stands behind a `Circuit` and its `Posterior`. `choice.py` picks one for a model.

Four answer for themselves: `discrete`, `gaussian`, `relaxed` and `monte_carlo`. The others derive a network
from the evidence or the length of a series, and ask one of those about it.
"""
