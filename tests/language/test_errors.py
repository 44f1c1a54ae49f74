"""Bad input gets one error, at the right place. In each case, @ marks that place."""

import pickle
import random
import re
from pathlib import Path

import pytest

import ddcompile as ddc
from ddcompile.language import parse_expression

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.ddm"))
HEAD = """variable A in {no, yes}; variable D in 0..2; A, D ~ uniform
parameter p, q ~ beta(1, 1)
variable X in {no, yes}
"""

SYNTAX = [
    ("X ~ [0.5 @0.5]", "expected ',', ']', 'for' or an operator, but found '0.5'"),
    ("X ~ [0.5, 0.5\n@Y = 1", "is the [ on line 4 closed?"),
    ("X ~@", "found the end of the text"),
    ("X ~ [1@., 0]", "a digit after it"),
    ("varaible @Y in {a}", "did you mean 'variable'"),
    ("variable @in in {a}", "quote it"),
    ("variable Y @{a}", "expected ',' or 'in', but"),
    ("X | A ~ { no: [1, 0]@, yes: [0, 1] }", "the end of the line"),
    ("Y = A @= yes", "written =="),
    ("Y = 2 *@* 3", "written ^"),
    ('Y = A == @"no', "not closed"),
    ('Y = A == "n@\\o"', "escapes"),
    ("Y = a@\u00d7b", "unexpected character"),
    ("feature A == X@", "expected 'weight'"),
    ("X | A ~ {\nno: [1, 0]@,\nyes: [0, 1]\n}", "not by a comma"),
    ("X | A ~ { A@=no: [1, 0]; A=yes: [0, 1] }", "the parents' states alone"),
    ("X ~ uniform /@/ flat", "begins with #"),
    ("X ~ [1, 0] @// sure", "begins with #"),
    ("A @-> X", "Child | Parent"),
    ("@P(X) = [0.5, 0.5]", "Child | Parent"),
    ("variable Y in @[a, b]", "in braces"),
    ("variable Y in 0..@", "in count"),
    ("Y = D @in {0, 1}", "X == a or X == b"),
    ("variable Y in {very @low, high}", "needs quotes"),
    ("variable Y in {@<40, older}", "needs quotes"),
    ("variable Y in {40@-60, older}", "needs quotes"),
    ("variable Y@-ray in {a}", "needs quotes"),
    ("X | A ~ { very @low: [1, 0] }", "needs quotes"),
    ("X | A ~ [@[1, 0], [0, 1]]", "give each row its parents' states"),
    ("X ~ bernoulli(@inv_logit(p))", "did you mean 'logistic'"),
    ("X ~ bernoulli(@expit(p))", "did you mean 'logistic'"),
    ("@rate ~ beta(1, 1)", "declare it, with 'variable' or 'parameter'"),
]
NAMES = [
    ("X | @Aa ~ uniform", "unknown variable 'Aa'; did you mean 'A'?"),
    ("X | @p ~ uniform", "p is a parameter"),
    ("X | A, @A ~ uniform", "listed twice"),
    ("X ~ @unifrom", "did you mean 'uniform'"),
    ("X ~ @dirichelt(1, 1)", "did you mean 'dirichlet'"),
    ("variable @p in {a}", "already declared"),
    ("variable Y in {a, @a}", "listed twice"),
    ("variable Y in @3..1", "empty"),
    ("variable Y in @0.5..2", "whole numbers"),
    ("variable Y in 0..1 step @0", "positive"),
    ("X ~ uniform; variable @Y in {a}", "no distribution"),
    ("@A ~ uniform", "already has a distribution, on line 1"),
    ("@X = A == yes", "remove 'variable X"),
    ("@X | X ~ uniform", "cycle"),
    ("@X | Y ~ uniform; Y = X == no", "cycle"),
    ("@Y = Z; Z = Y", "cycle"),
    ("let @n = m; let m = n", "depends on itself"),
    ("let n = 1; for @n in 1..2 {}", "already in use"),
    ("for i in 1..2 { variable Y[i] in {a}; Y[i] | @Y[i - 1] ~ uniform }", "Y[0] is out of range"),
    ("parameter t ~ dirichlet(1); X ~ t; constraint @t[3] > 0", "t[3] is out of range"),
    ("parameter t[0] ~ dirichlet(1); X | D ~ @t[D]", "t[1] is out of range"),
    ("X ~ uniform; constraint @P(X=yes) > 0.5", "not a parameter"),
    ("X | A ~ dirichlet(1); constraint @P(X=yes) > 0.5", "each of its parents"),
]
ROWS = [
    ("X ~ @[0.99, 0.001]", "sums to 0.991, not 1: [0.99, 0.001]"),
    ("X ~ @[0.4950, 0.5,]", "sums to 0.995"),
    ("X ~ @[1]", "2, not 1"),
    ("X ~ @[1.5, -0.5]", "negative"),
    ("X ~ @[1e999, 0]", "non-finite"),
    ("X ~ [@nan, 1]", "finite"),
    ("X ~ @0.3", "expected a row"),
    ("X ~ @p", "[1 - p, p]"),
    ("X ~ @beta(1, 1)", "[1 - p, p]"),
    ("@X | A ~ { no: [1, 0] }", "no row covers A=yes"),
    ("X | A ~ { _: [1, 0]; @yes: [0, 1] }", "never match"),
    ("X | A ~ { @nope: [1, 0]; _: [0, 1] }", "did you mean 'no'"),
    ("X | A ~ { @no, no: [1, 0] }", "one for each of A"),
    ("X | A ~ table(@[1, 0, 1])", "needs 4"),
    ("X | A ~ table(@[1, 0, 1, 1])", "when A=yes sums to 2"),
    ("X ~ dirichlet(1, @0)", "positive"),
    ("X ~ dirichlet(@-1, 1, resolution=5)", "positive"),
    ("X ~ dirichlet(p, 1, resolution=@5)", "cannot have a resolution"),
    ("X ~ @dirichlet(1, 1, 1)", "2, not 3"),
    ("X ~ @dirichlet(1, resolution=1)", "too small"),
    ("X ~ dirichlet(1, resolution=@2.5)", "whole number"),
    ("X ~ dirichlet(1, @size=5)", "no argument 'size'"),
    ("parameter t ~ dirichlet(1); X ~ t; variable Y in 1..3; Y ~ @t", "this row needs 3"),
    ("parameter t ~ @dirichlet(1); X ~ uniform", "how many components"),
    ("X ~ [@D / 2, 1 - D / 2]", "as a parent"),
    ("X | D ~ @[D, 1 - D]", "when D=2"),
    ("X ~ @[p, q]", "not 1"),
    ("X ~ @[1 - 1.001 * p, 1.001 * p]", "outside [0, 1]"),
    ("X ~ @[p - q, 1 - p + q]; constraint p < q", "outside [0, 1]"),
    ("parameter t ~ dirichlet(1, 1, 1); X ~ @[t[1], t[2]]", "not 1"),
    ("X ~ @poisson(1)", "numeric states"),
    ("X ~ uniform; variable N in 0..3; N | D ~ @poisson(D - 1)", "rate=-1 when D=0"),
    ("X ~ uniform; variable N in 0..3; N ~ @binomial(3, p + q)", "cannot take"),
    ("X ~ uniform; variable N in 0..3; N ~ @normal(0)", "normal(mean, sd)"),
    ("X | A ~ noisy_or(@1.5)", "[0, 1]"),
    ("X | A ~ @noisy_or(0.5, 0.5)", "one strength for each parent"),
    ("X | D ~ @noisy_or(0.5)", "two states"),
    ("@X | A ~ noisy_or(p + q)", "outside [0, 1]"),
]
EXPRESSIONS = [
    ("1 @/ 0", "division by zero"),
    ("1 + 2 @/ (D - 1)", "division by zero when D=1"),
    ("D @^ -1", "division by zero"),
    ("@log(D)", "logarithm"),
    ("A == @maybe", "no state 'maybe'"),
    ("D != @7", "no state 7"),
    ("A == @D", "no state in common"),
    ("@A + 1", "named states"),
    ("@Dd > 1", "did you mean 'D'"),
    ("@tanh(2)", "unknown function"),
    ("@min()", "at least one"),
    ("p @== q", "one shared parameter"),
    ("D +@", "expected a value"),
]
STATEMENTS = [
    ("Y = @p + 1", "inside a comparison"),
    ("Y = p @/ D > 1", "division by zero"),
    ("Y = @low if D > 1 else high", "named states"),
    ("variable yes in {a}; Y = A == @yes", "both a state"),
    (
        "for i in 1..40 { variable C[i] in 0..1; C[i] ~ uniform }; Y = 1 @/ sum(C[i] for i in 1..40)",
        "by zero",
    ),
    ("constraint @p", "must be a test"),
    ("constraint @1 > 2", "nothing satisfies"),
    ("constraint @A == yes and A == no", "nothing satisfies"),
    ("constraint @p > 1; constraint p < q", "no value"),
    ("constraint @p * (1 - p) > 0.26", "no value"),
    ("constraint @p ^ 2 + abs(q) / 2 > 1.6", "no value"),
    ("constraint p < q; constraint @q <= p", "together with"),
    ("parameter t ~ dirichlet(1, 1, 1); constraint @t[1] + t[2] > 1", "no value"),
    ("parameter t ~ beta(1, 1, resolution=10); constraint @t < 0.1", "no value"),
    ("constraint @p < 0.5 or A == yes", "define a variable"),
    ("Y = p > 0.5; Z = not Y; constraint @Z", "through Z"),
    ("variable Y in 0..1; Y ~ dirichlet(1); @factor Y ~ [1, 2]", "define a variable"),
    ("feature A == yes weight @p", "define a variable"),
    ("factor A ~ { no: @p; yes: 1 }", "define a variable"),
    ("factor A ~ { no: @-1; yes: 1 }", "negative"),
    ("@factor A ~ 0", "every weight"),
    ("let w = @[1e999, 1]; variable Y in 1..w[1]", "too large to be finite"),
    ("variable Y in real; Y ~ normal(0, 1); Z = Y @/ D", "division by zero"),
    ("variable Y in real; Y ~ normal(0, 1); Z = Y * @log(D)", "the logarithm of 0"),
    (
        "parameter k in 1..3 ~ uniform; constraint @k != k",
        "no value of the parameters satisfies",
    ),
    ("feature sum(k for k in 0..@D) weight 1", "must be a constant"),
    (
        "Y = D + 1; variable V, Z[1] in {a}; V | Z[@Y + 0] ~ uniform",
        "must be a constant, but it depends on Y",
    ),
    ("constraint P(X=no | A=no, @A=yes) < 0.5", "A is listed twice"),
]
GAUSSIAN = [
    ("Y | X ~ normal(@X * X, 1)", "linear"),
    ("Y ~ normal(@X, 1)", "as a parent"),
    ("Y ~ normal(0, @0)", "positive"),
    ("Y | X ~ normal(0, @X)", "constant"),
    ("Y ~ @poisson(1)", "declare it in count"),
    ("Y ~ normal(0, 1); constraint @X > 0", "grid"),
]
LIMITS = {
    "range": "variable Y in 0..1e15",
    "step": "variable Y in 0..1 step 1e-300",
    "resolution": "X ~ dirichlet(1, resolution=1e15)",
    "loop": "for i in 1..1e15 {}",
    "loops": "for i in 1..1e6 { for j in 1..1e6 {} }",
    "generator": "Y = sum(1 for i in 1..1e12)",
    "power": "Y = 9 ^ 9 ^ 9 ^ 9",
    "brackets": "Y = " + "(" * 5000 + "1" + ")" * 5000,
    "signs": "Y = " + "-" * 5000 + "1",
    "powers": "Y = " + "1 ^ " * 5000 + "1",
    "quotients": "Y = " + "D / " * 5000 + "1",
    "branches": "Y = " + "1 if D else " * 5000 + "1",
    "indices": "Y = D" + "[1]" * 5000,
    "chains": "Y = " + "0 < (" * 40 + "D" + ") < 2" * 40,
    "blocks": "".join(f"for i{k} in 1..1 {{" for k in range(5000)) + "}" * 5000,
    "values": "variable U, V in 1..100000; U, V ~ uniform; Y = U / V",
}


