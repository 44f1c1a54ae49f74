"""What `compile` makes: a circuit for some targets, its printed strategies, and the limits of each back end."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from enumeration import random_evidence, random_toy

import ddcompile as ddc

MODELS = Path(__file__).parents[2] / "models"

# A pair of causes, and below them forty variables of which every two have a common child.
WIDE = """
variable Cause, Effect in 0..1; Cause ~ [0.7, 0.3]; Effect | Cause ~ { 0: [0.9, 0.1]; 1: [0.2, 0.8] }
for i in 1..40 { variable S[i] in 0..1; S[i] | Effect ~ { 0: [0.6, 0.4]; 1: [0.1, 0.9] } }
for i in 2..40 { for j in 1..i - 1 {
    variable Both[i, j] in 0..1
    Both[i, j] | S[i], S[j] ~ { 0, 0: [1, 0]; 0, 1: [1, 0]; 1, 0: [1, 0]; 1, 1: [0.5, 0.5] }
} }
"""


@pytest.mark.parametrize(
    "kind", [{}, {"factors": 2}, {"uncertain": 0.5, "tied": 0.8}], ids=["fixed", "markov", "tied"]
)
def test_a_target_has_its_enumerated_posterior_whatever_the_evidence_is_on(kind):
    checked = 0
    for seed in range(15):
        random = np.random.default_rng(seed)
        toy = random_toy(random, **kind)
        target, prior = str(random.choice(list(toy.sizes))), toy.weights()
        if not prior.any():
            continue
        circuit = ddc.parse(toy.text()).compile(targets=[target])
        for evidence in (
            {},
            random_evidence(random, toy, soft=True),
            random_evidence(random, toy, soft=False),
        ):
            if total := (weights := prior * toy.likelihood(evidence)).sum():
                posterior = circuit.given(evidence)
                assert posterior.marginal(target).probabilities == pytest.approx(
                    toy.project(weights / total, [target]), abs=1e-10
                )
                assert posterior.log_evidence == pytest.approx(np.log(total / prior.sum()), abs=1e-10)
                checked += 1
    assert checked > 25


def test_targets_make_a_wide_network_narrow(tmp_path):
    model = ddc.parse(WIDE)
    with pytest.raises(ddc.TooLargeError, match=r"compile\(targets="):
        model.compile(memory=2**24)
    circuit = model.compile(memory=2**24, targets=["cause"])
    assert ["targets", "Cause"] in [line.split() for line in str(circuit).splitlines()]
    circuit.save(tmp_path / "a.ddc")
    joint = np.array([0.7, 0.3]) * (np.array([[0.9, 0.1], [0.2, 0.8]]) @ np.array([0.4, 0.9]) ** 2)
    for each in (circuit, pickle.loads(pickle.dumps(circuit)), ddc.load_circuit(tmp_path / "a.ddc")):
        assert each.given().marginal("Cause")[1] == pytest.approx(0.3)
        assert each.given({"Both[9,4]": 1}).marginal("Cause")[1] == pytest.approx(joint[1] / joint.sum())
        batch = each.batch({"Both[9,4]": [1, None]})
        assert batch.marginal("Cause")[:, 1] == pytest.approx([joint[1] / joint.sum(), 0.3])


def test_a_target_learns_from_data_on_variables_that_it_does_not_depend_on():
    model = ddc.parse("parameter p ~ beta(1, 1); variable X, Y in 0..1; X, Y ~ [1 - p, p]")
    circuit = model.compile(targets=["X"], data={"Y": [1, 1, 0]})
    assert circuit.given().marginal("X")[1] == pytest.approx(3 / 5)
    assert circuit.given({"Y": 1}).marginal("X")[1] == pytest.approx(4 / 6)


def test_a_parameter_as_the_target():
    model = ddc.parse("parameter p ~ beta(1, 3); variable X in 0..1; X ~ [1 - p, p]")
    circuit = model.compile(targets=["p"])
    assert circuit.given().marginal("p").mean == pytest.approx(1 / 4)
    assert circuit.given({"X": 1}).marginal("p").mean == pytest.approx(2 / 5)


def test_a_real_target():
    model = ddc.parse("variable X, Y in real; X ~ normal(0, 1); Y | X ~ normal(X, 1)")
    found = model.compile(targets="X").given({"Y": 3}).marginal("X")
    assert (found.mean, found.std) == pytest.approx((1.5, 0.5**0.5))


def test_a_misspelt_target():
    with pytest.raises(ddc.EvidenceError, match="did you mean 'Rain'"):
        ddc.load(MODELS / "sprinkler.ddm").compile(targets=["Rian"])


def test_a_question_beyond_the_targets_says_why_it_has_no_answer():
    posterior = ddc.load(MODELS / "sprinkler.ddm").compile(targets=["Rain"]).given()
    with pytest.raises(ddc.EvidenceError, match="targets"):
        posterior.marginal("Wet")


def test_a_printed_circuit_says_how_each_parameter_is_summed_out():
    model = ddc.parse("""
        parameter once, twice, root ~ beta(2, 3); parameter stepped ~ beta(2, 3, resolution=10)
        variable A, B, C, D, E, F in 0..1
        A ~ [1 - once, once]; B, C ~ [1 - twice, twice]; D ~ [1 - root^0.5, root^0.5]
        E, F ~ [1 - stepped, stepped]
    """)
    ways = {name: way for way, name in re.findall(r"^ +(.+): (\w+)$", str(model.compile()), re.M)}
    assert list(ways) == ["once", "twice", "root", "stepped"]
    for way, word in zip(ways.values(), ["mean", "collapsed counts", "quadrature", "chain"], strict=True):
        assert word in way
    assert "parameters" not in str(ddc.load(MODELS / "ising.ddm").compile())


@pytest.fixture(scope="module")
def real():
    return ddc.load(MODELS / "gaussian.ddm").compile()


@pytest.fixture(scope="module")
def relaxed():
    model = ddc.load(MODELS / "ising.ddm").relax(memory=2000)
    assert model.deleted
    return model.compile()


def test_every_back_end_has_the_same_circuit_and_posterior(real, relaxed):
    for circuit in (real, relaxed, ddc.load(MODELS / "sprinkler.ddm").compile(targets="Rain")):
        assert (type(circuit), type(circuit.given())) == (ddc.Circuit, ddc.Posterior)


@pytest.mark.parametrize(
    ("call", "ask"),
    [
        ("multiply_adds", lambda circuit: circuit.multiply_adds),
        ("top", lambda circuit: circuit.given().top(2)),
        ("sensitivity", lambda circuit: circuit.given().sensitivity("Wall > 20")),
    ],
)
def test_what_real_variables_rule_out_is_refused_by_name(real, call, ask):
    with pytest.raises(ddc.Error, match=f"{call} needs discrete variables"):
        ask(real)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("joint", [["S[1,1]", "S[1,2]"]]),
        ("map", []),
        ("top", [2]),
        ("expectation", ["S[1,1]"]),
        ("sample", [5]),
        ("sensitivity", [{"S[1,1]": 1}]),
        ("entropy", []),
        ("mutual_information", ["S[1,1]", "S[1,2]"]),
        ("most_informative", ["S[1,1]"]),
    ],
)
def test_what_deleted_edges_rule_out_is_refused_by_name(relaxed, call, arguments):
    with pytest.raises(ddc.Error, match=f"{call} needs an exact circuit"):
        getattr(relaxed.given(), call)(*arguments)


def test_a_circuit_that_cannot_be_written_leaves_no_file(real, relaxed, tmp_path):
    with pytest.raises(ddc.Error, match="no real variables"):
        real.save(tmp_path / "a.ac")
    for name in ("a.ac", "a.ddc"):
        with pytest.raises(ddc.Error, match="needs an exact circuit"):
            relaxed.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_test_beyond_the_targets_says_why_it_has_no_answer():
    posterior = ddc.load(MODELS / "sprinkler.ddm").compile(targets=["Rain"]).given()
    with pytest.raises(ddc.ModelError, match=r"leaves Wet out; add it to compile\(targets"):
        posterior.probability("Wet == yes")


def test_a_wider_network_is_compiled_once_even_if_it_fills_the_budget():
    lines = ["for i in 1..12 { for j in 1..12 { variable X[i, j] in 0..1 } }", "X[1, 1] ~ [0.3, 0.7]"]
    lines.append(
        "for k in 2..12 { X[1, k] | X[1, k - 1] ~ [0.2 + 0.5 * X[1, k - 1], 0.8 - 0.5 * X[1, k - 1]] }"
    )
    lines.append("for k in 2..12 { X[k, 1] ~ uniform }")
    row = "binomial(1, 0.1 + X[i - 1, j] / 3 + X[i, j - 1] / 4)"
    lines.append("for i in 2..12 { for j in 2..12 { X[i, j] | X[i - 1, j], X[i, j - 1] ~ " + row + " } }")
    model = ddc.parse("\n".join(lines))
    circuit = model.compile(targets=["X[1,2]"], memory=3 * model.compile().backend.held())
    first = circuit.given({"X[12,12]": 1})
    first.probability("X[1,1] == X[1,2]")
    assert circuit.given({"X[12,12]": 0}).answers.compiled is first.answers.compiled


def test_a_real_model_with_no_targets_has_no_divergence_from_itself():
    circuit = ddc.load(MODELS / "gaussian.ddm").compile(targets=[])
    assert ddc.kl(circuit, circuit) == 0


PAIR = "variable X, Y in 0..1; X ~ [0.6, 0.4]; Y | X ~ { 0: [0.5, 0.5]; 1: [1, 0] }"


def test_an_unobserved_finding_does_not_widen_the_targets():
    circuit = ddc.parse(PAIR).compile(targets=["X"])
    assert dict(circuit.given({"Y": None}).map()) == {"X": 0}
    with pytest.raises(ddc.EvidenceError, match="no variable 'Z'"):
        circuit.given({"Z": None})


def test_a_divergence_across_different_targets_says_what_is_left_out():
    circuit = ddc.parse(PAIR).compile(targets=["X"])
    with pytest.raises(ddc.ModelError, match="leaves Y out"):
        ddc.kl(circuit.given({"Y": 0}), circuit)


@pytest.mark.parametrize("text", ["1e308 * A", "1e308 * A > 1"])
def test_a_value_past_the_range_of_floats_is_no_silent_nan(text):
    with pytest.raises(ddc.ModelError, match=r"1\.8e308"):
        ddc.parse("variable A in 1..6; A ~ uniform").compile().given().expectation(text)


def test_a_lattice_past_the_budget_is_not_blamed_on_accuracy():
    text = "parameter a, b ~ beta(1, 1, resolution=20); variable X, Y in 0..1; X ~ [1 - a, a]\n"
    circuit = ddc.parse(text + "Y | X ~ { 0: [1 - a * b, a * b]; 1: [1 - b, b] }").compile(memory=30000)
    with pytest.raises(ddc.TooLargeError, match="Raise the budget"):
        circuit.given({"Y": 1}).marginals()


def test_compile_takes_names_or_none():
    model = ddc.parse(PAIR)
    assert model.compile(observed=None).given().marginal("Y")[1] == pytest.approx(0.3)
    for argument in ("observed", "targets"):
        with pytest.raises(ddc.EvidenceError, match="no variable 3"):
            model.compile(**{argument: 3})
