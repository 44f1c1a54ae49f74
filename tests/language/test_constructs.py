"""Each construct of the language gives the network that the reference describes."""

import itertools
import math
import random

import numpy as np
import pytest
from scipy import stats

import ddcompile as ddc
from ddcompile.language import parse_expression
from ddcompile.model.expressions import evaluate
from ddcompile.model.statements import Draw, FormulaRow, LinearGaussian, Named

COINS = "variable A, B in {no, yes}\nA, B ~ [0.5, 0.5]\n"


def states(domain):
    return ddc.parse(f"variable X in {domain}\nX ~ uniform").variables["X"]


def rows(text, child="X"):
    return dict(ddc.parse(text).network.conditionals[child].uncertain)


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ("{low, high}", ("low", "high")),
        ("{0, 0.5, -2, 1e-4, +3}", (0, 0.5, -2, 1e-4, 3)),
        ('{"1", 1, "a b", "\\u00e9\\n", "in"}', ("1", 1, "a b", "\u00e9\n", "in")),
        ("{\n  step,  # a comment\n  weight, beta,\n}", ("step", "weight", "beta")),
        ("{True, bool(False)}", ("True", False)),
        ("-1..2", (-1, 0, 1, 2)),
        ("3..3", (3,)),
        ("0..6 step 3", (0, 3, 6)),
        ("0.1..0.5 step 0.1", (0.1, 0.2, 0.3, 0.4, 0.5)),
        ("0..1 step 1 / 3", (0.0, 1 / 3, 2 / 3, 1.0)),
        ("0..1 step 0.4", (0.0, 0.4, 0.8)),
        ("0..1.2 - 1.1 step 0.05", (0.0, 0.05, 0.1)),
        ("0..0.0999999 step 0.05", (0.0, 0.05)),
    ],
)
def test_domains(domain, expected):
    assert typed(states(domain)) == typed(expected)


def test_the_first_matching_row_wins():
    model = ddc.parse("""
        X | A, N ~ { no, 2: [1, 0]; _, 2: [0.1, 0.9]
                     yes, _: [0.2, 0.8]
                     _,
                     _: [0.3,
                         0.7] }
        variable X, A in {no, yes}; variable N in 1..3
        A, N ~ uniform
    """)
    assert model.table("X")[..., 0].tolist() == [[0.3, 1, 0.3], [0.2, 0.1, 0.2]]


def test_random_wildcard_tables_match_a_search_row_by_row():
    chance = random.Random(0)
    for _ in range(40):
        configurations = list(itertools.product(range(2), range(3), range(2)))
        expected, lines = {}, []
        while len(expected) < len(configurations):
            key = [chance.choice([state, "_"]) for state in chance.choice(configurations)]
            covered = [c for c in configurations if all(k in ("_", s) for k, s in zip(key, c, strict=True))]
            if fresh := set(covered) - set(expected):
                p = chance.randint(0, 8) / 16
                formula = chance.random() < 0.5
                row = f"[{p} + B / 8, {1 - p} - B / 8]" if formula else f"[{p}, {1 - p}]"
                lines.append(f"{', '.join(map(str, key))}: {row}")
                expected |= {c: p + formula * c[1] / 8 for c in fresh}
        text = "variable A, C, X in 0..1; variable B in 0..2; A, B, C ~ uniform\nX | A, B, C ~ {%s}"
        table = ddc.parse(text % "\n".join(lines)).table("X")
        assert {c: table[c][0] for c in configurations} == expected


def test_rounded_rows_are_rescaled():
    for row in ("[0.33, 0.33, 0.33]", "[0.3333, 0.3333, 0.3333]", "[1/3, 1/3, 1/3]"):
        assert ddc.parse(f"variable X in 1..3; X ~ {row}").table("X") == pytest.approx([1 / 3] * 3, abs=1e-15)


