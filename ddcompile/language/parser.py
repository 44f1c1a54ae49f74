"""Tokens to a syntax tree, by an LALR parser built from grammar/ddm.lark."""

from __future__ import annotations

import functools
import importlib.resources
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lark import Lark, UnexpectedToken
from lark import __version__ as lark_version

from ddcompile.cache import cache_file
from ddcompile.errors import Location, ModelError, suggestion
from ddcompile.grammar.names import RESERVED
from ddcompile.language import syntax
from ddcompile.language.lexer import Lexer, Token
from ddcompile.language.source import MAX_NESTING, Source
from ddcompile.language.syntax import Apply, Literal, Node, Reference

_PIECE = re.compile(r"[^\s,]+")
_OPERATORS = frozenset({"SIGN", "TIMES", "POWER", "COMPARE", "AND", "OR", "IF"})
_KEYWORDS = (
    "variable",
    "input",
    "parameter",
    "constraint",
    "let",
    "for",
    "factor",
    "feature",
    "decision",
    "utility",
)
_WORDING = {
    "NAME": "a name",
    "NUMBER": "a number",
    "OPEN": "a list in [ ]",
    "_END": "the end of the line",
    "_WEIGHT": "'weight'",
    "_STEP": "'step'",
}


class _Malformed(Exception):
    """The message and place of a fault that the grammar lets through. No message means too deep."""


def _depth(at: int, parts: Iterable[Node | None]) -> int:
    depth = 1 + max((part.depth for part in parts if part is not None), default=0)
    if depth > MAX_NESTING:
        raise _Malformed(None, at)
    return depth


def _apply(operator: str, operands: Sequence[Node], sign: int, at: int | None = None) -> Apply:
    return Apply(operands[0].at if at is None else at, _depth(sign, operands), operator, operands, sign)


def _number(text: str, at: int) -> Literal:
    if not math.isfinite(float(text)) or len(text) > 1000:
        raise _Malformed("this number is too large to be finite", at)
    return Literal(at, 0, int(text) if text.lstrip("+-").isdigit() else float(text))


def _run(token: Token, start: int) -> list[Node]:
    """The numbers in a token that holds a run of them, from `start` up to its closing bracket."""
    found = _PIECE.finditer(token.text, start, len(token.text) - 1)
    return [_number(piece[0], token.at + piece.start()) for piece in found]


def _rows(body: list[syntax.Row] | Node) -> list[syntax.Row]:
    return body if isinstance(body, list) else [syntax.Row(body.at, None, body)]