def check(read, marked, message):
    before = marked[: marked.index("@")].split("\n")
    with pytest.raises(ddc.ModelError, match=re.escape(message)) as caught:
        read(marked.replace("@", ""))
    assert (caught.value.line, caught.value.column) == (len(before), len(before[-1]) + 1)
    assert caught.value.text == marked.replace("@", "").split("\n")[len(before) - 1]


@pytest.mark.parametrize(("text", "message"), SYNTAX + NAMES + ROWS)
def test_a_bad_model(text, message):
    check(ddc.parse, HEAD + text, message)


@pytest.mark.parametrize(("text", "message"), STATEMENTS)
def test_a_bad_statement(text, message):
    check(ddc.parse, f"{HEAD}X ~ uniform\n{text}", message)


@pytest.mark.parametrize(("text", "message"), EXPRESSIONS)
def test_an_expression_fails_alike_in_a_file_and_a_query(text, message):
    check(ddc.parse, f"{HEAD}X ~ uniform\nY = {text}", message)
    check(lambda query: parse_expression(query, ddc.parse(HEAD + "X ~ uniform").network), text, message)


@pytest.mark.parametrize(("text", "message"), GAUSSIAN)
def test_a_bad_gaussian_model(text, message):
    check(ddc.parse, f"variable X, Y in real\nX ~ normal(0, 1)\n{text}", message)


