"""Tells when two passes of a loop give a statement the same table, so that it is built only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ddcompile.language import syntax
from ddcompile.language.names import Names, Scope
from ddcompile.model.variables import Variable


class Sharing:
    """Memo keys: a statement, the values of its free names, and the domains of its axes."""

    def __init__(self, names: Names) -> None:
        self._measured = names.measured
        self._macros = {_stem(name) for name in names.macros}
        self._free: dict[syntax.Statement, tuple[str, ...]] = {}

    def key(
        self, statement: syntax.Distribution | syntax.Factor, scope: Scope, axes: Sequence[Variable]
    ) -> Hashable:
        """Equal keys mean equal tables."""
        if not scope:
            return (statement, *map(_domain, axes))
        if statement not in self._free:
            # A variable spelled as in the header is the same axis in every pass, whatever its name.
            header = statement.scope if isinstance(statement, syntax.Factor) else statement.parents
            written = (name for row in statement.rows for name in syntax.names_in(row.content, header))
            self._free[statement] = tuple(set(written))
        constants = [scope.get(name, name) for name in self._free[statement]]
        # An axis that the rows may spell in some other way is told apart by its name.
        stems = {_stem(name) for name in constants if isinstance(name, str)}
        told = [each.name if stems and _stem(each.name) in stems else _domain(each) for each in axes]
        if not self._macros and not self._measured:
            return (statement, *constants, *told)
        # Rows keep the names of measured parents, and a let may spell any parent.
        spelt = not self._macros.isdisjoint(stems)
        readable = axes if isinstance(statement, syntax.Factor) else axes[:-1]
        return (statement, *constants, *told, *[each.name for each in readable if spelt or each.measured])


def _domain(variable: Variable) -> Hashable:
    return id(variable.states) if variable.states else variable.whole


def _stem(name: str) -> str:
    return name.partition("[")[0]