class _TreeBuilder:
    """One method for each rule of the grammar, given the rule's parts."""

    def model(self, parts: list[Any]) -> list[syntax.Statement]:
        return [part for part in parts if part is not None]

    def query(self, parts: list[Node]) -> Node:
        return parts[0]

    def references(self, parts: list[Any]) -> list[Any]:
        return parts

    rows = setting = clause = references

    def declaration(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Declaration(parts[0][0].at, *parts)

    def input(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Declaration(parts[0][0].at, parts[0], parts[1], input=True)

    def decision(self, parts: list[Any]) -> syntax.Statement:
        names, known, domain = parts
        return syntax.Declaration(names[0].at, names, domain, input=True, known=known or ())

    def utility(self, parts: list[Any]) -> syntax.Statement:
        keyword, name, expression = parts
        return syntax.Utility(keyword.at, name, (), _rows(expression))

    def utility_table(self, parts: list[Any]) -> syntax.Statement:
        keyword, first, scope, body = parts
        if scope and first[1:]:
            raise _Malformed("a utility has one name before the bar", first[1].at)
        return syntax.Utility(keyword.at, first[0] if scope else None, scope or first, _rows(body))

    def prior(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Prior(parts[0][0].at, *parts)

    def distribution(self, parts: list[Any]) -> syntax.Statement:
        children, parents, body = parts
        return syntax.Distribution(children[0].at, children, parents or (), _rows(body))

    def definition(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Definition(parts[0].at, *parts)

    def factor(self, parts: list[Any]) -> syntax.Statement:
        keyword, scope, body = parts
        return syntax.Factor(keyword.at, scope or (), _rows(body))

    def feature(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Feature(parts[0].at, *parts)

    def constraint(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Constraint(parts[0].at, *parts)

    def let(self, parts: list[Any]) -> syntax.Statement:
        return syntax.Let(parts[0].at, parts[0].name, *parts)

    def loop(self, parts: list[Any]) -> syntax.Statement:
        name, domain, body = parts
        return syntax.Loop(name.at, name.text, domain, body)

    def open_loop(self, parts: list[Any]) -> syntax.Statement:
        name, first, body = parts
        return syntax.Loop(name.at, name.text, first, body, endless=True)

    def name(self, parts: list[Token]) -> Node:
        token = parts[0]
        return Reference(token.at, 0, token.text, token.type == "STRING")

    def indexed(self, parts: list[Any]) -> Node:
        base, *group = parts
        depth = _depth(base.at, parts)
        return Reference(base.at, depth, base.name, base.quoted, (*base.indices, tuple(group)))

    def numbered(self, parts: list[Any]) -> Node:
        base, token = parts
        return self.indexed([base, *_run(token, 1)])

    def plain_dirichlet(self, parts: list[Token]) -> Node:
        return syntax.Call(parts[0].at, 1, "dirichlet", _run(parts[0], len("dirichlet(")), ())

    def states(self, parts: list[Literal]) -> Node:
        return syntax.States(parts[0].at, 0, parts)

    def range(self, parts: list[Any]) -> Node:
        return syntax.Range(parts[0].at, _depth(parts[0].at, parts), *parts)

    def word(self, parts: list[Token]) -> Node:
        return Literal(parts[0].at, 0, parts[0].text)

    def number(self, parts: list[Token]) -> Node:
        return _number(parts[0].text, parts[0].at)

    def signed(self, parts: list[Token]) -> Node:
        return _number(parts[0].text + parts[1].text, parts[0].at)

    def truth(self, parts: list[Token]) -> Node:
        function, value = parts
        if function.text != "bool" or value.text not in ("False", "True"):
            raise _Malformed("expected a state; a name with brackets in it needs quotes", function.at)
        return Literal(function.at, 0, value.text == "True")

    def row(self, parts: list[Any]) -> syntax.Row:
        keys = [None if isinstance(key, Token) else key for key in parts[:-1]]
        return syntax.Row(parts[0].at, keys, parts[-1])

    def numbers(self, parts: list[Token]) -> Node:
        return syntax.Numbers(parts[0].at, 0, parts[0].text[1:-1])

    def vector(self, parts: list[Any]) -> Node:
        bracket, *items = parts
        return syntax.Vector(bracket.at, _depth(bracket.at, items), items)

    def generator(self, parts: list[Any]) -> Node:
        item, *clauses = parts
        for name, domain, test in reversed(clauses):
            item = syntax.Generator(
                name.at, _depth(name.at, (item, domain, test)), item, name.text, domain, test
            )
        return item

    def keyword(self, parts: list[Any]) -> Node:
        name, value = parts
        return syntax.Keyword(name.at, value.depth, name.text, value)

    def call(self, parts: list[Any]) -> Node:
        name, *given = (part for part in parts if part is not None)
        keywords = [part for part in given if isinstance(part, syntax.Keyword)]
        arguments = [part for part in given if not isinstance(part, syntax.Keyword)]
        return syntax.Call(name.at, _depth(name.at, given), name.text, arguments, keywords)

    def entry(self, parts: list[Any]) -> Node:
        opening, *settings = parts
        return syntax.Entry(opening.at, _depth(opening.at, (name for name, _ in settings)), settings)

    def group(self, parts: list[Node]) -> Node:
        if isinstance(parts[0], Reference):
            parts[0].parenthesised = True
        return parts[0]

    def choice(self, parts: list[Node]) -> Node:
        then, test, otherwise = parts
        return _apply("if", (test, then, otherwise), test.at, then.at)

    def disjunction(self, parts: list[Node]) -> Node:
        return _apply("or", parts, parts[0].at)

    def conjunction(self, parts: list[Node]) -> Node:
        return _apply("and", parts, parts[0].at)

    def prefix(self, parts: list[Any]) -> Node:
        sign, operand = parts
        return _apply("neg" if sign.text == "-" else sign.text, (operand,), sign.at, sign.at)

    def comparison(self, parts: list[Any]) -> Node:
        sides = zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True)
        tests: list[Node] = [_apply(sign.text, (left, right), sign.at) for left, sign, right in sides]
        if len(tests) == 1:
            return tests[0]
        # A middle operand is used twice. Counting its depth twice keeps nested chains from exploding.
        depth = _depth(parts[1].at, tests) + max(middle.depth for middle in parts[2:-1:2])
        return Apply(parts[0].at, depth, "and", tests, parts[1].at)

    def sum(self, parts: list[Any]) -> Node:
        signed = zip(parts[1::2], parts[2::2], strict=True)
        terms = [term if sign.text == "+" else self.prefix([sign, term]) for sign, term in signed]
        return _apply("+", [parts[0], *terms], parts[1].at)

    def product(self, parts: list[Any]) -> Node:
        factors = [parts[0]]
        for sign, operand in zip(parts[1::2], parts[2::2], strict=True):
            if sign.text == "*":
                factors.append(operand)
            else:
                dividend = factors[0] if len(factors) == 1 else _apply("*", factors, parts[1].at)
                factors = [_apply("/", (dividend, operand), sign.at)]
        return factors[0] if len(factors) == 1 else _apply("*", factors, parts[1].at)

    def power(self, parts: list[Any]) -> Node:
        base, sign, exponent = parts
        return _apply("^", (base, exponent), sign.at)


@functools.cache
def _machinery() -> tuple[Lark, Lexer]:
    grammar = importlib.resources.files("ddcompile.grammar").joinpath("ddm.lark").read_text("utf-8")
    lark = Lark(
        grammar,
        parser="lalr",
        lexer="basic",
        start=["model", "query"],
        transformer=_TreeBuilder(),
        cache=str(cache_file("parser", (grammar, lark_version))),
    )
    return lark, Lexer(lark.terminals)


def parse_statements(source: Source) -> list[syntax.Statement]:
    return _parse(source, "model")


def parse_query(source: Source) -> Node:
    return _parse(source, "query")


def _parse(source: Source, start: str) -> Any:
    lark, lexer = _machinery()
    parser: Any = lark.parse_interactive(start=start)
    brackets: list[tuple[Token, bool]] = []
    previous = Token("_END", "", 0)
    try:
        for token in lexer.tokens(source, brackets, start == "query"):
            tree = parser.feed_token(token)
            previous = token
        return tree
    except UnexpectedToken:
        raise _unexpected(source, previous, token, parser.accepts(), brackets) from None
    except _Malformed as error:
        message, at = error.args
        raise (source.error(message, at) if message else source.too_deep(at)) from None


def _unexpected(
    source: Source, previous: Token, token: Token, expected: set[str], brackets: list[tuple[Token, bool]]
) -> ModelError:
    wording = {name: repr(text) for text, name in _machinery()[1].literals.items()} | _WORDING
    if "VARIABLE" in expected:
        wanted = ["a statement"]
    elif "NOT" in expected or {"ENTRY", "SIGN"} <= expected:
        wanted = ["a distribution or a value" if "OPEN" in expected else "a value"]
    else:
        wanted = sorted(wording[name] for name in expected - _OPERATORS - {"LSQB"} if name in wording)
        wanted += ["an operator"] * ("TIMES" in expected)
    choices = " or ".join(filter(None, [", ".join(wanted[:-1]), *wanted[-1:]])) or "nothing more"
    found = {"$END": "the end of the text", "_END": "';'" if token.text == ";" else "the end of the line"}
    message = f"expected {choices}, but found {found.get(token.type, repr(token.text[:40]))}"
    where = source.locate(token.at)
    if brackets and (token.type == "$END" or brackets[-1][1]):
        opening = source.locate(brackets[-1][0].at)
        if opening.line < where.line or token.type == "$END":
            return ModelError(
                f"{message}; is the {brackets[-1][0].text} on line {opening.line} closed?", where
            )
    in_domain = bool(brackets) and brackets[-1][0].type == "LBRACE" and brackets[-1][1]
    return ModelError(message + _advice(previous, token, expected, where, in_domain), where)


def _advice(previous: Token, token: Token, expected: set[str], where: Location, in_domain: bool) -> str:
    """How the language spells what the writer probably meant, if the mistake is a common one."""
    rest = where.text[where.column - 1 :]
    after_operand = "TIMES" in expected
    if token.type != "STRING" and token.text in RESERVED and "NAME" in expected:
        return f'; to use a reserved word as a name, quote it: "{token.text}"'
    if token.type == "EQUAL" and "COLON" in expected:
        return "; a row's keys are the parents' states alone, as in no, yes: [0.1, 0.9]"
    if token.type == "EQUAL" and previous.type != "EQUAL":
        return "; a test for equality is written =="
    if token.text == previous.text == "*":
        return "; a power is written ^"
    if rest.startswith("//") or token.text == previous.text == "/":
        return "; a comment begins with #"
    if rest.startswith("->") or (token.type == "ENTRY" and "VARIABLE" in expected):
        return "; a variable's parents and CPT are written Child | Parent ~ { ... }"
    if token.type == "COMMA" and {"_END", "RBRACE"} <= expected:
        return "; rows are separated by a new line or ';', and not by a comma"
    if token.type == "OPEN" and previous.type == "IN":
        return "; states go in braces, as in {no, yes}"
    if previous.text == ".." and where.text.split()[:1] in (["variable"], ["input"]):
        return "; whole numbers with no upper end are written in count"
    if token.type == "IN" and after_operand:
        return "; a test for several states is written X == a or X == b"
    starts_line = previous.type == "NAME" and where.text.split()[:1] == [previous.text]
    if starts_line and (keyword := suggestion(previous.text, _KEYWORDS)):
        return keyword
    within_name = in_domain or (previous.type in ("NAME", "NUMBER") and not after_operand)
    if within_name and token.type in ("NAME", "NUMBER", "SIGN", "TIMES", "COMPARE"):
        return '; a name with spaces or punctuation needs quotes, as in "very low"'
    return ""
