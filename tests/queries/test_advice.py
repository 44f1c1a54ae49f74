"""A refusal blames what the user declared, and its advice works when it is followed."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import ddcompile as ddc

MODELS = Path(__file__).parents[2] / "models"
DAYS = 60
UMBRELLAS = {f"Umbrella[{day}]": "no" if day % 5 in (1, 2) else "yes" for day in range(1, DAYS + 1)}
EMISSION = np.array([[0.8, 0.2], [0.1, 0.9]])
SEEN = [EMISSION[:, int(state == "yes")] for state in UMBRELLAS.values()]


@pytest.fixture(scope="module")
def weather():
    return ddc.load(MODELS / "hmm.ddm", let={"days": DAYS})


def refusal(model, ask):
    with pytest.raises(ddc.TooLargeError) as caught:
        ask()
    declared = {*model.variables, *model.parameters, *itertools.chain(*model.parameters.values())}
    assert caught.value.variables and declared.issuperset(caught.value.variables)
    return caught.value


def forward():
    """P(last day's weather, umbrellas), and the transitions' posterior means, by Gauss-Jacobi quadrature."""
    rules = [special.roots_sh_jacobi(40, a + b - 1, a) for a, b in ((8, 2), (4, 6))]
    to_dry = np.stack(np.meshgrid(*(points for points, _ in rules), indexing="ij"), axis=-1)
    moves = np.stack([to_dry, 1 - to_dry], axis=-1)
    joint = np.outer(*(weights / weights.sum() for _, weights in rules))[..., None] * [0.7, 0.3] * SEEN[0]
    for likelihood in SEEN[1:]:
        joint = np.einsum("abi,abij->abj", joint, moves) * likelihood
    return joint.sum(axis=(0, 1)), np.einsum("abi,abjk->jk", joint, moves) / joint.sum()


def test_sixty_tied_days_are_answered(weather):
    joint, moves = forward()
    posterior = weather.compile().given(UMBRELLAS)
    assert posterior.log_evidence == pytest.approx(np.log(joint.sum()), abs=0.01)
    assert posterior.marginals()[f"Weather[{DAYS}]"].probabilities == pytest.approx(
        joint / joint.sum(), rel=0.01
    )
    assert posterior.marginal("move[wet][1]").mean == pytest.approx(moves[1, 0], abs=1e-3)


def test_the_advice_on_explaining_sixty_tied_days(weather):
    joint, moves = forward()
    posterior = weather.compile(memory=2**27).given(UMBRELLAS)
    advice = refusal(weather, posterior.map).advice
    assert "fewer variables" in advice and "ddc.learn(model, table).model" in advice
    assert "relax" not in advice and "observed" not in advice

    assert posterior.map([f"Weather[{DAYS}]"]).probability == pytest.approx(
        joint.max() / joint.sum(), rel=0.01
    )

    fit = ddc.learn(weather, {name: [state] for name, state in UMBRELLAS.items()}, memory=2**27, seed=0)
    assert fit.model.table("Weather[2]") == pytest.approx(moves, abs=0.01)
    best = np.array([0.7, 0.3]) * SEEN[0]
    for likelihood in SEEN[1:]:
        best = (best[:, None] * fit.model.table("Weather[2]")).max(axis=0) * likelihood
    fixed = fit.model.compile(memory=2**27).given(UMBRELLAS)
    assert fixed.map().log_probability + fixed.log_evidence == pytest.approx(np.log(best.max()))


def layers(strength):
    """Sixteen causes, every two of which have a noisy-OR in common."""
    return ddc.parse(f"""
        parameter s ~ beta(3, 1)
        for i in 1..16 {{ variable C[i] in 0..1; C[i] ~ [0.8, 0.2] }}
        for i in 2..16 {{ for j in 1..i - 1 {{
            variable E[i, j] in 0..1; E[i, j] | C[i], C[j] ~ noisy_or({strength}, 0.5)
        }} }}
    """)


@pytest.mark.slow
@pytest.mark.parametrize("strength", ["0.75", "s"])
def test_each_advice_on_a_wide_network(strength):
    model, memory = layers(strength), 40_000
    error = refusal(model, lambda: model.compile(memory=memory))
    causes = {f"C[{i}]": 0 for i in range(3, 17)}
    relaxed = "model.relax()" if strength == "0.75" else "ddc.learn(model).model.relax()"
    fixed = model if strength == "0.75" else ddc.learn(model).model
    followed = {
        "observed=": lambda: model.compile(memory=memory, observed=causes).given(causes),
        "targets=": lambda: model.compile(memory=memory, targets=["E[2,1]"]).given(),
        "memory=": lambda: model.compile(memory=2 * error.needed).given(),
        f"from {relaxed}": lambda: fixed.relax(memory).compile().given(),
    }
    for words, follow in followed.items():
        assert words in error.advice
        assert follow().marginal("E[2,1]")[0] == pytest.approx((1 - 0.2 * 0.75) * (1 - 0.2 * 0.5), rel=1e-4)


@pytest.mark.slow
def test_a_noisy_or_is_blamed_for_its_links():
    causes = ", ".join(f"C[{i}]" for i in range(1, 41))
    strengths = ", ".join(["0.5"] * 40)
    model = ddc.parse(
        f"""for i in 1..40 {{ variable C[i] in {{no, yes}}; C[i] ~ [0.9, 0.1] }}
        for j in 1..40 {{ variable E[j] in {{no, yes}}; E[j] | {causes} ~ noisy_or({strengths}) }}"""
    )
    assert any(name.startswith("E") for name in refusal(model, lambda: model.compile(memory=2**22)).variables)


@pytest.mark.parametrize("ask", ["compile", "expectation"])
def test_a_table_over_auxiliary_variables_blames_declared_ones(ask):
    text = "for i in 1..4 { variable D[i] in 1..3000; D[i] ~ uniform }"
    product = "(D[1] + D[2]) * (D[3] + D[4])"
    if ask == "compile":
        model = ddc.parse(f"{text}; Big = {product} > 5000")
        assert "Big" in refusal(model, lambda: model.compile(memory=2**24)).variables
    else:
        posterior = ddc.parse(text).compile(memory=2**24).given()
        with pytest.raises(ddc.TooLargeError) as caught:
            posterior.expectation(product)
        assert "#" not in str(caught.value)


def test_the_advice_on_a_grid_that_cannot_be_afforded():
    model = ddc.parse("""
        parameter a, b, c, d, e, f ~ beta(1, 1); constraint a * b * c > d * e * f
        variable X in 0..1; X ~ [1 - a, a]
    """)
    with pytest.raises(ddc.TooLargeError, match=r"ddc\.learn\(method='gibbs'\)"):
        model.compile(memory=2**23).given().marginals()
    draws = np.random.default_rng(0).random((6, 200_000))
    expected = draws[0, draws[:3].prod(axis=0) > draws[3:].prod(axis=0)].mean()
    fit = ddc.learn(model, method="gibbs", memory=2**23, seed=0)
    assert fit.converged and fit.parameters()["a"].mean == pytest.approx(expected, abs=0.02)
