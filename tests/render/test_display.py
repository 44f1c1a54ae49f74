"""What results print, show in a notebook, and plot."""

import io
import pickle
import re
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import ddcompile as ddc

MODELS = Path(__file__).parents[2] / "models"
COIN = "parameter p ~ beta(2, 3)\nvariable X in {no, yes}\nX ~ [1 - p, p]"

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def rows(shown):
    return [line.split() for line in str(shown).splitlines()]


def test_tables_hold_the_numbers_and_bars():
    model = ddc.parse(COIN)
    assert ["p", "beta(2,", "3)"] in rows(model)
    prior, posterior = model.compile().given(), model.compile().given({"X": "yes"})
    assert rows(prior.marginal("X"))[1:] == [["no", "0.6000", "█" * 12], ["yes", "0.4000", "█" * 8]]
    assert ["X", "no"] in rows(prior.map())
    low, high = stats.beta(3, 3).interval(0.95)
    assert ["p", "0.5000", "0.1890", f"{low:.4f}", f"{high:.4f}"] in [row[:5] for row in rows(posterior)]
    assert "P(evidence) = 0.4 " in str(posterior)
    assert "mean 0.5," in str(posterior.marginal("p")) and len(rows(posterior.marginal("p"))) < 30


def test_only_certainty_prints_as_zero_or_one():
    model = ddc.parse("variable X in {a, b, c}\nX ~ [0.999999999, 1e-9, 0]")
    assert [row[1] for row in rows(model.compile().given().marginal("X"))[1:]] == [
        ">0.9999",
        "1.0e-09",
        "0.0000",
    ]


def test_evidence_beyond_floats_is_printed():
    model = ddc.parse("for i in 1..200 { variable X[i] in {a, b}; X[i] ~ [0.998, 0.002] }")
    posterior = model.compile().given(dict.fromkeys(model.variables, "b"))
    assert "P(evidence) = 1.607e-540" in str(posterior)  # 2^200 = 1.607e60
    assert "and 140 more variables" in str(model)


def test_a_terminal_gets_no_control_characters_and_nothing_it_cannot_encode(monkeypatch):
    name = "é\x1b[2J\n\u202e"
    model = ddc.Model.from_tables({name: [name, "b"]}, {(name,): [0.25, 0.75]}).with_priors(strength=4)
    posterior = model.compile().given()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    for shown in (model, model.compile(), posterior, posterior.marginal(name), posterior.map()):
        text = str(shown)
        assert r"\xe9\x1b[2J\n\u202e" in text
        assert text.isascii() and text.replace("\n", "").isprintable()
    assert rows(posterior.marginal(name))[-1] == ["b", "0.7500", "#" * 15]


def test_a_notebook_gets_pictures_of_small_things_and_tables_of_large_ones():
    small = ddc.parse(COIN)
    large = ddc.parse("for i in 1..200 { variable X[i] in {a, b}; X[i] ~ uniform }")
    for model, drawn in ((small, True), (large, False)):
        for shown in (model, model.compile(), model.compile().given()):
            assert ("<svg" in shown._repr_html_()) == drawn
    assert "width:40.0%" in small.compile().given().marginal("X")._repr_html_()


def test_bars_of_a_prior_and_a_posterior():
    circuit = ddc.load(MODELS / "sprinkler.ddm").compile()
    rain = circuit.given({"Wet": "yes"}).marginal("Rain")
    axes = rain.plot(prior=circuit.given().marginal("Rain"))
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([*rain.probabilities, 0.8, 0.2])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["no", "yes"]
    assert rain.plot(axes) is axes
    with pytest.raises(ddc.Error, match="prior's states"):
        rain.plot(prior=ddc.parse(COIN).compile().given().marginal("p"))
    with pytest.raises(ddc.Error, match="prior is a marginal"):
        rain.plot(prior=circuit.given())


