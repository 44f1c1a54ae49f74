"""Every command's help has a whole summary, and examples that run."""

import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from ddcompile.cli import app

MODELS = Path(__file__).parents[2] / "models"
COMMANDS = typer.main.get_command(app).commands
SERVERS = {"explore"}  # These run until they are stopped.
WIDTH = 80


def run(words, width=WIDTH - 2):  # Click leaves a terminal's last two columns free.
    result = CliRunner().invoke(app, words, catch_exceptions=False, terminal_width=width)
    assert result.exit_code == 0, result.output
    return result.stdout


def examples_of(name):
    return [line.strip() for line in run([name, "--help"]).partition("Examples:\n")[2].splitlines()]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_list_of_commands_has_a_whole_summary_on_one_line(name):
    summary = COMMANDS[name].help.partition("\n")[0]
    assert summary.endswith(".") and not summary.endswith("...")
    assert [name, summary] in [line.split(maxsplit=1) for line in run(["--help"]).splitlines()]


def test_a_narrow_terminal_wraps_the_summaries_and_cuts_none():
    listed = " ".join(run(["--help"], width=50).split())
    assert all(command.help.partition("\n")[0] in listed for command in COMMANDS.values())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_run(name, tmp_path, monkeypatch):
    shutil.copytree(MODELS, tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    assert all(len(line) <= WIDTH for line in run([name, "--help"]).splitlines())
    examples = [shlex.split(line) for line in examples_of(name)]
    assert ["ddcompile", name] in [words[:2] for words in examples]
    for program, command, *arguments in examples:
        assert program == "ddcompile"
        if command in SERVERS:
            assert Path(COMMANDS[command].make_context(command, arguments).params["model"]).is_file()
        else:
            before = set(tmp_path.iterdir())
            assert run([command, *arguments]) or set(tmp_path.iterdir()) > before