def test_a_table_without_keys_has_the_last_parent_fastest():
    model = ddc.parse(COINS + "variable X in 0..1\nX | A, B ~ table([1, 0, 0.9, 0.1, 0.8, 0.2, 0.7, 0.3])")
    assert model.table("X")[..., 0].tolist() == [[1, 0.9], [0.8, 0.7]]


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("\n", " ;\n\n  # note\n"),
        lambda text: text.replace("yes:", "YES:"),
        lambda text: text.replace("\u00e9 |", "e\u0301 |"),
    ],
)
def test_a_file_as_people_type_it(retype):
    text = COINS + "variable Caf\u00e9 in 0..1\nCaf\u00e9 | A ~ {\n no: [1, 0]\n yes: [0.25, 0.75]\n}"
    assert ddc.parse(retype(text)).table("Caf\u00e9").tolist() == [[1, 0], [0.25, 0.75]]


def test_names_in_any_script_and_special_words():
    names = ["\u96e8", "\u092c\u093e\u0930\u093f\u0936", "weight", "step", "beta", "P", "real", "sum", "_x"]
    model = ddc.parse(f'variable {", ".join(names)}, "for" in 0..1\n{", ".join(names)}, "for" ~ uniform')
    assert list(model.variables) == [*names, "for"]
    assert (
        ddc.parse("let weight = 2; variable step in 0..1; feature step weight weight")
        .network.features[0]
        .weight
        == 2
    )


def test_each_configuration_gets_its_own_inline_parameter():
    text = COINS + "variable X in 1..2\nX | B, A ~ { yes, _: dirichlet(3, resolution=7); _, _: uniform }"
    model = ddc.parse(text)
    assert model.parameters == {
        f"P(X | B=yes, A={a})": (f"P(X=1 | B=yes, A={a})", f"P(X=2 | B=yes, A={a})") for a in ("no", "yes")
    }
    assert {(p.pseudo_counts, p.resolution) for p in model.network.parameters.values()} == {((3, 3), 7)}
    assert list(rows(text)) == [2, 3]


@pytest.mark.parametrize(
    ("prior", "domain", "row", "order"),
    [
        ("beta(2, 3)", "0..1", "[1 - t, t]", (1, 0)),
        ("beta(2, 3)", "0..1", "[t, 1 - t]", (0, 1)),
        ("dirichlet(1, 2, 3)", "0..2", "t", (0, 1, 2)),
        ("dirichlet(1)", "0..2", "t", (0, 1, 2)),
        ("dirichlet(1)", "0..2", "[t[2], t[1], t[3]]", (1, 0, 2)),
        ("dirichlet(1, 2)", "0..1", "[1 - t[1], t[1]]", (1, 0)),
        ("dirichlet(k for k in 1..3)", "0..2", "[t[4 - k] for k in 1..3]", (2, 1, 0)),
        ("dirichlet(1, names=[u, v])", "0..1", "[v, u]", (1, 0)),
    ],
)
def test_bare_components_are_a_draw(prior, domain, row, order):
    assert rows(f"X ~ {row}; variable X in {domain}; parameter t ~ {prior}") == {0: Draw("t", order)}


def test_parents_are_substituted_into_rows_with_parameters():
    head = "parameter p, q ~ beta(1, 1); variable N, X in 0..1; N ~ uniform\n"
    picked = {0: Draw("q", (0, 1)), 1: Draw("p", (0, 1))}
    assert rows(head + "X | N ~ [N * p + (1 - N) * q, 1 - (p if N == 1 else q)]") == picked
    assert rows(head + "X | N ~ [p, 1 - p] if N else [q, 1 - q]") == picked
    assert list(rows(head + "X | N ~ [N * p, 1 - N * p]")) == [1]
    assert isinstance(rows(head + "X | N ~ binomial(1, p ^ (N + 1))")[1], Named)
    row = rows(head + "X | N ~ [p * q / (N + 1), 1 - p * q / (N + 1)]")[1]
    assert isinstance(row, FormulaRow)
    assert [evaluate(entry, {}, {"p": 0.5, "q": 0.5}) for entry in row.entries] == [0.125, 0.875]


def test_an_entry_names_its_parents_in_any_order():
    text = (
        COINS
        + "variable X, Y in 0..1\nY ~ [P(X=1 | B=no, A=yes), P(X=0 | A=yes, B=no)]\nX | A, B ~ dirichlet(1)"
    )
    assert rows(text, "Y") == {0: Draw("P(X | A=yes, B=no)", (1, 0))}


