"""Interventions, and priors put on a finished model."""

import numpy as np
import pytest

import ddcompile as ddc

CHAIN = """
variable A, B in {no, yes}; variable One in {it}
parameter p ~ beta(3, 1)
A ~ [0.25, 0.75]; One ~ [1]
B | A ~ { no: [1, 0]; yes: dirichlet(1, 3) }
variable C, Or in {no, yes}
C ~ [1 - p, p]
Or | A, C ~ noisy_or(0.5, 0.5)
Both = A == yes and B == yes
"""
MARKOV = "variable A, B, C in 0..1; A ~ uniform; B | A ~ uniform; C | B ~ uniform; factor B ~ [1, 2]"


def exponents(model):
    return {name: parameter.pseudo_counts for name, parameter in model.network.parameters.items()}


def test_an_intervention_cuts_a_variable_from_its_causes():
    model = ddc.parse(CHAIN)
    after = model.do({" b ": "YES", "C": None}).compile().given()
    assert after.marginal("A")["yes"] == pytest.approx(0.75)
    assert after.marginal("Both")[True] == pytest.approx(0.75)
    assert model.compile().given({"B": "yes"}).marginal("A")["yes"] == pytest.approx(1)
    assert model.do({"Both": "true"}).table("Both").tolist() == [0, 1]


def test_an_intervention_drops_only_inline_parameters_that_nothing_mentions():
    assert list(ddc.parse(CHAIN).do({"B": "no", "C": "no"}).parameters) == ["p"]
    constrained = ddc.parse(CHAIN + "constraint P(B=yes | A=yes) > p").do({"B": "no"})
    assert list(constrained.parameters) == ["p", "P(B | A=yes)"]


def test_an_intervention_on_a_real_variable():
    model = ddc.parse(
        "variable X, Y, Z in real; X ~ normal(0, 1); Y | X ~ normal(X, 1); Z | Y ~ normal(2 * Y, 3)"
    )
    after = model.do({"Y": "1.5"}).compile().given()
    assert [(after.marginal(name).mean, after.marginal(name).std) for name in "XYZ"] == [
        (0, 1),
        (1.5, 0),
        (3, 3),
    ]
    with pytest.raises(ddc.EvidenceError, match="finite number"):
        model.do({"Y": float("nan")})


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        (CHAIN, {"Aa": "no"}, "did you mean 'A'"),
        (CHAIN, {"A": "maybe"}, "no state"),
        (CHAIN, {"A": {"no", "yes"}}, "one state"),
        (CHAIN, {"A": "no", "a": "yes"}, "twice"),
        (CHAIN, {"p": 0.5}, "is a parameter"),
    ],
)
def test_bad_interventions(text, assignments, message):
    with pytest.raises(ddc.EvidenceError, match=message):
        ddc.parse(text).do(assignments)


def test_an_intervention_cuts_tables_and_keeps_factors():
    model = ddc.parse("""
        variable A, B, C in 0..1
        A ~ [0.2, 0.8]; B | A ~ { 0: [0.9, 0.1]; 1: [0.3, 0.7] }
        factor B, C ~ { 1, 1: 3; _, _: 1 }
    """)
    after = model.do({"B": 1}).compile().given()
    assert (after.marginal("A")[1], after.marginal("C")[1]) == pytest.approx((0.8, 0.75))
    after = model.do({"C": 1}).compile().given()
    assert after.marginal("B")[1] == pytest.approx(3 * 0.58 / (3 * 0.58 + 0.42))


def test_an_exponent_replaces_every_row():
    model = ddc.parse(CHAIN).with_priors(2)
    assert exponents(model) == dict.fromkeys(["P(A)", "P(B | A=no)", "P(B | A=yes)", "P(C)"], (2, 2))
    assert model.parameters["P(B | A=no)"] == ("P(B=no | A=no)", "P(B=yes | A=no)")


def test_a_strength_keeps_every_table_and_every_existing_prior():
    before = ddc.parse(CHAIN)
    after = before.with_priors(strength=20)
    assert exponents(after) == {
        **exponents(before),
        "P(A)": (5, 15),
        "P(B | A=no)": (20, pytest.approx(2e-11)),
    }
    for name in before.variables:
        np.testing.assert_allclose(after.table(name), before.table(name), atol=1e-11)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (CHAIN, {"pseudo_count": 0}),
        (CHAIN, {"pseudo_count": "1"}),
        (CHAIN, {"strength": float("inf")}),
        (CHAIN, {"pseudo_count": 1, "strength": 1}),
        (MARKOV, {}),
        ('variable A, B in {1, "1"}; A ~ uniform; B | A ~ uniform', {}),
        ("variable X in real; X ~ normal(0, 1)", {}),
    ],
)
def test_bad_priors(text, arguments):
    with pytest.raises(ddc.ModelError):
        ddc.parse(text).with_priors(**arguments)