def test_an_empty_model():
    check(ddc.parse, "@# Nothing yet.\n", "empty")


@pytest.mark.parametrize("case", LIMITS)
def test_a_limit_is_a_located_error_of_both_kinds(case):
    with pytest.raises(ddc.TooLargeError, match="limit") as caught:
        ddc.parse(HEAD + LIMITS[case])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ddc.ModelError)
    assert (copy.line, copy.needed, str(copy)) == (4, None, str(caught.value))


def test_a_table_past_the_limit_is_refused():
    parents = ", ".join(f"V{i}" for i in range(40))
    with pytest.raises(ddc.TooLargeError, match="table of X"):
        ddc.parse(f"variable X, {parents} in 0..1; {parents} ~ uniform; X | {parents} ~ uniform")


def test_nesting_just_inside_the_limit_works_throughout():
    model = ddc.parse(HEAD + "X ~ uniform; Y = " + "abs(" * 98 + "D - 1" + ")" * 98)
    assert pickle.loads(pickle.dumps(model)).variables["Y"] == (0, 1)


def test_damaged_models_load_or_get_an_error_of_ours():
    chance = random.Random(0)
    cases = SYNTAX + NAMES + ROWS + STATEMENTS
    texts = [re.sub("#.*", "", path.read_text()) for path in MODELS] * 8
    texts += [HEAD + "X ~ uniform\n" * (case in STATEMENTS) + case[0].replace("@", "") for case in cases]
    split = [re.findall(r"\s+|[\w.]+|.", text) for text in texts]
    pieces = [*sorted({piece for text in split for piece in text}), "1e308", "-0", "\0", "\ud800", '""']
    loaded = 0
    for _ in range(4000):
        text = list(chance.choice(split))
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(text) // 2, len(text))
            text[at : at + chance.choice([0, 1, 1, 1, 3, 999])] = [
                chance.choice(chance.choice([pieces, text, [""]]))
            ]
        try:
            loaded += bool(ddc.parse("".join(text)).variables)
        except ddc.Error as error:
            assert not isinstance(error, ddc.ModelError) or error.line >= 1
    assert 100 < loaded < 3900


