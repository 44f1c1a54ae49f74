"""Inputs, measured variables, priors of any kind and named formulas."""

import numpy as np
import pytest
from language.test_errors import check
from language.test_round_trip import plain
from scipy import special, stats

import ddcompile as ddc
from ddcompile.language import parse_expression, write_network
from ddcompile.learning.plug_in import plugged_in
from ddcompile.model.expressions import evaluate
from ddcompile.model.rows import log_probabilities

EVERYTHING = """
input Dose, Year in real; input Tested in count; input Ward in {east, west, "a"}; input Site in 1..5
for h in 1..5 { parameter p[h] ~ beta(mu * kappa, (1 - mu) * kappa) }
parameter mu ~ beta(1, 1); parameter kappa ~ gamma(1, 0.01)
parameter a, b ~ normal(0, 10); parameter s ~ half_normal(1); parameter u ~ uniform(0, s)
parameter change in 1851..1961 ~ uniform; parameter regime in 1..2 ~ [0.3, 0.7]
parameter form in {flat, slope} ~ [mu, 1 - mu]; parameter size in 0..3 ~ poisson(1)
parameter r[1], r[2] ~ lognormal(0, 1); parameter base ~ dirichlet(kappa)
for w in {east, west, "a"} { parameter shift[w] ~ student_t(3, 0, s) }
let risk = logistic(a + b * Dose + shift[Ward]); let rate = p[Site]
let shares = softmax(0, a, b); let other = 3 - regime
variable Dead in {yes, no}; variable Deaths, Fires, Floods in count; variable C, G, H in {x, y, z}
Dead | Dose, Ward ~ bernoulli(risk)
Deaths | Tested, Site ~ binomial(Tested, rate)
Fires | Year ~ poisson(r[1]) if Year <= change else poisson(r[regime])
Floods | Dose ~ negative_binomial(exp(a + (b * Dose if form == slope else 0)), s + 1 - u)
C ~ shares; H ~ base if size != 0 else uniform
G | C, Dose ~ { x: dirichlet(kappa * base[k] for k in 1..3); y, _: [0.2, 0.3, 0.5]; _: softmax(0, a * Dose, b) }
for j in 1..2 {
    input X[j] in real; variable Y[j] in real
    let effect[j] = a + j * s; let centre = effect[j] + X[j]
    Y[j] | X[j] ~ normal(centre, sqrt(s))
}
Harm = b > 0; Late = change == 1900 or form != flat
constraint r[1] < r[2]
"""
VALUES = {
    "a": 0.3,
    "b": -0.7,
    "s": 1.5,
    "u": 0.2,
    "kappa": 4,
    "change": 1890,
    "regime": 2,
    "form": 1,
    "size": 0,
}
VALUES |= {"r[1]": 0.5, "r[2]": 3, "shift[east]": 0.1, "shift[west]": 0.2, "shift[a]": 0.4, "mu": [0.4, 0.6]}
VALUES |= {f"p[{h}]": [h / 10, 1 - h / 10] for h in range(1, 6)}
VALUES |= {"base": [0.1, 0.1, 0.8], "P(G | C=x)": [0.6, 0.3, 0.1]}


@pytest.fixture(scope="module")
def model():
    return ddc.parse(EVERYTHING)


@pytest.fixture(scope="module", params=["as it is", "saved"])
def known(model, request):
    """The model at VALUES."""
    network = plugged_in(
        model.network, {name: np.atleast_1d(value).astype(float) for name, value in VALUES.items()}
    )
    return ddc.parse(write_network(network)) if request.param == "saved" else ddc.Model(network)


def log_density(model, child, position=0, **measurements):
    network = model.network
    row = network.conditionals[child].uncertain[position]
    return log_probabilities(row, network.variables[child], measurements).item()


def test_rows_of_states_mean_what_they_say(known):
    held = known.do({"Dose": 2})
    assert held.table("Dead")[0, :, 0] == pytest.approx(special.expit(0.3 - 1.4 + np.array([0.1, 0.2, 0.4])))
    assert held.table("C") == pytest.approx(special.softmax([0, 0.3, -0.7]))
    rows = [[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], special.softmax([0, 0.6, -0.7])]
    assert held.table("G")[:, 0] == pytest.approx(np.array(rows))
    assert held.table("H") == pytest.approx([1 / 3] * 3)
    assert held.table("Late").tolist() == [0, 1]