def test_passes_of_a_loop_share_a_table_only_when_it_is_the_same():
    model = ddc.parse("""
        for t in 0..3 { variable H[t], Y[t], Z[t], W[t] in 0..1 }
        for s in 0..1 { parameter move[s] ~ dirichlet(1) }
        H[0], Y[0], Z[0], W[0], W[3] ~ uniform
        for t in 1..3 {
            H[t] | H[t - 1] ~ move[H[t - 1]]
            Y[t] | H[t] ~ [H[t] / t, 1 - H[t] / t]
            Z[t] | H[t] ~ [H[t] / 2, 1 - H[t] / 2]
        }
        for t in 1..2 { W[t] | H[t], H[3 - t] ~ [H[1], 1 - H[1]] }
    """)
    tables = model.network.conditionals
    assert tables["H[3]"].uncertain == {0: Draw("move[0]", (0, 1)), 1: Draw("move[1]", (0, 1))}
    assert [model.table(f"Y[{t}]")[1, 0] for t in (1, 2, 3)] == [1, 1 / 2, 1 / 3]
    assert tables["Z[1]"].numbers is tables["Z[3]"].numbers
    assert model.table("W[1]")[..., 0].tolist() == [[0, 0], [1, 1]]
    assert model.table("W[2]")[..., 0].tolist() == [[0, 1], [0, 1]]


def test_let_and_for():
    text = """
        for i in 1..n { for s in {a, b} { let top = i + 1; variable S[i, s] in 1..top; S[i, s] ~ uniform } }
        for i in 1..0 { variable Never in 0..1 }
        for v in {U, V} { variable v in {a, b}; v ~ uniform }
        let n = half * 2; let half = 1
    """
    assert list(ddc.parse(text).variables) == ["S[1,a]", "S[1,b]", "S[2,a]", "S[2,b]", "U", "V"]
    assert ddc.parse(text, let={"half": 2}).variables["S[4,b]"] == (1, 2, 3, 4, 5)
    for wrong, message in (
        ({"halve": 1}, "did you mean 'half'"),
        ({"n": "2"}, "finite"),
        ({"n": math.nan}, "finite"),
    ):
        with pytest.raises(ddc.ModelError, match=message):
            ddc.parse(text, let=wrong)


def test_a_loop_over_names_can_test_and_compare_them():
    model = ddc.parse(COINS + "for s in {no, yes} { Is[s] = (A == s) * (2 if s == yes else 1) }")
    assert (model.variables["Is[no]"], model.variables["Is[yes]"]) == ((0, 1), (0, 2))


@pytest.mark.parametrize(
    ("call", "frozen"),
    [
        ("binomial(5, 0.3)", stats.binom(5, 0.3)),
        ("poisson(rate=2)", stats.poisson(2)),
        ("geometric(0.4)", stats.geom(0.4, loc=-1)),
        ("normal(1, sd=2)", stats.norm(1, 2)),
        ("exponential(0.5)", stats.expon(scale=2)),
        ("gamma(2, 3)", stats.gamma(2, scale=1 / 3)),
    ],
)
def test_named_distributions(call, frozen):
    expected = np.diff([0, *frozen.cdf([0.5, 1.5, 2.5]), 1])
    assert ddc.parse(f"variable X in 0..3; X ~ {call}").table("X") == pytest.approx(expected, abs=1e-12)


def test_a_named_distribution_takes_its_parents_values():
    table = ddc.parse("variable D in 1..3; variable X in 0..40; D ~ uniform; X | D ~ poisson(2 * D)").table(
        "X"
    )
    assert table @ np.arange(41) == pytest.approx([2, 4, 6])


def test_noisy_or():
    table = ddc.parse(COINS + "variable X in 0..1\nX | A, B ~ noisy_or(0.9, 0.3, leak=0.5)").table("X")
    assert table[..., 0] == pytest.approx(0.5 * np.outer([1, 0.1], [1, 0.7]))


