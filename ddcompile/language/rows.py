"""What the content of one row means: numbers, formulas, a named distribution, a parameter or a prior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ddcompile.errors import Location, listing, suggestion
from ddcompile.families.named import ARGUMENTS, COUNTS
from ddcompile.language import macros, syntax
from ddcompile.language.algebra import choose, complement
from ddcompile.language.functions import FUNCTIONS, bind, is_list, keywords, resolve_list
from ddcompile.language.names import VariableIndexError, as_written
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import LimitError
from ddcompile.language.syntax import Call, Node, Reference
from ddcompile.model.checks import rescale_rows
from ddcompile.model.expressions import Component, Expression, Number, variables_of
from ddcompile.model.presence import present_state
from ddcompile.model.statements import MAX_RESOLUTION, Draw, FormulaRow, Named, Row
from ddcompile.model.variables import Variable

UNIFORM = Named("uniform", ())

_DISTRIBUTIONS = (
    "dirichlet",
    "uniform",
    "bernoulli",
    "softmax",
    "noisy_or",
    *(name for name in ARGUMENTS if name != "uniform"),
)


@dataclass(frozen=True, slots=True)
class WrittenPrior:
    """A prior as written. One pseudo-count stands for as many as are needed.

    Pseudo-counts that use parameters are in `formulas` instead.
    """

    pseudo_counts: tuple[float, ...]
    resolution: int | None
    at: int
    formulas: tuple[Expression, ...] = ()

    @property
    def length(self) -> int:
        return len(self.pseudo_counts or self.formulas)

    def sized(self, length: int) -> tuple[tuple[float, ...], Named | None]:
        """A parameter's `pseudo_counts` and `prior`."""
        copies = length // self.length
        prior = Named("dirichlet", self.formulas * copies) if self.formulas else None
        return self.pseudo_counts * copies, prior


def resolve_row(resolver: Resolver, node: Node, child: Variable) -> Row | WrittenPrior:
    """The row for a child. A formula or a named distribution may still mention parents."""
    match node:
        case syntax.Apply(operator="if", operands=(written, then, otherwise)):
            if isinstance(test := resolver.expression(written), Number):
                return resolve_row(resolver, then if test.value else otherwise, child)
            resolver.choose_parents([test], written.at)
            rows = resolve_row(resolver, then, child), resolve_row(resolver, otherwise, child)
            return _either(resolver, child, written.at, test, *rows)
        case Reference():
            try:
                return _referenced(resolver, node, child)
            except VariableIndexError as error:
                domain = error.domain
            merge = partial(_either, resolver, child, node.at)
            return resolver.case_split(domain, lambda inner: resolve_row(inner, node, child), merge, node.at)
        case Call(name="dirichlet"):
            prior = resolve_prior(resolver, node)
            if prior.length > 1 or child.measured:
                check_length(resolver, prior.length, child, node.at, "pseudo-count")
            return prior
        case Call(name="bernoulli"):
            return _bernoulli(resolver, node, child)
        case Call(name=name) if name in ARGUMENTS and _is_meant(node, child):
            _check_values(resolver, node, child, whole=name in COUNTS)
            return resolve_named(resolver, node)
    if is_list(node):
        return FormulaRow(list_entries(resolver, node, child))
    raise resolver.names.source.error(_not_a_row(node), node.at)


def resolve_named(resolver: Resolver, call: Call) -> Named:
    return Named(call.name, tuple(map(resolver.expression, bind(resolver, call, ARGUMENTS[call.name]))))


def _referenced(resolver: Resolver, node: Reference, child: Variable) -> Row | WrittenPrior:
    names, name = resolver.names, resolver.key(node)
    if name in names.parameters and name not in names.components:
        _check_states(resolver, child, node.at)
        names.fit(name, child.size, node.at)
        return Draw(name, tuple(range(child.size)))
    if name in names.macros and macros.is_row(names.macros[name].node):
        with macros.expanded(resolver, name, node.at) as (inner, row):
            return resolve_row(inner, row, child)
    if name == "uniform":
        _check_states(resolver, child, node.at)
        return UNIFORM
    if name in names or name in resolver.scope:
        _check_states(resolver, child, node.at)
        shown = as_written(name)
        hint = f"; for two states, write [1 - {shown}, {shown}] or bernoulli({shown})"
        raise names.source.error(f"{shown} is one value, and a whole row is needed here{hint}", node.at)
    resolver.pick_indices(node)
    raise names.unknown(name, node.at, dict.fromkeys(_DISTRIBUTIONS, ""), "parameter or distribution")