def test_measured_rows_mean_what_they_say(known):
    assert log_density(known, "Deaths", 2, Tested=9, Deaths=4) == pytest.approx(stats.binom.logpmf(4, 9, 0.3))
    for year, rate in ((1890, 0.5), (1890.5, 3)):
        assert log_density(known, "Fires", Year=year, Fires=2) == pytest.approx(stats.poisson.logpmf(2, rate))
    expected = stats.nbinom.logpmf(3, 2.3, 2.3 / (2.3 + np.exp(0.3 - 0.7)))
    assert log_density(known, "Floods", Dose=1, Floods=3) == pytest.approx(expected)
    for j in (1, 2):
        found = log_density(known, f"Y[{j}]", **{f"X[{j}]": 1, f"Y[{j}]": 2})
        assert found == pytest.approx(stats.norm.logpdf(2, 1.3 + 1.5 * j, 1.5**0.5))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("logit(risk)", 0.3 - 1.4 + 0.4),
        ("rate", 0.4),
        ("r[other]", 0.5),
        ("(p[Site - 1] if Site > 1 else 0) + (r[regime - 1] if regime == 2 else 0)", 0.8),
        ("shares[3] / shares[1]", np.exp(-0.7)),
        ("effect[2] - effect[1]", 1.5),
        ("r[regime] + r[3 - regime] / 10", 3.05),
        ("(form == slope) + (change == 1891)", 1),
        ("logsumexp(a, b) + sqrt(kappa)", np.logaddexp(0.3, -0.7) + 2),
    ],
)
def test_a_query_may_use_lets_and_discrete_parameters(model, query, expected):
    given = {name: np.ravel(value)[0] for name, value in VALUES.items()} | {"Dose": 2, "Ward": 2, "Site": 3}
    network = model.network
    assert evaluate(parse_expression(query, network), network.variables, given) == pytest.approx(expected)


def test_a_discrete_prior_takes_the_tails_as_a_row_does(model):
    entries = model.network.parameters["size"].prior.entries
    assert [each.value for each in entries] == pytest.approx(
        [*stats.poisson.pmf(range(3), 1), stats.poisson.sf(2, 1)]
    )


@pytest.mark.parametrize("edit", [{}, {"Dose": 0.5, "Site": 2}, {"Tested": 7, "Fires": 2, "G": "x"}])
def test_round_trip(model, edit):
    network = model.do(edit).network
    again = ddc.parse(write_network(network)).network
    for part in ("variables", "conditionals", "parameters", "formulas", "constraints"):
        assert plain(getattr(again, part)) == plain(getattr(network, part))


def test_a_filled_model_of_normals_is_saved_though_it_is_not_linear():
    text = (
        "parameter b ~ normal(0, 1); variable X, Y in real; X ~ normal(b, 1); Y | X ~ normal(exp(b * X), 1)"
    )
    saved = ddc.parse(write_network(plugged_in(ddc.parse(text).network, {"b": np.array([2.0])})))
    assert log_density(saved, "Y", X=0.5, Y=1) == pytest.approx(stats.norm.logpdf(1, np.e))


def test_the_new_words_are_not_reserved():
    model = ddc.parse("""
        variable input, count, normal in {real, bernoulli}; parameter logistic, softmax ~ beta(1, 3)
        let sqrt = 2
        input ~ [1 - logistic, logistic]
        input weight in 0..1
        count, normal | input ~ { real: [1 / sqrt, 0.5]; bernoulli: [softmax, 1 - softmax] }
    """)
    assert model.table("input") == pytest.approx([0.75, 0.25])
    assert model.network.inputs == ("weight",)


