"""What summing parameters out may spend."""

from __future__ import annotations

from typing import NamedTuple

from ddcompile.errors import TooLargeError

# Work is counted, never timed, so that the same job is answered or refused on every machine. Its unit is about a
# nanosecond of one core.
MOST_WORK = 1.5e10  # for a question that has no other way to be answered
WORK_BEFORE_SAMPLING = 2.5e9  # where sampling is the alternative
WORK_BEFORE_NUTS = 4e8  # where the alternative is a sampler with gradients, which takes about as long
TERM_WORK = 30  # one term of a product of polynomials
ENTRY_WORK = 300  # one entry of a table over grids or counts
MULTIPLY_ADD_WORK = 4  # in the upward pass, with its share of the downward one

USE_GIBBS = "Sample the posterior with ddc.learn(method='gibbs')."
USE_NUTS = "Sample the posterior with ddc.learn(method='nuts')."


def too_much_hidden(variables: list[str]) -> TooLargeError:
    message = "too much is hidden in the data to sum out exactly"
    return TooLargeError(message, variables=variables, advice=USE_GIBBS)


class Budget(NamedTuple):
    memory: float  # bytes
    work: float = MOST_WORK


class WorkLeft:
    """The work that is left of a budget."""

    def __init__(self, work: float) -> None:
        self.left = work

    def check(self, work: float) -> None:
        if work > self.left:
            raise TooLargeError("it would take too long to find")

    def spend(self, work: float) -> None:
        self.check(work)
        self.left -= work