def test_curves_are_the_densities():
    circuit = ddc.parse(COIN).compile()
    axes = circuit.given({"X": "yes"}).marginal("p").plot(prior=circuit.given().marginal("p"))
    for line, exact in zip(axes.lines, (stats.beta(3, 3), stats.beta(2, 3)), strict=True):
        places, heights = line.get_data()
        np.testing.assert_allclose(heights, exact.pdf(places), atol=0.01)
    real = ddc.parse("variable X in real\nX ~ normal(3, 2)").compile().given().marginal("X")
    places, heights = real.plot().lines[0].get_data()
    np.testing.assert_allclose(heights, stats.norm(3, 2).pdf(places))
    assert real == ddc.families.Gaussian(3, 2)


def test_dollar_signs_are_not_formulas():
    model = ddc.Model.from_tables({"$\\x$": ["$\\y$", "b"]}, {("$\\x$",): [0.5, 0.5]})
    figure = model.compile().given().marginal("$\\x$").plot().figure
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawing := io.StringIO(), format="svg")
    assert "$\\y$" in drawing.getvalue()


def test_draws_are_plotted_as_a_smooth_density():
    fit = ddc.learn(ddc.parse(COIN), seed=0)
    prior = fit.parameters()["p"]
    places, heights = fit.probability({"X": "yes"}).plot().lines[0].get_data()
    density = stats.beta(prior.hits[0], prior.misses[0]).pdf(places)
    assert np.abs(heights - density).max() < 0.1 * density.max()


def test_an_observed_real_variable_plots_as_a_spike():
    marginal = ddc.parse("variable X in real; X ~ normal(0, 1)").compile().given({"X": 2}).marginal("X")
    assert marginal.plot().lines[0].get_xdata().tolist() == [2, 2]
    assert pickle.loads(pickle.dumps(marginal)) == marginal and marginal.interval() == (2, 2)


def test_real_parameters_are_plotted_on_their_own_scale():
    model = ddc.parse(
        """
        parameter height ~ normal(-170, 10)
        parameter share ~ beta(2, 30)
        parameter side in {left, right} ~ [0.3, 0.7]
        parameter wild ~ student_t(1, 0, 1)
        """
    )
    fit = ddc.learn(model, seed=0)
    low, high = fit.plot("height").get_xlim()
    assert -195 < low < -189 and -151 < high < -145
    axes = fit.plot()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["height", "share", "wild"]
    assert axes.get_xscale() == "symlog" and np.isfinite(axes.lines[0].get_xdata()).all()
    with pytest.raises(ddc.Error, match="are names"):
        fit.plot("side")
    assert len(fit.parameters()["side"].plot().patches) == 2
    places, heights = fit.parameters()["height"].plot().lines[0].get_data()
    assert heights == pytest.approx(np.exp(-((places + 170) ** 2) / 200) / 25.066, abs=0.002)
    assert np.abs(fit.parameters()["wild"].plot().lines[0].get_xdata()).max() < 200


def test_a_fit_plots_one_side_of_a_binary_row():
    fit = ddc.learn(
        ddc.parse("variable A in {n, y}\nvariable B in 1..3\nA ~ dirichlet(1, 3)\nB ~ dirichlet(1)")
    )

    def labels(*names):
        return [label.get_text() for label in fit.plot(*names).get_yticklabels()]

    assert labels() == ["P(A=y)", "P(B=1)", "P(B=2)", "P(B=3)"]
    assert labels("P(A)") == ["P(A=y)"] and labels(["P(A=n)", "P(A)"]) == ["P(A=n)", "P(A=y)"]
    assert fit.plot("P(A)").lines[0].get_xdata() == pytest.approx([0.75])