def _is_meant(call: Call, child: Variable) -> bool:
    """False for a `beta` that was meant as a prior on the row, and for `uniform()`."""
    if call.name == "beta":
        numbers = child.numbers
        return child.measured or (numbers is not None and bool(((numbers > 0) & (numbers < 1)).any()))
    return call.name != "uniform" or bool(call.arguments or call.keywords)


def _check_values(resolver: Resolver, call: Call, child: Variable, whole: bool) -> None:
    """That the child can take what a named distribution gives."""
    if child.numbers is None:
        message = f"{call.name} needs numeric states, and {child.name} has {listing(child.states)}"
    elif child.measured and whole and not child.whole:
        message = f"{call.name} gives whole numbers, and {child.name} is real; declare it in count"
    elif child.whole and not whole:
        message = (
            f"{call.name} is continuous, and {child.name} is a count; "
            f"declare it in real, or use one of {listing(sorted(COUNTS))}"
        )
    else:
        return
    raise resolver.names.source.error(message, call.at)


def _check_states(resolver: Resolver, child: Variable, at: int) -> None:
    if child.measured:
        example = "poisson(rate)" if child.whole else "normal(mean, sd)"
        message = f"{child.name} is measured and has no states, so it takes a distribution such as {example}"
        raise resolver.names.source.error(message, at)


def _bernoulli(resolver: Resolver, call: Call, child: Variable) -> FormulaRow | Named:
    chance = resolver.expression(*bind(resolver, call, ("p",)))
    if child.measured:
        _check_values(resolver, call, child, whole=True)
        return Named("binomial", (Number(1.0), chance))
    if child.size != 2:
        message = f"bernoulli needs two states, and {child.name} has {listing(child.states)}"
        raise resolver.names.source.error(message, call.at)
    entries = complement(chance, resolver.names.source.locate(call.at)), chance
    return FormulaRow(entries if present_state(child) else entries[::-1])


def _either(
    resolver: Resolver,
    child: Variable,
    at: int,
    test: Expression,
    then: Row | WrittenPrior,
    otherwise: Row | WrittenPrior,
) -> FormulaRow | Named:
    """One of two rows, by a test on parameters or measurements, which moves into their entries or arguments."""
    where = resolver.names.source.locate(at)

    def merged(left: Sequence[Expression], right: Sequence[Expression]) -> tuple[Expression, ...]:
        return tuple(choose(test, *pair, where) for pair in zip(left, right, strict=True))

    left, right = (_rescaled(entries_of(resolver, row, child), where) for row in (then, otherwise))
    if left and right:
        return FormulaRow(merged(left, right))
    match then, otherwise:
        case Named(name, first), Named(other, second) if name == other and not (left or right):
            return Named(name, merged(first, second))
    message = (
        "a choice that depends on a parameter or a measurement must be between two lists, named parameters, or "
        "distributions of one name; otherwise make the choice a discrete parent, and give each of its states a row"
    )
    raise resolver.names.source.error(message, at)


def _rescaled(entries: tuple[Expression, ...] | None, where: Location) -> tuple[Expression, ...] | None:
    """A list of plain numbers is held to the same rule as in a row of its own."""
    values = [entry.value for entry in entries or () if isinstance(entry, Number)]
    if entries is None or len(values) < len(entries):
        return entries
    (row,) = rescale_rows(
        np.array([values]), lambda _: ("one of these rows", [f"{x:.12g}" for x in values], where)
    )
    return tuple(map(Number, row.tolist()))