@pytest.mark.parametrize(
    ("constraint", "sound"),
    [
        ("p < 0.5", True),
        ("p <= 0.5 and q < 0.1", True),
        ("p < 0.5001", False),
        ("0.6 < p < 0.60001", False),
        ("p < q and q < 0.5", True),
    ],
)
def test_a_formula_is_checked_up_to_the_edge_of_a_constraint(constraint, sound):
    text = f"parameter p, q ~ beta(1, 1); constraint {constraint}; variable X in 0..1; X ~ [1 - 2 * p, 2 * p]"
    if sound:
        assert list(ddc.parse(text).parameters) == ["p", "q"]
    else:
        with pytest.raises(ddc.ModelError, match="outside"):
            ddc.parse(text)


def test_an_entry_of_a_finished_model_names_each_variable_once():
    posterior = ddc.parse("variable A in {no, yes}; A ~ dirichlet(1, 2)").compile().given({})
    with pytest.raises(ddc.ModelError, match="1:11: A is listed twice"):
        posterior.expectation("P(A=yes | A=no)")


def test_a_utility_is_no_value():
    model = ddc.parse("variable A in {no, yes}; A ~ uniform; utility Profit | A ~ [1, 2]")
    with pytest.raises(ddc.ModelError, match="Profit is a utility, which only solve reads"):
        model.compile().given({}).expectation("Profit")
    with pytest.raises(ddc.ModelError, match="Profit is a utility, so nothing can depend on it"):
        model.with_table("A", "bernoulli(Profit)")