def test_lets_are_overridden_and_may_be_lists_or_rows():
    text = """
        let n = 2; let sizes = [2, 3]; let chance = 1 / (n + sizes[2]); let row = bernoulli(chance)
        for i in 1..sizes[1] { variable X[i] in 0..1; X[i] ~ row }
        for s in {no, yes} { variable Y[s] in 0..1; let hit = A == s; Y[s] | A ~ bernoulli(hit) }
        variable A in {no, yes}; A ~ uniform
    """
    assert ddc.parse(text).table("X[2]") == pytest.approx([0.8, 0.2])
    model = ddc.parse(text, let={"n": 7})
    assert model.table("X[2]") == pytest.approx([0.9, 0.1])
    assert model.table("Y[yes]").tolist() == [[1, 0], [0, 1]]


def test_a_long_chain_of_lets():
    walk = "for t in 2..300 { parameter e[t] ~ normal(0, 1); let level[t] = level[t - 1] + e[t] }"
    network = ddc.parse(f"let level[1] = 0; {walk}").network
    assert evaluate(network.formulas["level[300]"], {}, dict.fromkeys(network.parameters, 1)) == 299


def test_a_let_in_a_linear_gaussian_network():
    model = ddc.parse(
        "variable X, Y in real; let line = 2 * X + 1; X ~ normal(3, 1); Y | X ~ normal(line, 1)"
    )
    assert model.network.gaussian
    assert model.compile().given().expectation("Y + line") == pytest.approx(14)


@pytest.mark.parametrize(
    ("row", "law"),
    [
        ("uniform(0, 0.7)", stats.uniform(0, 0.7)),
        ("beta(2, 3)", stats.beta(2, 3)),
        ("student_t(3, 0, 1)", stats.t(3)),
    ],
)
def test_named_distributions_on_a_grid(row, law):
    table = ddc.parse(f"variable X in 0..1 step 0.25; X ~ {row}").table("X")
    assert table == pytest.approx(np.diff([0, *law.cdf([0.125, 0.375, 0.625, 0.875]), 1]))


