"""Evidence as people write it, numbers at the edge of float64, limits, and sharing."""

import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ddcompile as ddc

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture(scope="module")
def sprinkler():
    return ddc.load(MODELS / "sprinkler.ddm").compile()


def findings(count, chance):
    return ddc.parse(f"""
        variable Class in {{a, b}}; Class ~ [0.5, 0.5]
        for i in 1..{count} {{
            variable F[i] in {{u, v}}
            F[i] | Class ~ {{ a: [{1 - chance}, {chance}]; b: [{chance}, {1 - chance}] }}
        }}
    """).compile()


@pytest.mark.parametrize(("count", "chance"), [(600, 1e-6), (130, 1e-6), (4000, 0.2)])
def test_findings_that_undo_each_other(count, chance):
    circuit = findings(count, chance)
    evidence = {f"F[{i}]": "u" if i <= count // 2 else "v" for i in range(1, count + 1)}
    posterior, expected = circuit.given(evidence), count / 2 * math.log(chance * (1 - chance))
    assert posterior.marginal("Class")["a"] == pytest.approx(0.5)
    assert posterior.log_evidence == pytest.approx(expected)
    assert posterior.map().probability == pytest.approx(0.5)
    assert posterior.entropy() == pytest.approx(math.log(2))
    assert 400 < np.sum(posterior.sample(1000, seed=0)["Class"] == "a") < 600
    batch = circuit.batch(
        {name: [state, None, "u"] * 30 for name, state in evidence.items()}, targets=["Class"]
    )
    assert batch.log_evidence[:3] == pytest.approx(
        [expected, 0, math.log(0.5) + count * math.log1p(-chance)], abs=1e-7
    )
    assert batch.marginal("Class")[:, 0] == pytest.approx([0.5, 0.5, 1] * 30)


@pytest.mark.parametrize("count", [20, 45])
def test_a_tiny_posterior_keeps_its_digits(count):
    posterior = findings(200, 1e-6).given({f"F[{i}]": "u" for i in range(1, count + 1)})
    assert math.log(posterior.marginal("Class")["b"]) == pytest.approx(count * math.log(1e-6 / (1 - 1e-6)))


def test_the_only_class_left_is_the_one_that_underflowed():
    posterior = findings(600, 1e-6).given({f"F[{i}]": "u" for i in range(1, 600)} | {"Class": "b"})
    assert posterior.log_evidence == pytest.approx(math.log(0.5) + 599 * math.log(1e-6))
    assert posterior.marginal("F[600]")["u"] == pytest.approx(1e-6)


def test_a_partition_function_beyond_float64():
    circuit = ddc.parse("""
        for i in 0..3000 { variable S[i] in {up, down} }
        for i in 1..3000 { feature S[i] == S[i - 1] weight 1.5 }
        feature S[0] == up weight 2000
    """).compile()
    assert circuit.log_partition == pytest.approx(2000 + 3000 * math.log(1 + math.exp(1.5)))
    assert circuit.given({"S[0]": "down"}).log_evidence == pytest.approx(-2000)


def test_impossible_evidence_on_a_root():
    circuit = ddc.parse("variable A, B in 0..1; A ~ [1, 0]; B ~ uniform").compile()
    for evidence in ({"A": 1}, {"B": set()}, {"A": {0: 0, 1: 5}}):
        with pytest.raises(ddc.ImpossibleEvidenceError):
            circuit.given(evidence)


def test_evidence_names_states_and_never_positions():
    circuit = ddc.parse("""
        variable N in {1, 0}; variable T in {"True", "False", "None"}; variable Heat in 0..1 step 0.1
        N ~ [0.9, 0.1]; T ~ [0.2, 0.3, 0.5]; Heat ~ uniform
    """).compile()
    for spelling in (1, 1.0, "1", " 1.0 ", np.int8(1)):
        assert circuit.given({"N": spelling}).log_evidence == pytest.approx(math.log(0.9))
    assert circuit.given({" t": True}).evidence == circuit.given({"T": "TRUE"}).evidence == {"T": "True"}
    assert circuit.given({"T": None}).evidence == {}
    assert circuit.given({"T": "None"}).log_evidence == pytest.approx(math.log(0.5))
    assert [circuit.given({"Heat": x}).evidence["Heat"] for x in (0.15, 0.349, -0.05, 1.05)] == [
        0.2,
        0.3,
        0,
        1,
    ]
    assert circuit.given().marginal("N")["1"] == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"Rian": "yes"}, "did you mean 'Rain'"),
        ({"Rain": "yess"}, "did you mean 'yes'"),
        ({"Rain": 1}, "no state 1"),
        ({"Rain": "yes", "rain": "no"}, "twice"),
        ({"Rain": [0.2, 0.8]}, "ambiguous"),
        ({"Rain": {"yes": -1}}, "likelihood"),
        ({"Rain": {"yes": 0.9, "YES": 0.1}}, "two likelihoods for Rain=yes"),
        ({"Rain": {"yes": math.nan}}, "likelihood"),
        ({"P(Sprinkler=no | Rain=yes)": 0.5}, "is a parameter"),
        ("Rain=yes", "maps variables to states"),
    ],
)
def test_bad_evidence(sprinkler, evidence, message):
    with pytest.raises(ddc.EvidenceError, match=message):
        sprinkler.given(evidence)


