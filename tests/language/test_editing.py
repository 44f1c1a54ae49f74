"""Editing and inspecting a model, against the same model written as text."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

import ddcompile as ddc

HEAD = """
variable Rain, Sprinkler in {no, yes}
variable Wet in {dry, damp, soaked}
Rain ~ [0.8, 0.2]
Sprinkler | Rain ~ { no: [0.6, 0.4]; yes: dirichlet(99, 1) }
"""
WET = """Wet | Sprinkler, Rain ~ {
    no, no: [1, 0, 0]; no, yes: [0.2, 0.5, 0.3]; yes, no: dirichlet(1, 2, 7); yes, yes: [0, 0.1, 0.9]
}"""
GARDEN = ddc.parse(HEAD + WET)
LINE = "variable X, Y in real\nX ~ normal(1, 2)\n"


def same(model, text, tmp_path):
    model.save(tmp_path / "edited.ddm")
    ddc.parse(text).save(tmp_path / "written.ddm")
    lines = [sorted((tmp_path / f"{name}.ddm").read_text().splitlines()) for name in ("edited", "written")]
    assert lines[0] == lines[1]
    assert dict(model.parameters) == dict(ddc.parse(text).parameters)


def test_a_cpt_has_labels_and_priors():
    cpt = GARDEN.cpt("wet")
    assert cpt.parents == GARDEN.parents("Wet") == ("Sprinkler", "Rain")
    assert cpt.to_pandas().loc[("yes", "no"), "soaked"] == pytest.approx(0.7)
    assert np.array_equal(np.asarray(cpt), GARDEN.table("Wet"))
    assert str(cpt).splitlines()[5].split()[:6] == ["yes", "no", "0.1", "0.2", "0.7", "dirichlet(1,"]
    assert "dirichlet(1, 2, 7)" in cpt._repr_html_()


def test_a_cpt_prints_as_many_rows_as_are_asked_for():
    assert GARDEN.cpt("Wet").to_string(max_rows=3).endswith("and 1 more row")
    for bad in (0, -1, "all"):
        with pytest.raises(ddc.EvidenceError, match="max_rows is a whole number"):
            GARDEN.cpt("Wet").to_string(bad)


def test_a_row_that_the_steps_share_prints_its_prior():
    model = ddc.parse(
        "for t in 1.. { variable A[t] in 0..1 }\nA[1] ~ uniform\nfor t in 2.. { A[t] | A[t - 1] ~ dirichlet(1, 3) }"
    )
    assert str(model.cpt("A[2]")).endswith("0.75  P(A[t] | A[t-1]=1) ~ dirichlet(1, 3)")


def test_every_kind_of_conditional_prints():
    model = ddc.parse(
        "parameter p ~ beta(2, 3)\nvariable A, B, C in {no, yes}\nA ~ [1 - p, p]\nB | A ~ noisy_or(0.5)\n"
        "C ~ [1 - p * p, p * p]\nD = (A == yes) + (B == yes)"
    )
    for name, words in {"A": "p ~ beta(2, 3)", "B": "noisy_or(0.5", "C": "p * p", "D": "D=2"}.items():
        assert words in str(model.cpt(name))
    line = ddc.parse(LINE + "Y | X ~ normal(3 * X, 1)").cpt("Y")
    assert "normal(3 * X" in str(line) and "normal(3 * X" in line.to_pandas().iloc[0, 0]


@pytest.mark.parametrize(
    "reshape",
    [
        lambda frame: frame.iloc[[2, 0, 3, 1], [1, 2, 0]],
        lambda frame: frame.swaplevel().sort_index(),
        lambda frame: frame.reset_index().iloc[::-1, ::-1],
        lambda frame: frame.rename_axis([None, None]),
        lambda frame: frame.to_numpy().reshape(2, 2, 3).tolist(),
    ],
)
def test_a_frame_is_read_by_its_labels(reshape):
    edited = GARDEN.with_table("Wet", reshape(GARDEN.cpt("Wet").to_pandas()))
    assert edited.parents("Wet") == ("Sprinkler", "Rain")
    assert edited.table("Wet") == pytest.approx(GARDEN.table("Wet"))
    assert list(edited.parameters) == ["P(Sprinkler | Rain=yes)"]


def test_a_root_takes_its_frame_a_series_or_a_marginal():
    series = pd.Series({"yes": 0.2, "no": 0.8})
    for rows in (
        GARDEN.cpt("Rain").to_pandas(),
        series,
        dict(series),
        GARDEN.compile().given().marginal("Rain"),
    ):
        assert GARDEN.with_table("Rain", rows).table("Rain") == pytest.approx([0.8, 0.2])


@pytest.mark.parametrize(
    "rows", ["dirichlet(1, 2, 3)", "{ no: uniform\n yes: dirichlet(2, resolution=9) }", "[0.1, 0.2, 0.7]"]
)
def test_text_means_what_it_does_in_a_file(rows, tmp_path):
    same(GARDEN.with_table("Wet", rows, parents="Rain"), f"{HEAD}Wet | Rain ~ {rows}", tmp_path)


def test_parameters_stay_while_anything_uses_them(tmp_path):
    head = (
        "variable A, B in 0..1\nparameter p, q ~ beta(1, 1)\nparameter spare ~ beta(1, 2)\nconstraint p < q\n"
    )
    model = ddc.parse(head + "parameter r ~ beta(3, 1)\nA ~ [1 - r, r]\nB ~ [1 - p, p]")
    rows = "[1 - q + p, q - p]"  # A distribution only under the constraint.
    same(model.with_table("A", rows).with_table("B", [0.5, 0.5]), f"{head}A ~ {rows}\nB ~ uniform", tmp_path)
    assert list(model.without("A").parameters) == ["p", "q", "spare"]


def test_a_constraint_on_a_row_holds_for_its_new_prior():
    model = ddc.parse("variable A in 0..1\nA ~ dirichlet(5, 1)\nconstraint P(A=1) > 0.5")
    assert model.with_table("A", "dirichlet(1)").table("A") == pytest.approx([0.25, 0.75], abs=1e-4)


def test_variables_come_and_go(tmp_path):
    muddy = GARDEN.with_variable("Mud", ["no", "yes"], "dirichlet(1)", parents=["Wet"])
    same(muddy, f"{HEAD}{WET}\nvariable Mud in {{no, yes}}\nMud | Wet ~ dirichlet(1)", tmp_path)
    same(muddy.without("Mud"), HEAD + WET, tmp_path)
    assert list(muddy.without(["Wet", "Mud"], "Sprinkler").variables) == ["Rain"]
    assert GARDEN.with_variable("Die", "1..6", "uniform").variables["Die"] == (1, 2, 3, 4, 5, 6)


def test_priors_on_only_some_tables():
    model = GARDEN.with_priors(strength=20, only=["rain"])
    assert set(model.parameters) == {*GARDEN.parameters, "P(Rain)"}
    assert "dirichlet(16, 4)" in str(model.cpt("Rain"))


def test_linear_gaussian_networks_are_edited_with_text():
    model = ddc.parse(LINE + "Y ~ normal(0, 1)").with_table("Y", "normal(3 * X, 1)", ["X"])
    model = model.with_variable("Z", "real", "normal(Y - X, 2)", ["Y", "X"])
    assert model.parents("Z") == ("Y", "X")
    assert model.compile().given().marginal("Z").std == pytest.approx(21**0.5)
    assert model.without("Z").compile().given({"X": 2}).given({"Y": 1}).evidence == {"X": 2, "Y": 1}
    with pytest.raises(ddc.ModelError, match="are text"):
        model.with_table("X", [0.5, 0.5])


def test_a_relaxed_model_stays_relaxed():
    relaxed = ddc.learn(GARDEN).model.relax(2**20)
    assert relaxed.with_table("Rain", [0.5, 0.5]).without("Wet").memory == 2**20


FRAME = GARDEN.cpt("Wet").to_pandas()
TIED = ddc.parse("variable A, B in 0..1\nA, B ~ uniform\nconstraint A <= B")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda: GARDEN.with_table("Rain", "uniform", ["Wet"]), "cycle: "),
        (lambda: GARDEN.with_table("Rain", np.eye(2), ["Rain"]), "cycle: Rain -> Rain"),
        (lambda: GARDEN.with_table("Wet", np.eye(3)), r"has shape \(3, 3\), and needs \(2, 2, 3\)"),
        (lambda: GARDEN.with_table("Rain", [0.5, 0.6]), "sums to 1.1"),
        (lambda: GARDEN.with_table("Rain", None), "shape"),
        (lambda: GARDEN.with_table("Rain", "dirichlet(1, 2, 3)"), "<rows>:1:8: .* 2, not 3"),
        (lambda: GARDEN.with_table("Rain", "uniform\nconstraint Wet == dry"), "not another statement"),
        (lambda: GARDEN.with_table("Wet", FRAME[1:]), r"one row for P\(Wet \| Sprinkler=no, Rain=no\)"),
        (lambda: GARDEN.with_table("Wet", FRAME.rename(columns={"dry": "arid"})), "no state 'arid'"),
        (lambda: GARDEN.with_table("Wet", FRAME, ["Rain"]), "needs its parents, Rain"),
        (lambda: GARDEN.with_table("Wet", "uniform", ["Rian"]), "did you mean 'Rain'"),
        (lambda: GARDEN.with_variable("Rain", [0, 1], "uniform"), "already declared"),
        (lambda: GARDEN.with_variable("Mud", [0, 0], "uniform"), "state 0 twice"),
        (lambda: GARDEN.without("Rain"), "parent of Sprinkler, Wet"),
        (lambda: GARDEN.with_priors(only=["Mud"]), "no variable 'Mud'"),
        (lambda: TIED.without("A"), "factor, feature or constraint"),
        (lambda: TIED.with_table("A", "dirichlet(1)"), "normaliser"),
    ],
)
def test_a_bad_edit_is_explained(edit, words):
    with pytest.raises(ddc.Error, match=words):
        edit()


LINKS = {
    "none": "A, B ~ dirichlet(1, 2)",
    "shared": "parameter p ~ beta(1, 1)\nA, B ~ [1 - p, p]",
    "constrained": "A, B ~ dirichlet(1, 2)\nconstraint P(A=1) < P(B=1)",
    "factor": "A, B ~ [0.3, 0.7]\nfactor A, B ~ { 0, 0: 5; _, _: 1 }",
    "constraint": "A, B ~ [0.3, 0.7]\nconstraint A <= B",
    "definition": "A, B ~ [0.3, 0.7]\nS = A + B",
}


@pytest.mark.parametrize("link", LINKS)
def test_independence_agrees_with_the_joint_distribution(link):
    model = ddc.parse(
        f"variable A, B, C in 0..1\nC | B ~ {{ 0: [0.9, 0.1]; 1: [0.2, 0.8] }}\n{LINKS[link]}",
    )
    prior, names = model.compile().given(), list(model.variables)

    def holds(first, second, given):
        joint = prior.joint([first, second, *given]).table
        product = joint.sum(0, keepdims=True) * joint.sum(1, keepdims=True)
        return np.allclose(joint * joint.sum((0, 1)), product, atol=1e-7)

    for first, second in itertools.permutations(names, 2):
        rest = [name for name in names if name not in (first, second)]
        for given in ([], rest[:1], rest):
            proved = model.independent(first, second, given)
            assert proved == holds(first, second, given) or (not proved and link == "definition")
        assert (second in model.markov_blanket(first)) != model.independent(first, second, rest)
    assert model.independent("A", "B") == (link in ("none", "definition"))
    assert model.independent("A", ["B", "C"], given="A") and not model.independent("A", "A")


def test_findings_add_up():
    circuit = GARDEN.compile(targets=["Rain"])
    first = circuit.given({"Rain": {"no": 0.2, "yes": 0.5}, "Sprinkler": {"no": 3}})
    both = pickle.loads(pickle.dumps(first)).given({"rain": {"no": 2, "yes": 3}, "Wet": {"damp", "dry"}})
    whole = circuit.given({"Rain": {"no": 0.4, "yes": 1.5}, "Sprinkler": {"no": 3}, "Wet": {"damp", "dry"}})
    assert both.log_evidence == pytest.approx(whole.log_evidence)
    assert dict(both.marginal("Rain")) == pytest.approx(dict(whole.marginal("Rain")))
    assert first.given({"Sprinkler": "no", "Rain": None}).log_evidence == pytest.approx(first.log_evidence)
    with pytest.raises(ddc.ImpossibleEvidenceError, match="rules out Sprinkler=yes"):
        first.given({"Sprinkler": "yes"})


def test_the_obvious_conversions_give_probabilities():
    posterior = GARDEN.compile().given()
    rain = pickle.loads(pickle.dumps(posterior.marginal("Rain")))
    assert dict(rain) == pd.Series(rain).to_dict() == pytest.approx({"no": 0.8, "yes": 0.2})
    assert np.asarray(rain) == pytest.approx([0.8, 0.2])
    wide, long = pd.DataFrame(posterior.marginals()), posterior.to_pandas()
    assert wide.loc["yes", "Rain"] == pytest.approx(0.2) and np.isnan(wide.loc["dry", "Rain"])
    assert list(long.probability) == [wide.loc[line.state, line.variable] for line in long.itertuples()]
    assert pd.Series(posterior.joint(["Rain", "Sprinkler"]))["no", "yes"] == pytest.approx(0.32)


@pytest.mark.parametrize("library", ["pyagrum", pytest.param("pgmpy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("extra", ["", "factor Wet, Rain ~ { dry, no: 3; _, _: 1 }\nfactor Rain ~ [1, 2]"])
def test_a_peer_gets_the_same_distribution(library, extra):
    pytest.importorskip(library)
    model = ddc.parse(
        f"{HEAD}{WET}\n{extra}".replace("dirichlet(99, 1)", "uniform").replace(
            "dirichlet(1, 2, 7)", "uniform"
        )
    )
    back = getattr(ddc.Model, f"from_{library}")(getattr(model, f"to_{library}")())
    assert back.variables == model.variables
    assert extra or back.parents("Wet") == ("Sprinkler", "Rain")
    joints = [each.compile().given().joint(list(model.variables)).table for each in (back, model)]
    assert joints[0] == pytest.approx(joints[1])
    with pytest.raises(ddc.ModelError, match="would be lost"):
        getattr(GARDEN, f"to_{library}")()


DOSE = """
input Dose in real
variable Sex, Dead in {no, yes}
variable Weight in real
parameter a, b, mu ~ normal(0, 3)
parameter shift ~ normal(mu, 1)
let risk = logistic(a + b * Dose + (2 if Sex == yes else 1))
Sex ~ dirichlet(2, 3)
Dead | Dose, Sex ~ bernoulli(risk)
"""
WEIGHT = "Weight | Sex ~ { no: normal(60, 9); yes: normal(70 + shift, 9) }"


def test_inputs_measurements_and_any_prior(tmp_path):
    model = ddc.parse(DOSE + WEIGHT)
    assert model.variables["Dose"] == () and model.parents("Dead") == ("Dose", "Sex")
    assert model.table("Sex") == pytest.approx([0.4, 0.6])
    assert model.cpt("Weight").to_pandas().loc["no", "Weight"] == "normal(60, 9)"
    assert "logistic" in str(model.cpt("Dead"))
    for name, words in {"Dose": "an input", "Dead": "Dose's value", "Weight": "real"}.items():
        with pytest.raises(ddc.EvidenceError, match=words):
            model.table(name)
    rows = "bernoulli(risk / 2)"
    same(model.with_table("Dead", rows), DOSE.replace("bernoulli(risk)", rows) + WEIGHT, tmp_path)
    with pytest.raises(ddc.ModelError, match="Sex"):
        model.with_table("Dead", rows, ["Dose"])
    assert list(model.without("Weight").parameters) == ["a", "b", "P(Sex)"]
    assert not model.without("Dead", "Dose").network.formulas
    counted = model.with_variable("Visits", "count", "poisson(exp(mu))")
    assert not counted.independent("Visits", "Weight") and counted.independent("Visits", "Dead")
    assert counted.markov_blanket("Visits") == ("Sex", "Weight")


def test_an_edit_may_change_the_kind_of_model(tmp_path):
    line = LINE + "Y | X ~ normal(3 * X, 1)"
    mixed = ddc.parse(line).with_variable("Coin", [0, 1], [0.5, 0.5])
    same(mixed, f"{line}\nvariable Coin in 0..1\nCoin ~ uniform", tmp_path)
    assert mixed.without("Coin").compile().given().marginal("Y").mean == pytest.approx(3)
    heavy = ddc.parse(line).with_table("Y", "student_t(3, X, 1)")
    same(heavy.with_table("X", "normal(1, 2)").with_table("Y", "normal(3 * X, 1)"), line, tmp_path)


def test_labels_are_read_at_every_depth():
    no, yes = pd.Series({"yes": 0.3, "no": 0.7}), {"yes": 0.8, "no": 0.2}
    for rows in ([no, yes], {"yes": yes, "no": no}, {"yes": [0.2, 0.8], "no": [0.7, 0.3]}):
        assert GARDEN.with_table("Sprinkler", rows).table("Sprinkler").tolist() == [[0.7, 0.3], [0.2, 0.8]]


def test_a_series_of_shares_is_a_whole_table():
    days = pd.DataFrame({"Rain": ["yes", "no", "no", "yes"], "Sprinkler": ["no", "yes", "no", "no"]})
    shares = days.groupby("Rain")["Sprinkler"].value_counts(normalize=True)
    for rows in (shares, shares.swaplevel()):
        assert GARDEN.with_table("Sprinkler", rows).table("Sprinkler").tolist() == [[0.5, 0.5], [1, 0]]


def test_an_edit_loses_neither_priors_nor_the_order_of_parents_unasked():
    with pytest.raises(ddc.ModelError, match="lose its priors"):
        GARDEN.with_table("Wet", GARDEN.cpt("Wet"))
    with pytest.raises(ddc.ModelError, match="not a set"):
        GARDEN.with_table("Wet", GARDEN.table("Wet"), parents={"Rain", "Sprinkler"})


def test_an_edit_may_use_the_models_constants():
    model = ddc.parse("let n = 3; variable A in 0..n; A ~ uniform").with_table("A", "binomial(n, 0.5)")
    assert model.compile().given().probability("A < n") == pytest.approx(7 / 8)
    line = ddc.parse(f"let gain = -3\n{LINE}Y ~ normal(0, 1)").with_table("Y", "normal(gain * X, 1)", ["X"])
    assert line.compile().given().expectation("Y + gain") == pytest.approx(-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.with_table("X[2]", [0.5, 0.5], parents=[]),
        lambda model: model.with_variable("X[3]", [0, 1], [0.5, 0.5]),
        lambda model: model.without("X[2]"),
        lambda model: model.do({"X[2]": 0}),
        lambda model: model.markov_blanket("X[2]"),
    ],
)
def test_one_step_of_an_open_loop_does_not_stand_for_the_rest(call):
    model = ddc.parse("""
        for t in 1.. { variable X[t] in 0..1 }
        X[1] ~ [0.5, 0.5]
        for t in 2.. { X[t] | X[t-1] ~ { 0: [0.9, 0.1]; 1: [0.2, 0.8] } }
    """)
    with pytest.raises(ddc.ModelError, match="open loop"):
        call(model)
    call(model.unroll(2))