def entries_of(resolver: Resolver, row: Row | WrittenPrior, child: Variable) -> tuple[Expression, ...] | None:
    """Each state's probability, unless the row is a prior or a named distribution."""
    if row is UNIFORM:
        return (Number(1 / child.size),) * child.size
    if isinstance(row, Draw):
        return tuple(Component(str(name)) for name in resolver.names.parameters[row.parameter].components)
    return row.entries if isinstance(row, FormulaRow) else None


def list_entries(resolver: Resolver, node: Node, child: Variable) -> tuple[Expression, ...]:
    """A list's entries, one for each state of the child."""
    if isinstance(node, syntax.Vector) and isinstance(node.items[0], syntax.Numbers | syntax.Vector):
        message = (
            "a list is one row, and holds no lists; give each row its parents' states, "
            "as in { no: [0.9, 0.1]; yes: [0.2, 0.8] }"
        )
        raise resolver.names.source.error(message, node.items[0].at)
    entries = resolve_list(resolver, node)
    check_length(resolver, len(entries), child, node.at)
    return tuple(entries)


def _not_a_row(node: Node) -> str:
    if not isinstance(node, Call) or node.name in FUNCTIONS:
        return "expected a row: a list such as [0.2, 0.8], a parameter, or a distribution"
    advice = {
        "beta": "beta does not say which state it is about: write dirichlet(...) with one pseudo-count for each "
        "state in order, or declare parameter p ~ beta(a, b) and write [1 - p, p]",
        "uniform": "uniform is written without brackets",
        "noisy_or": "noisy_or stands for a whole table, so it comes straight after the ~",
        "table": "table stands for a whole table, so it comes straight after the ~",
    }
    hint = suggestion(node.name, _DISTRIBUTIONS) or f"; the distributions are {listing(_DISTRIBUTIONS, 20)}"
    return advice.get(node.name, f"unknown distribution {node.name!r}{hint}")


def check_length(resolver: Resolver, length: int, child: Variable, at: int, what: str = "entry") -> None:
    if length != len(child.states):
        _check_states(resolver, child, at)
        needed = f"one {what} for each state of {child.name} ({listing(child.states)})"
        raise resolver.names.source.error(f"this row needs {needed}: {len(child.states)}, not {length}", at)


def check_prior_argument(resolver: Resolver, value: Expression, at: int) -> None:
    resolver.choose_parents([value], at)
    for name in variables_of(value):
        message = f"all cases share a parameter, so its prior cannot depend on the variable {name}"
        raise resolver.names.source.error(message, at)


def resolve_prior(resolver: Resolver, call: Call, also: Sequence[str] = ()) -> WrittenPrior:
    """The pseudo-counts and resolution of a call to `dirichlet` or `beta`."""
    source = resolver.names.source
    values = []
    for inner, node in resolver.items(call.arguments):
        values.append(value := inner.expression(node))
        if not isinstance(value, Number):
            check_prior_argument(inner, value, node.at)
        elif value.value <= 0:
            raise source.error(f"a pseudo-count must be positive, not {value.value:g}", node.at)
    pseudo_counts = [value.value for value in values if isinstance(value, Number)]
    if call.name == "beta" and len(values) != 2:
        raise source.error(f"beta takes two pseudo-counts, not {len(values)}", call.at)
    if not values:
        raise source.error("dirichlet needs at least one pseudo-count", call.at)
    if sum(pseudo_counts) > 1e300:
        raise LimitError("these pseudo-counts pass the limit of 1e300 in all", source.locate(call.at))
    given = keywords(resolver, call, ("resolution", *also)).get("resolution")
    if len(pseudo_counts) < len(values):
        if given is not None:
            raise source.error(
                "a prior whose pseudo-counts use parameters cannot have a resolution", given.at
            )
        return WrittenPrior((), None, call.at, tuple(values))
    if given is None:
        return WrittenPrior(tuple(pseudo_counts), None, call.at)
    resolution = resolver.constant(given, "a resolution")
    if not resolution.is_integer():
        raise source.error(f"a resolution is a whole number, not {resolution:g}", given.at)
    if resolution > MAX_RESOLUTION:
        raise LimitError(f"this resolution passes the limit of {MAX_RESOLUTION:,}", source.locate(given.at))
    return WrittenPrior(tuple(pseudo_counts), int(resolution), call.at)
