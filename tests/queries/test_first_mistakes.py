"""A call made as another library would take it is refused or remarked on, and never quietly misread."""

import subprocess
import sys
from pathlib import Path

import pytest

import ddcompile as ddc

MODELS = Path(__file__).parents[2] / "models"
ILLNESS = ddc.parse("""
    variable Ill, Cough in {no, yes}
    Ill ~ [0.9, 0.1]
    Cough | Ill ~ { no: [0.8, 0.2]; yes: [0.25, 0.75] }
""")


@pytest.mark.parametrize(
    "ask",
    [
        lambda posterior, names: posterior.map(names),
        lambda posterior, names: posterior.top(2, names),
        lambda posterior, names: posterior.joint(names),
        lambda posterior, names: posterior.most_informative(names),
    ],
    ids=["map", "top", "joint", "most_informative"],
)
def test_states_are_not_dropped_where_names_belong(ask):
    posterior = ILLNESS.compile().given()
    with pytest.raises(ddc.EvidenceError, match=r"takes names, such as \['Cough'\], and no states"):
        ask(posterior, {"Cough": "yes"})
    as_model_variables = {"Cough": ILLNESS.variables["Cough"]}
    assert str(ask(posterior, as_model_variables)) == str(ask(posterior, ["Cough"]))


def test_a_marginal_of_several_points_to_joint():
    with pytest.raises(ddc.EvidenceError, match="use joint"):
        ILLNESS.compile().given().marginal(["Ill", "Cough"])


@pytest.mark.parametrize("argument", ["network.bif", [("Ill", "Cough")]])
def test_the_constructor_names_the_ways_to_make_a_model(argument):
    with pytest.raises(ddc.ModelError, match=r"ddc\.load.*from_data"):
        ddc.Model(argument)


def test_learning_a_structure_points_to_its_model():
    table = {"Ill": ["no", "yes"] * 5, "Cough": ["no", "yes"] * 5}
    with pytest.raises(ddc.Error, match=r"pass its \.model"):
        ddc.learn(ddc.learn_structure(table), table)


def test_a_pseudo_count_goes_by_its_name():
    fit = ddc.learn(ILLNESS.with_priors(pseudo_count=2), {"Ill": ["yes"]})
    assert fit.parameters()["P(Ill=yes)"].mean == pytest.approx(3 / 5)


@pytest.mark.parametrize(
    "model",
    [
        ILLNESS.with_priors(strength=50),
        ddc.parse("parameter p ~ beta(1, 1); variable Cough in {no, yes}; Cough ~ bernoulli(p)"),
    ],
)
def test_a_strength_that_would_change_nothing_is_refused(model):
    with pytest.raises(ddc.ModelError, match="every row of Cough has a prior already"):
        model.with_priors(strength=1000, only=["Cough"])


def test_a_strength_still_fills_the_fixed_rows_of_a_mixed_cpt():
    mixed = ILLNESS.with_table("Cough", "{ no: dirichlet(4, 1); yes: [0.25, 0.75] }")
    text = str(mixed.with_priors(strength=100, only=["Cough"]).cpt("Cough"))
    assert "dirichlet(4, 1)" in text
    assert "dirichlet(25, 75)" in text


def test_a_batch_says_when_it_chains_all_rows_into_one_sequence():
    circuit = ddc.load(MODELS / "weather.ddm").compile()
    days = {"station": ["a", "a", "b"], "Temperature": [21.5, 16.0, 25.0]}
    assert "one sequence" in repr(circuit.batch(days))
    assert "one sequence" not in repr(circuit.batch(ddc.dataset(days, case="station")))
    assert "one sequence" not in repr(circuit.batch({"Temperature": days["Temperature"]}))
    assert "one sequence" not in repr(ILLNESS.compile().batch({"id": [1], "Cough": ["yes"]}))


def test_the_command_says_so_too():
    command = [sys.executable, "-m", "ddcompile", "batch", MODELS / "weather.ddm", "-"]
    table = "station,Temperature\na,21.5\nb,25\n"
    done = subprocess.run(command, input=table, capture_output=True, text=True, check=True)
    assert "one sequence" in done.stderr


def test_text_given_to_load_points_to_parse():
    with pytest.raises(ddc.Error, match=r"use ddc\.parse"):
        ddc.load((MODELS / "sprinkler.ddm").read_text())


def test_a_policy_asked_in_the_wrong_order_gives_the_right_one():
    policy = ddc.load(MODELS / "oil_wildcatter.ddm").solve().policy["Drill"]
    with pytest.raises(ddc.Error, match=r"Test has no state 'closed'.*the states of \(Test, Result\)"):
        policy["closed", "yes"]
    assert ("closed", "yes") not in policy