def test_factors_and_features():
    network = ddc.parse("""
        variable A, B in {off, on}; variable N in 1..2
        factor A, B ~ { off, off: 30; on, on: 10; _, _: 1 }
        factor N, A ~ { _, off: N ^ 2; _, on: 0 }
        factor B ~ [2, 3]
        factor ~ 7
        feature A == B weight -1.5
    """).network
    assert [factor.weights.tolist() for factor in network.factors] == [
        [[30, 1], [1, 10]],
        [[1, 0], [4, 0]],
        [2, 3],
        7,
    ]
    assert network.features[0].weight == -1.5


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("sum(k for k in 1..D)", [1, 3, 6]),
        ("{ 2: 7; _: w[D] }", [5, 7, 15]),
        ("[w[D], 1, w[D] + 1]", [5, 1, 16]),
    ],
)
def test_the_rows_of_factors_and_utilities_may_index_by_their_variables(rows, expected):
    head = "variable D in 1..3; D ~ uniform; for i in 1..3 { let w[i] = 5 * i }"
    network = ddc.parse(f"{head}; factor D ~ {rows}; utility D ~ {rows}").network
    assert network.factors[0].weights.tolist() == network.utilities[0].numbers.tolist() == expected


def test_linear_gaussians():
    text = "variable X, Y, Z in real\nX, Y ~ normal(0, 1)\nZ | Y, X ~ normal(2 * (X - 1) - Y / 4 + X, 0.5)\nS = X - Z"
    conditionals = ddc.parse(text).network.conditionals
    assert conditionals["Z"] == LinearGaussian("Z", ("Y", "X"), -2, (-0.25, 3), 0.5)
    assert conditionals["S"] == LinearGaussian("S", ("X", "Z"), 0, (1, -1), 0)


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("D + D", (2, 4, 6)),
        ("D / 2", (0.5, 1, 1.5)),
        ("0.1 * D + 0.2", (0.3, 0.4, 0.5)),
        ("D > 5", (False, True)),
        ("1 > 0", (False, True)),
        ("A == B", (False, True)),
        ("sum(A == yes for i in 1..1)", (0, 1)),
        ("0 if D == 2 else 1 / (D - 2)", (-1, 0, 1)),
        ("D * (p > 0.5)", (0, 1, 2, 3)),
        ("Later + 1", (3, 5, 7)),
        ("sum(k for k in 1..4 if k != 2)", (8,)),
    ],
)
def test_the_states_of_a_definition(definition, expected):
    text = (
        f"X = {definition}\nLater = 2 * D; variable D in 1..3; D ~ uniform; parameter p ~ beta(1, 1)\n{COINS}"
    )
    assert typed(ddc.parse(text).variables["X"]) == typed(expected)


def test_definitions_over_many_variables():
    model = ddc.parse("""
        for i in 1..300 { variable C[i] in 0..1; variable D[i] in 1..6; C[i], D[i] ~ uniform }
        Heads = sum(C[i] for i in 1..300)
        Total = sum(D[i] for i in 1..50)
        Thirds = sum(C[i] / 3 for i in 1..30)
        Some = any(C[i] == 1 for i in 1..200)
        Spread = 1 / (1 + max(D[i] for i in 1..40) - min(D[i] for i in 1..40))
        Share = 0 if Heads == 0 else 1 / sum(C[i] for i in 1..300) if sum(C[i] for i in 1..300) > 0 else 0
    """)
    assert model.variables["Heads"] == tuple(range(301))
    assert model.variables["Total"] == tuple(range(50, 301))
    assert model.variables["Thirds"] == pytest.approx([k / 3 for k in range(31)], rel=1e-11)
    assert len(model.network.conditionals["Some"].expression.operands) == 200
    assert {1, 0.5, 0.25, 0.2} <= set(model.variables["Spread"])


def test_a_long_chain_of_definitions_in_reverse():
    text = "for t in 1..3000 { S[t] = not S[t + 1] }\nS[3001] = A == yes\nAll = sum(S[t] for t in 1..3000)\n"
    assert len(ddc.parse(text + COINS).variables["All"]) == 3001