def test_a_broken_promise():
    circuit = ddc.load(MODELS / "sprinkler.ddm").compile(observed=["Wet"])
    with pytest.raises(ddc.EvidenceError, match="Wet"):
        circuit.given({"Rain": "yes"})
    with pytest.raises(ddc.DataError) as caught:
        circuit.batch({"Wet": ["yes", None]})
    assert (caught.value.row, caught.value.column) == (2, "Wet")


def test_results_own_their_numbers(sprinkler):
    first = sprinkler.given({"Wet": "yes"})
    rain = first.marginal("Rain")
    before = dict(rain)
    sprinkler.given({"Wet": "no"}).marginals()
    assert dict(rain) == dict(first.marginal("Rain")) == before
    assert "maybe" not in rain
    with pytest.raises(ValueError, match="read-only"):
        rain.probabilities[0] = 1


def test_a_parameters_posterior_is_a_whole_mapping(sprinkler):
    estimate = sprinkler.given().marginal("P(Sprinkler=yes | Rain=yes)")
    assert sum(estimate.values()) == pytest.approx(1)
    assert not hasattr(sprinkler.given().marginal("Rain"), "mean")


def test_everything_pickles(sprinkler):
    posterior = sprinkler.given({"Wet": "yes", "Rain": {"no": 2, "yes": 1}})
    name = next(iter(posterior.parameters()))
    results = (
        posterior.marginal("Rain"),
        posterior.joint(["Rain", "Wet"]),
        posterior.map(),
        posterior.marginal(name),
    )
    assert pickle.loads(pickle.dumps(results)) == results
    assert pickle.loads(pickle.dumps(posterior)).marginals() == posterior.marginals()
    assert pickle.loads(pickle.dumps(sprinkler)).given().marginals() == sprinkler.given().marginals()
    model = ddc.load(MODELS / "sprinkler.ddm")
    assert (model.variables, list(model.graph.edges)) == (
        (copy := pickle.loads(pickle.dumps(model))).variables,
        list(copy.graph.edges),
    )


def grid(size):
    return ddc.parse(f"""
        for i in 1..{size} {{ for j in 1..{size} {{ variable S[i, j] in 0..1; feature S[i, j] weight i / j - 1 }} }}
        for i in 1..{size} {{ for j in 2..{size} {{
            feature S[i, j] == S[i, j - 1] weight 0.5; feature S[j, i] == S[j - 1, i] weight -0.3
        }} }}
    """)


def test_one_circuit_serves_many_threads():
    circuit = grid(9).compile()
    questions = [{f"S[{i},{j}]": (i + j) % 2, "S[5,5]": i % 2} for i in range(1, 5) for j in range(1, 10)]

    def answer(evidence):
        posterior = circuit.given(evidence)
        return posterior.map().log_probability, posterior.marginals(), posterior.log_evidence

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, questions * 3))
    assert together == [answer(evidence) for evidence in questions] * 3


def test_a_wide_network_is_refused_before_memory_is_taken():
    model = grid(50)
    grid(3).compile()
    tracemalloc.start()
    with pytest.raises(ddc.TooLargeError, match="relax") as caught:
        model.compile()
    assert tracemalloc.get_traced_memory()[1] < 200e6
    tracemalloc.stop()
    assert caught.value.needed > caught.value.allowed
    assert caught.value.variables[0].startswith("S[")


def test_evidence_can_make_a_wide_network_narrow():
    cuts = {f"S[{i},{j}]": 0 for i in range(4, 41, 4) for j in range(1, 41)}
    posterior = grid(40).compile(observed=list(cuts)).given(cuts)
    assert 0 < posterior.marginal("S[1,1]")[1] < 1
    with pytest.raises(ddc.TooLargeError):
        _ = posterior.log_evidence


@pytest.mark.parametrize(
    "row", ["dirichlet(1, resolution=5000000)", "dirichlet(1, resolution=1000000000000)"]
)
def test_an_absurd_resolution_is_refused(row):
    with pytest.raises(ddc.TooLargeError):
        ddc.parse(f"variable X in 1..4; X ~ {row}").compile()


def test_a_model_with_parameters_alone():
    assert ddc.parse("parameter p ~ beta(1, 3)").compile().given().marginal("p").mean == 0.25


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.ddm")), ids=lambda path: path.stem)
def test_every_shipped_model_runs(path):
    model = ddc.load(path)
    if model.network.loop:  # One step, at the priors' means.
        model = (ddc.learn(model, seed=0).model if model.network.parameters else model).unroll(1)
    circuit, last = model.compile(), list(model.variables)[-1]
    inputs = {name: (*model.variables[name], 1)[0] for name in model.network.inputs}
    drawn = circuit.given(inputs).sample(1, seed=0)[last][0]
    posterior = circuit.given(inputs | {last: drawn})
    assert posterior.marginals().keys() == model.variables.keys()
    assert posterior.map()[last] == drawn
    if model.network.dirichlet_only:
        assert all(0 < estimate.mean < 1 for estimate in posterior.parameters().values())


def test_absurd_counts_and_levels(sprinkler):
    posterior = sprinkler.given()
    assert sum(each.probability for each in posterior.top(10**30)) == pytest.approx(1)
    with pytest.raises(ddc.TooLargeError, match="too many"):
        posterior.sample(10**400)
    with pytest.raises(ddc.EvidenceError, match="whole number"):
        posterior.top(np.array([1, 2]))
    count = ddc.parse("variable K in count; K ~ poisson(2)").compile().given().marginal("K")
    with pytest.raises(ddc.EvidenceError, match="level"):
        count.interval(np.array([0.5, 0.9]))
    with pytest.raises(ddc.EvidenceError, match="numbers"):
        count.density("many")