HEAD = """input T in real; input N in count; input W in 1..2
parameter a, b ~ normal(0, 1); parameter s ~ half_normal(1); parameter p ~ beta(1, 1); parameter k in 0..3 ~ uniform
"""
SOUND = [
    "variable Y in count; Y | T ~ poisson(s * T)",
    "variable Y in count; Y | T ~ poisson(exp(a) * (T - 1850) * (1860 - T))",
    "variable Y in count; Y | T, N ~ binomial(N, p * T)",
    "variable Y in count; Y ~ poisson(a); constraint a > 0",
    "variable Y in real; Y ~ normal(0, b - a); constraint a < b",
    "variable Y in real; Y ~ normal(a, abs(a - b) + 0 * k)",
    "variable Y in real; Y | T ~ gamma(exp(a * T), s ^ 200)",
    "variable Y in 0..1; Y | T ~ bernoulli(exp(a + b * T) / (1 + exp(a + b * T)))",
    "variable Y in 0..1; Y ~ bernoulli(1 - exp(-exp(a)))",
    "variable Y in 0..1; Y ~ bernoulli(k / 3)",
    "parameter c ~ beta(logistic(a) * s, (1 - logistic(a)) * s)",
    "parameter c ~ uniform(a, a + s); parameter d ~ exponential(c - a)",
    "parameter c ~ uniform(0, 1); parameter d ~ uniform(c, 1); variable Y in 0..1; Y ~ bernoulli(d - c)",
    "parameter j in 0..2 ~ [0, 0.5, 0.5]; parameter c ~ normal(0, j)",
    "constraint a > 1e9; constraint b < -1e9",
    "constraint k == 3; constraint a < k - 7 * s",
    "constraint k >= 3",
    "variable Y in 0..1; Y ~ [0.33, 0.67] if k > 1 else [0.333, 0.666]",
    "Y = W == 1 and a * b > 0",
]
FAULTS = [
    ("variable Y in real; Y ~ @normal(0, a)", "normal cannot take mean=0, sd=-"),
    ("variable Y in real; Y ~ @normal(a, max(a, 0))", "sd=0"),
    ("variable Y in real; Y | T ~ @normal(T, a)", "narrow the prior"),
    ("variable Y in real; Y ~ @normal(0, k)", "when k=0"),
    ("variable Y in real; Y ~ @normal(0, 1000 - s)", "cannot take"),
    ("variable Y in real; Y ~ normal(@log(a), 1)", "logarithm of -"),
    ("variable Y in count; Y | T ~ @poisson(a + b * T)", "cannot take rate=-"),
    ("variable Y in count; Y | N ~ @poisson(a * N)", "cannot take rate=-"),
    ("variable Y in count; Y | N ~ @binomial(N, s)", "binomial cannot take"),
    ("variable Y in count; Y ~ @normal(a, s)", "is a count"),
    ("variable Y in count; Y ~ @[0.5, 0.5]", "has no states"),
    ("variable Y in real; Y ~ @dirichlet(1)", "has no states"),
    ("variable Y in real; Y ~ @uniform", "has no states"),
    ("variable Y in 0..1; Y ~ @bernoulli(s)", "outside [0, 1]"),
    ("variable Y in 0..1; Y | T ~ @bernoulli(a + b * T)", "outside [0, 1]"),
    ("variable Y in 0..1; Y ~ @bernoulli(k / 2)", "when k=3"),
    ("variable Y in 0..2; Y ~ @bernoulli(p)", "two states"),
    ("variable Y in 0..1; @Y | W ~ noisy_or(s)", "outside [0, 1]"),
    ("variable Y in 0..1; Y | T ~ { @0: [1, 0] }", "no states to name"),
    ("variable Y in 0..1; Y | T ~ dirichlet(@T, 1)", "cannot depend on the variable T"),
    ("variable Y in 0..1; Y ~ @dirichlet(a, 1)", "must be positive"),
    ("variable Y in real; Y | T ~ normal(0, 1) if @T > 0 else gamma(1, 1)", "one name"),
    ("parameter q[1] ~ beta(1, 1); variable Y in 0..1; Y | N ~ bernoulli(q[@N])", "no finite set"),
    ("parameter q[1] ~ beta(1, 1); variable Y in 0..1; Y ~ bernoulli(q[@W])", "as a parent"),
    ("parameter q[1] ~ beta(1, 1); variable Y in 0..1; Y ~ bernoulli(@q[k])", "q[0] is out of range"),
    ("let f = a * @T; variable Y in real; Y ~ normal(f, 1)", "as a parent"),
    (
        "for i in 1..2 { let f = softmax(a, i); let g = @f[3] }",
        "of f[3] is out of range: the model has f[1], f[2]",
    ),
    ("let f = a * @c", "unknown name 'c'"),
    ("let @f[1] = f[2]; let f[2] = f[1]", "depends on itself"),
    ("let f[1] = a; let @f[1] = b", "already declared"),
    ("let f = softmax(a, b); Y = @f > 0", "f[1]"),
    (
        "parameter t ~ half_normal(1); parameter u ~ uniform(0, s)\n"
        "parameter c ~ exponential(s - u); parameter d ~ @exponential(t - u)",
        "cannot take",
    ),
    ("parameter c ~ @normal(0, a)", "cannot take"),
    ("parameter c ~ @gamma(0, 1)", "cannot take"),
    ("parameter c ~ @uniform(a, b)", "cannot take"),
    ("parameter c ~ @beta(a, 1)", "must be positive"),
    ("parameter c ~ @normal(T, 1)", "cannot depend on the variable T"),
    ("parameter c ~ @normal(d, 1); parameter d ~ normal(c, 1)", "cycle: c -> d -> c"),
    ("parameter c ~ @normal(c, 1)", "cycle"),
    ("parameter c ~ beta(s, 1, resolution=@9)", "resolution"),
    ("parameter c ~ @poisson(1)", "in 0..20"),
    ("parameter c ~ @uniform", "uniform(low, high)"),
    ("parameter c ~ @normel(0, 1)", "did you mean 'normal'"),
    ("parameter c in 1..2 ~ @[0.5, 0.6]", "sums to 1.1"),
    ("parameter c in 1..2 ~ @[p, p]", "sums to"),
    ("parameter c in {x, y} ~ uniform; Y = @c > 0", "named states"),
    ("parameter c in {x, y} ~ uniform; Y = c == @z", "no state 'z'"),
    ("Y = k == @4", "no state 4"),
    ("Y = a @== 0", "continuous"),
    ("@W ~ uniform", "is an input"),
    ("@T = 2", "is an input"),
    ("Y = @T > 0", "name the formula with let"),
    ("@factor T ~ 2", "cannot read the measured variable T"),
    ("feature @N weight 1", "cannot read the measured variable N"),
    ("constraint @T > 0", "cannot read the measured variable T"),
    ("@factor W ~ [1, 2]", "depend on the input W"),
    ("variable Y in 0..1; Y | T ~ bernoulli(logistic(T)); constraint @Y == 1", "input T, through Y"),
    ("constraint @s < 0", "no value"),
    ("constraint @exp(a) + s < 0", "no value"),
    ("constraint @k > 1 and k < 2", "no value"),
    ("constraint a < b; constraint @b + s < a", "together with"),
]


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_model_is_accepted(text):
    ddc.parse(HEAD + text)