def random_expression(chance, depth):
    """Text that means the same in this language and, with ^ as **, in Python."""
    if depth == 0:
        return chance.choice(["X", "Y", "Z", "2", "3", "0.5"])
    a, b, c = (random_expression(chance, chance.randrange(depth)) for _ in range(3))
    shapes = [
        f"{a} + {b}",
        f"{a} - {b} - {c}",
        f"{a} * {b}",
        f"{a} / 4 * {b}",
        f"-{a}",
        f"-({a}) ^ 2",
        f"2 ^ -X * {a}",
    ]
    shapes += [f"({a} < {b} <= {c})", f"({a} if {b} else {c})", f"(not {a} > {b} and {c} > 0 or {a} >= 1)"]
    return chance.choice([*shapes, f"min({a}, {b})", f"abs({a})", f"({a})", f"(0.5 + {a} != 0.5 + {b})"])


@pytest.mark.parametrize("enumerated", [2**16, 1])
def test_expressions_agree_with_python(monkeypatch, enumerated):
    monkeypatch.setattr("ddcompile.language.values.MOST_ENUMERATED", enumerated)
    chance, values = random.Random(1), (-1, 0, 2)
    checked = widened = 0
    for _ in range(150):
        text = random_expression(chance, 3)
        try:
            model = ddc.parse(f"variable X, Y, Z in {{-1, 0, 2}}; X, Y, Z ~ uniform; D = {text}")
        except ddc.ModelError as error:
            assert "has no state" in error.message
            continue
        expression = parse_expression(text, model.network)
        reached = set()
        for positions in itertools.product(range(3), repeat=3):
            given = dict(zip("XYZ", positions, strict=True))
            expected = eval(text.replace("^", "**"), {name: values[i] for name, i in given.items()})
            assert evaluate(expression, model.network.variables, given) == expected, text
            reached.add(expected)
        inferred = model.variables["D"]
        assert reached <= set(inferred), text
        assert enumerated == 1 or inferred[0] is False or reached == set(inferred), text
        checked += 1
        widened += inferred[0] is not False and reached != set(inferred)
    assert checked > 100
    assert bool(widened) == (enumerated == 1)  # Only reasoning about ranges admits values that never occur.


def test_queries_on_states_from_other_formats():
    model = ddc.Model.from_tables(
        states={"Die[3]": ["0", "1"], "a b": ["True", "False"]},
        tables={("Die[3]",): [0.25, 0.75], ("a b",): [0.1, 0.9]},
    )
    prior = model.compile().given()
    assert prior.probability('Die[1 + 2] == 1 and "a b" == True') == pytest.approx(0.075)
    assert prior.probability('Die[3] != "1" or "a b" == true') == pytest.approx(0.325)
    assert prior.expectation("4 * Die[3]") == pytest.approx(3)


@pytest.mark.parametrize(
    "text",
    [
        "X ~ [p / (p + q), q / (p + q)]",
        "X ~ [p - q, 1 - p + q]; constraint p > q",
        "X ~ [2 * p, 1 - 2 * p]; constraint p < q; constraint q < 0.5",
        "X ~ uniform; constraint p < 1e-14",
        "X ~ uniform; constraint 0.3 < p < 0.3000001; constraint abs(p - q) < 1e-9",
        "X ~ uniform; constraint p * q > 0.9999999",
        "X ~ uniform; constraint (p - q) ^ 2 < 1e-20 and log(p) < -30",
        "X ~ t; constraint t[1] + t[2] <= 1 and t[1] > 1 - 1e-9",
        "X ~ [r, 1 - r]; constraint r == s; constraint r >= 0.123 and r <= 0.123",
        "X ~ exponential(p)",
    ],
)
def test_sound_formulas_and_narrow_constraints_are_accepted(text):
    head = "parameter p, q ~ beta(1, 1); parameter t ~ dirichlet(1, 1); parameter r, s ~ beta(1, 1, resolution=1000)"
    assert len(ddc.parse(f"{head}\nvariable X in 0..1\n{text}").parameters) == 5
