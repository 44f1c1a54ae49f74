"""The query, render and compile commands, and how every command starts and ends."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import stats
from typer.testing import CliRunner

import ddcompile as ddc
import ddcompile.cli

MODELS = Path(__file__).parents[2] / "models"
SPRINKLER = MODELS / "sprinkler.ddm"
COMMAND = [sys.executable, "-m", "ddcompile"]
RAIN = 0.2 * (0.99 * 0.8 + 0.01 * 0.9) / 0.4482

# Every cell depends on the one above it and the one to its left.
GRID = """
for i in 0..30 { for j in 0..30 { variable X[i, j] in {a, b} } }
for k in 0..30 { X[0, k] ~ [0.3, 0.7] }
for k in 1..30 { X[k, 0] ~ [0.3, 0.7] }
for i in 1..30 { for j in 1..30 { X[i, j] | X[i - 1, j], X[i, j - 1] ~ { a, a: [0.9, 0.1]; _, _: [0.2, 0.8] } } }
"""


def run(*words):
    result = CliRunner().invoke(ddcompile.cli.app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ask(*words):
    return json.loads(run("query", *words, "--json"), parse_constant=pytest.fail)


def test_json_has_marginals_and_parameters():
    found = ask(SPRINKLER, "wet= YES")
    assert list(found) == ["log_evidence", "marginals", "parameters"]
    assert found["log_evidence"] == pytest.approx(math.log(0.4482))
    assert found["marginals"]["Rain"] == pytest.approx({"no": 1 - RAIN, "yes": RAIN})
    assert found["marginals"]["Wet"] == {"no": 0, "yes": 1}
    assert len(found["parameters"]) == 6
    theta, exact = ask(SPRINKLER)["parameters"]["P(Sprinkler=no | Rain=yes)"], stats.beta(99, 1)
    assert list(theta) == ["mean", "std", "interval"]
    assert [theta["mean"], theta["std"], *theta["interval"]] == pytest.approx(
        [exact.mean(), exact.std(), *exact.interval(0.95)]
    )


def test_targets_map_and_entropy():
    found = ask(SPRINKLER, "Wet=yes", "--target", "rain", "--map", "--entropy")
    assert list(found["marginals"]) == ["Rain"] and found["parameters"] == {}
    assert found["map"] == {"Rain": "no"}
    assert found["map_log_probability"] == pytest.approx(math.log(1 - RAIN))
    assert found["entropy"] == pytest.approx(stats.entropy([RAIN, 1 - RAIN]))
    assert ask(SPRINKLER, "Wet=yes", "--map")["map"] == {"Rain": "no", "Sprinkler": "yes", "Wet": "yes"}


@pytest.mark.parametrize(
    ("name", "finding", "target"),
    [
        ("sprinkler", "Wet=yes", "P(Wet=yes | Sprinkler=yes, Rain=no)"),
        ("fault_tree", "Pump[1]=failed", "pump_rate"),
        ("fault_tree", "Pump[1]=failed", "Pump[2]"),
        ("hmm", "Umbrella[3]=yes", "move[wet]"),
        ("ising", "S[1,1]=1", "S[3,3]"),
        ("gaussian", "Wall=20.5", "Heating"),
    ],
)
def test_a_target_has_the_answer_that_it_has_among_all(name, finding, target):
    whole, part = ask(MODELS / f"{name}.ddm", finding), ask(MODELS / f"{name}.ddm", finding, "-t", target)
    assert part["log_evidence"] == pytest.approx(whole["log_evidence"])
    assert part["marginals"] or part["parameters"]
    for kind in ("marginals", "parameters"):
        for own, numbers in part[kind].items():
            assert own.startswith(target)
            assert numbers == {key: pytest.approx(value) for key, value in whole[kind][own].items()}


def test_a_pipe_gets_a_whole_line_per_state():
    text = run("query", SPRINKLER, "Wet=yes", "--map", "--entropy")
    rows = [line.split() for line in text.splitlines()]
    assert text.isascii() and ["Rain", "yes", "0.3574"] in rows and ["Sprinkler", "yes"] in rows


def test_names_and_states_may_hold_equals_signs(tmp_path):
    (tmp_path / "m.ddm").write_text(
        'variable "a=b" in {"<=5", ">=5"}\nvariable a in {b, c}\n"a=b", a ~ uniform'
    )
    marginals = ask(tmp_path / "m.ddm", "a=b=>=5", "a=b")["marginals"]
    assert marginals == {"a=b": {"<=5": 0, ">=5": 1}, "a": {"b": 1, "c": 0}}


def test_a_wide_network_answers_narrow_questions(tmp_path):
    (model := tmp_path / "grid.ddm").write_text(GRID)
    with pytest.raises(ddc.TooLargeError):
        run("query", model, "--memory", "50MB")
    corner = ask(model, "-t", "X[1,1]", "--memory", "50MB")["marginals"]["X[1,1]"]
    assert corner["a"] == pytest.approx(0.09 * 0.9 + 0.91 * 0.2)
    rows = [f"X[{i},{j}]=a" for i in range(0, 31, 3) for j in range(31)]
    assert len(ask(model, *rows, "--memory", "50MB")["marginals"]) == 31 * 31


def test_a_circuit_compiled_for_a_target_answers_about_it(tmp_path):
    (model := tmp_path / "grid.ddm").write_text(GRID)
    report = run("compile", model, "--target", "X[1,1]", "--memory", "50MB", "-o", tmp_path / "c.ddc")
    assert ["targets", "X[1,1]"] in [line.split() for line in report.splitlines()]
    assert ask(tmp_path / "c.ddc")["marginals"]["X[1,1]"]["a"] == pytest.approx(0.09 * 0.9 + 0.91 * 0.2)
    joint = [0.263 * (0.3 * 0.9 + 0.7 * 0.2), 0.737 * 0.2]
    found = ask(tmp_path / "c.ddc", "X[1,2]=a")["marginals"]["X[1,1]"]
    assert found["a"] == pytest.approx(joint[0] / sum(joint))


def test_marginals_are_given_when_only_ln_z_is_too_wide():
    cut = [f"S[{i},{j}]=1" for i in range(1, 31) for j in range(1, 31) if (i, j) != (5, 5)]
    found = ask(MODELS / "ising.ddm", *cut, "--let", "size=30", "--memory", "64MiB")
    assert found["log_evidence"] is None
    assert found["marginals"]["S[5,5]"]["1"] == pytest.approx(1 / (1 + math.exp(-2 * (0.1 + 4 * 0.4))))


@pytest.mark.parametrize(("name", "finding"), [("sprinkler", "Wet=yes"), ("gaussian", "Wall=20")])
def test_a_compiled_circuit_answers_as_its_model_does(tmp_path, name, finding):
    observed = finding.split("=")[0]
    report = run("compile", MODELS / f"{name}.ddm", "--observed", observed, "-o", tmp_path / "c.ddc")
    assert ["observed", observed] in [line.split() for line in report.splitlines()]
    assert run("query", tmp_path / "c.ddc", finding) == run("query", MODELS / f"{name}.ddm", finding)
    with pytest.raises(ddc.EvidenceError, match=observed):
        run("query", tmp_path / "c.ddc")


@pytest.mark.parametrize(("name", "observed"), [("sprinkler", "Wet"), ("weather", "Weather")])
def test_an_observed_variable_or_series_is_named_in_any_letter_case(name, observed):
    report = run("compile", MODELS / f"{name}.ddm", "--observed", observed.lower())
    assert ["observed", observed] in [line.split() for line in report.splitlines()]


@pytest.mark.parametrize("test", ["Wet==yes", "Wet != no", "Wet==yes and Wet!=no"])
def test_an_equality_is_a_test(test):
    assert ask(SPRINKLER, test, "-t", "Rain")["marginals"]["Rain"]["yes"] == pytest.approx(RAIN)


@pytest.mark.parametrize(
    ("findings", "probability"),
    [
        (["Age=[0, 18),,[18, 65)"], 0.3 * 0.7),
        (["Age=3,20"], 0.3 * 0.7),
        (["Age[1]=[0, 18)", "Size[2]=small,large"], 0.3 * 0.7),
        (["Size[2]=small:0.5,medium:1"], 0.2 * 0.5 + 0.3),
        (["Size[2]==small"], 0.2),
        (["Size[2]!=small"], 0.8),
    ],
)
def test_an_open_loop_takes_bins_sets_and_likelihoods(tmp_path, findings, probability):
    (tmp_path / "m.ddm").write_text(
        """for t in 1.. {
            variable Age[t] in bins(0, 18, 65); variable Size[t] in {small, medium, large}
            Age[t] ~ [0.3, 0.7]; Size[t] ~ [0.2, 0.3, 0.5]
        }"""
    )
    assert ask(tmp_path / "m.ddm", *findings)["log_evidence"] == pytest.approx(math.log(probability))
    assert f"P(evidence) = {probability:.4g}" in run("query", tmp_path / "m.ddm", *findings)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ([], "2 uncertain rows"),
        (["--expanded"], "s2 = 1"),
        (["Wet=yes"], "0.357"),
        (["--marginals"], "0.448"),
        (["--circuit"], "λ Rain=yes"),
        (["Wet=yes", "--circuit"], "v 0.448"),
        (["Wet=yes", "--step", "2"], "Step 2 of"),
        (["Wet=yes", "--expanded"], "mean 0.9058"),
        (["--around", "Rain", "--depth", "0"], "1 of 3 nodes"),
    ],
)
def test_render(tmp_path, words, shown):
    run("render", SPRINKLER, *words, "-o", tmp_path / "a.svg")
    assert shown in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.fixture
def main(monkeypatch):
    """Runs the command's entry point, and gives what it exits with."""
    monkeypatch.setattr(ddcompile.cli.gc, "freeze", lambda: None)
    monkeypatch.setattr(ddcompile.cli.gc, "set_threshold", lambda count: None)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["ddcompile", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            ddcompile.cli.main()
        return ending.value.code

    return call


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["query", "absent.bif"], "cannot read absent.bif"),
        (["query", SPRINKLER, "Wet"], "NAME=STATE"),
        (["query", SPRINKLER, "Wett=yes"], "did you mean 'Wet'"),
        (["query", SPRINKLER, "Wet=yess"], "did you mean 'yes'"),
        (["query", SPRINKLER, "Wet=yes", "wet=no"], "two states"),
        (["query", SPRINKLER, "Wet=yes", "Rain=no", "Sprinkler=no"], "probability zero"),
        (["query", SPRINKLER, "-t", "Snow"], "no variable 'Snow'"),
        (["query", SPRINKLER, "--let", "x=nan"], "a name and a number"),
        (["query", MODELS / "gaussian.ddm", "Wall=warm"], "takes a number"),
        (["render", SPRINKLER, "--circuit", "--expanded", "-o", "a.svg"], "--expanded"),
        (["render", SPRINKLER, "-o", "absent/a.svg"], "cannot write"),
        (["compile", SPRINKLER, "-o", "a.txt"], ".ddc or .ac"),
        (["compile", SPRINKLER, "--target", "Snow"], "no variable 'Snow'"),
        (["compile", SPRINKLER, "--observed", "Wett", "-o", "a.ddc"], "did you mean 'Wet'"),
        (["uai", "PR", MODELS / "weather.ddm"], "open loop"),
        (["compile", MODELS / "gaussian.ddm", "-o", "a.ac"], "no real variables"),
        (["learn", MODELS / "gaussian.ddm", MODELS / "linkage.csv"], "nothing to learn"),
    ],
)
def test_bad_input_ends_in_one_message(main, capsys, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in main(*words)
    assert capsys.readouterr().out == "" and not list(tmp_path.iterdir())


STRONGYLOIDES = ["learn", MODELS / "strongyloides.ddm", MODELS / "strongyloides.csv", "--counts", "n"]


@pytest.mark.parametrize(
    ("words", "advised", "followed"),
    [
        (["compile", "grid.ddm", "--memory", "10MB"], "--target", ["--target", "X[2,2]"]),
        (["compile", MODELS / "ising.ddm", "--memory", "1000"], "--memory", ["--memory", "inf"]),
        (
            ["compile", MODELS / "ising.ddm", "--let", "size=14", "--memory", "100kB"],
            "--memory",
            ["--memory", "50MB"],
        ),
        (
            ["query", MODELS / "hmm.ddm", "--let", "days=60", "--memory", "100MB", "--map"],
            "fewer variables",
            ["--target", "Weather[60]"],
        ),
        (
            [*STRONGYLOIDES, "--method", "exact", "--memory", "2MiB"],
            "--method gibbs",
            ["--method", "gibbs", "--iterations", "20"],
        ),
        (["learn", MODELS / "ordered.ddm", "--method", "em"], "--method auto", ["--method", "auto"]),
    ],
    ids=["wide", "no room for a table", "small budget", "tied", "hidden", "constrained"],
)
def test_advice_is_in_flags_and_works(main, tmp_path, monkeypatch, words, advised, followed):
    monkeypatch.chdir(tmp_path)
    Path("grid.ddm").write_text(GRID)
    message = main(*words)
    assert advised in message
    assert not re.search(
        r"\w=|compile\(|'(auto|exact|gibbs|bp|em)'|ddc\.learn\((model, table|method)", message
    )
    assert main(*words, *followed) == 0


def test_a_bad_size_is_a_usage_error(main, capsys):
    assert main("query", SPRINKLER, "--memory", "lots") == 2
    assert "2GiB" in capsys.readouterr().err


def test_ctrl_c_ends_quietly(main, monkeypatch, capsys):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("ddcompile.formats.read", interrupted)
    assert main("query", SPRINKLER) not in (0, None)
    assert "Traceback" not in capsys.readouterr().err


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    words = [*COMMAND, "query", MODELS / "gaussian.ddm"]
    done = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE, env=environment)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("words", [["--help"], ["query", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *words], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "ddcompile" in done.stdout and "typer" in imported and not imported & {"numpy", "numba"}


def test_a_shell_can_complete_commands():
    environment = {"_DDCOMPILE_COMPLETE": "complete_bash", "COMP_WORDS": "ddcompile qu", "COMP_CWORD": "1"}
    done = subprocess.run(COMMAND, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout.split() == ["query"]


def test_kl_takes_a_packed_circuit_on_either_side(tmp_path):
    run("compile", SPRINKLER, "-o", packed := tmp_path / "c.ddc.gz")
    assert float(run("kl", packed, packed)) == pytest.approx(0, abs=1e-12)