def test_a_fit_plots_a_cpt_by_its_name_or_its_variable():
    model = ddc.parse("""
        parameter leak ~ beta(1, 4)
        variable A, B, C, D in {n, y}
        A ~ [0.5, 0.5]
        B | A ~ { n: dirichlet(3, 1); y: dirichlet(1, 1) }
        C | A, B ~ { n, n: [1 - leak, leak]; y, y: dirichlet(1, 9); _, _: [0.5, 0.5] }
        D ~ dirichlet(1)
    """)
    fit = ddc.learn(model)

    def drawn(names):
        axes = fit.plot(names)
        labels = [label.get_text() for label in axes.get_yticklabels()]
        return dict(zip(labels, axes.lines[0].get_xdata(), strict=True))

    for name in ("B", "b", "P(B | A)", "P(B|A)", ["B", "P(B | A=y)"]):
        assert drawn(name) == pytest.approx({"P(B=y | A=n)": 0.25, "P(B=y | A=y)": 0.5})
    for name in ("C", "P(C | A, B)", "P(C | B, A)"):
        assert drawn(name) == pytest.approx({"leak": 0.2, "P(C=y | A=y, B=y)": 0.9})
    assert list(drawn(["D", "leak"])) == ["P(D=y)", "leak"]
    with pytest.raises(ddc.EvidenceError, match="the distribution of A has no parameters"):
        fit.plot("A")
    for name in ("P(B)", "P(B | D)", "P(C | A)"):  # These are no CPTs of the model.
        with pytest.raises(ddc.EvidenceError, match="no parameter or variable"):
            fit.plot(name)


def test_a_fit_plots_the_parameters_of_a_series():
    fit = ddc.learn(ddc.load(MODELS / "regimes.ddm"))
    labels = {label.get_text() for label in fit.plot("Power").get_yticklabels()}
    assert labels == {"level[idle]", "level[busy]", "noise[idle]", "noise[busy]"}
    assert fit.plot("State").lines[0].get_xdata() == pytest.approx([0.5, 0.5])


def test_hundreds_of_intervals_fit_a_page():
    model = ddc.parse("variable A in 1..20\nvariable B in 1..30\nA ~ dirichlet(1)\nB | A ~ dirichlet(1)")
    axes = ddc.learn(model).plot()
    assert axes.lines[0].get_xdata() == pytest.approx([1 / 20] * 20 + [1 / 30] * 600)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["A (20)", "B (600)"]
    assert axes.get_yticks().tolist() == [9.5, 319.5]
    assert axes.figure.get_figheight() < 13


def test_a_wide_posterior_is_shrunk_and_its_numbers_are_tabled():
    def shown(count):
        names = [f"X{i}" for i in range(count)]
        tables = {
            (*names[:at][-1:], name): np.full([2] * (1 + (at > 0)), 0.5) for at, name in enumerate(names)
        }
        tables |= {("X0", f"Y{i}"): np.full((2, 2), 0.5) for i in range(count)}
        return (
            ddc.Model.from_tables({family[-1]: [0, 1] for family in tables}, tables)
            .compile()
            .given()
            ._repr_html_()
        )

    assert "max-width:100%;min-width:0" in shown(20) and "<table>" in shown(20)
    assert "<table>" not in shown(2)


def test_a_tiny_probability_that_rounds_up_keeps_one_leading_digit():
    model = ddc.parse("variable A, B in 0..1\nA ~ [1, 1e-200]\nB ~ [1, 0.999999e-200]")
    assert "P(evidence) = 1e-400 " in str(model.compile().given({"A": 1, "B": 1}))


@pytest.mark.parametrize("utility", ["U = X[1] * D", "U | X[1], D ~ { 0, 0: 1; _, _: 2 }"])
def test_a_decision_and_a_utility_that_read_an_open_loop_are_linked_to_it(utility):
    source = (
        ddc.parse(f"""
        for t in 1.. {{ variable X[t] in 0..1; X[t] ~ uniform }}
        decision D | X[1] in 0..1
        utility {utility}
    """)
        .render()
        .source
    )
    earlier = re.search(r'("node \d") \[label="X\[t-1\]"', source)[1]
    assert f"{earlier} -> D" in source
    assert f"{earlier} -> U" in source