@pytest.mark.parametrize(("text", "message"), FAULTS)
def test_a_bad_model(text, message):
    check(ddc.parse, HEAD + text, message)


@pytest.mark.parametrize(
    "text",
    [
        "let f[0] = a; for i in 1..99 { let f[i] = exp(f[i - 1]) + f[i - 1] * b }",
        "let f[0] = a; for i in 1..999 { let f[i] = exp(f[i - 1]) }",
        "let f[999] = a; for i in 0..998 { let f[i] = f[i + 1] + b }",
        "let f = " + "logit(" * 60 + "p" + ")" * 60,
        "let f = softmax(a * i for i in 1..9999)",
    ],
)
def test_a_formula_past_a_limit_is_refused(text):
    with pytest.raises(ddc.TooLargeError, match="limit"):
        ddc.parse(HEAD + text)


def test_an_intervention_on_a_measurement_is_checked():
    model = ddc.parse(HEAD + SOUND[0])
    assert model.do({"T": 2.5, "Y": 3}).variables["T"] == (2.5,)
    with pytest.raises(ddc.EvidenceError, match="with T=-1, the row of Y"):
        model.do({"T": -1})
    with pytest.raises(ddc.EvidenceError, match="whole number"):
        model.do({"Y": 0.5})


def test_a_new_row_may_use_the_lets(model):
    changed = model.with_variable("Lost", "count", "poisson(rate * Tested)", parents=["Site", "Tested"])
    assert "    4: poisson(p[4] * Tested)\n" in write_network(changed.network)
    with pytest.raises(ddc.ModelError, match="Site is used in this row"):
        model.with_variable("Lost", "count", "poisson(rate)")


def test_priors_leave_measured_families_alone(model):
    changed = model.with_priors(2)
    for name in ("Dead", "Deaths", "G", "Site"):
        assert changed.network.conditionals[name] is model.network.conditionals[name]
    assert "size" not in changed.parameters
    assert {"P(C)", "P(H)", "base", "kappa"} <= set(changed.parameters)
    pooled = ddc.parse(
        "parameter k ~ gamma(1, 1); let twice = 2 * k; variable X in 0..1; X ~ dirichlet(twice)"
    )
    assert write_network(pooled.with_priors().network) == "variable X in {0, 1}\n\nX ~ dirichlet(1, 1)\n"


@pytest.mark.parametrize("suffix", ["bif", "net", "xdsl", "xmlbif", "uai"])
@pytest.mark.parametrize(
    ("text", "lost"),
    [("input X in 0..1", "inputs, so X"), ("variable X in count; X ~ poisson(1)", "count variables, so X")],
)
def test_other_formats_refuse_by_name(tmp_path, suffix, text, lost):
    with pytest.raises(ddc.ModelError, match=lost):
        ddc.parse(text).save(tmp_path / f"model.{suffix}")


def test_printed_and_drawn(model):
    lines = [" ".join(line.split()) for line in str(model).splitlines()]
    assert "Tested count input" in lines
    assert "Deaths count Tested, Site binomial(Tested, p[1]) and 4 more rows" in lines
    assert "change uniform on 1851..1961" in lines
    assert "effect[2] a + 2 * s" in lines
    for expanded in (False, True):
        source = model.render(expanded=expanded).source
        assert "s -> u" in source
        assert "input in real" in source
        assert "beta(mu * kappa, (1 - mu) * kappa)" in source
