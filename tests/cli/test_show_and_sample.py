"""The commands `show` and `sample`."""

import io
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app

SPRINKLER = str(Path(__file__).parents[2] / "models" / "sprinkler.ddm")


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_show_lists_the_model_or_prints_tables():
    model = ddc.load(SPRINKLER)
    assert run("show", SPRINKLER) == f"{model}\n"
    assert run("show", SPRINKLER, "Wet", "rain") == f"{model.cpt('Wet')}\n\n{model.cpt('Rain')}\n"
    with pytest.raises(ddc.EvidenceError, match="did you mean 'Wet'"):
        run("show", SPRINKLER, "Wett")


def test_show_takes_a_series_or_a_component():
    regimes = Path(SPRINKLER).with_name("regimes.ddm")
    assert run("show", regimes, "State") == run("show", regimes, "State[1]") + "\n" + run(
        "show", regimes, "State[2]"
    )
    assert (
        run("show", SPRINKLER, "P(Sprinkler=yes | Rain=yes)")
        == "P(Sprinkler | Rain=yes) ~ dirichlet(99, 1)\n"
    )


def test_samples_come_in_parts_and_follow_the_posterior(tmp_path):
    run("sample", SPRINKLER, "Wet=yes", "-n", 400_000, "--seed", 1, "-o", tmp_path / "cases.parquet")
    cases = pd.read_parquet(tmp_path / "cases.parquet")
    rain = ddc.load(SPRINKLER).compile().given({"Wet": "yes"}).marginal("Rain")["yes"]
    assert len(cases) == 400_000 and (cases.Wet == "yes").all()
    assert (cases.Rain == "yes").mean() == pytest.approx(rain, abs=0.004)


def test_a_seed_repeats_and_no_cases_leave_a_header():
    first, again, other = (run("sample", SPRINKLER, "-n", 50, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert list(pd.read_csv(io.StringIO(run("sample", SPRINKLER, "-n", 0)))) == ["Rain", "Sprinkler", "Wet"]


def test_impossible_evidence_leaves_no_file(tmp_path):
    with pytest.raises(ddc.ImpossibleEvidenceError):
        run("sample", SPRINKLER, "Wet=yes", "Rain=no", "Sprinkler=no", "-n", 5, "-o", tmp_path / "cases.csv")
    assert not list(tmp_path.iterdir())


def test_a_fit_shows_its_posterior(tmp_path):
    ddc.learn(ddc.parse("variable A in 0..1\nA ~ dirichlet(1)"), {"A": [1, 1]}).save(tmp_path / "a.ddf")
    table, estimates = run("show", tmp_path / "a.ddf", "A"), run("show", tmp_path / "a.ddf", "P(A)")
    assert "at the fit's means" in table and table.split()[-2:] == ["0.25", "0.75"]
    assert "0.7500" in estimates and "to 2 cases" in run("show", tmp_path / "a.ddf")
