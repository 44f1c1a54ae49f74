"""The explorer as a notebook widget: by its messages, and in JupyterLab."""

import contextlib
import importlib.util
import json
import os
import queue
import re
import secrets
import sys
import threading

import pytest
from explorers import MODELS, PATIENCE, ROOT, TOY, View, chromium, started
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app


def test_a_slow_detail_holds_up_no_click_and_python_sees_the_evidence(monkeypatch):
    widget, replies, released = ddc.parse(TOY.text()).explore({"V0": "s1"}), queue.Queue(), threading.Event()
    monkeypatch.setattr(widget, "send", replies.put)
    monkeypatch.setattr(ddc.Posterior, "most_informative", lambda *_: released.wait(60) and {})
    assert widget.evidence == {"V0": "s1"}
    details = {"ask": "details", "findings": [], "name": "V0", "group": "reasons"}
    widget._handle_custom_msg({"id": "slow", "request": details}, [])
    widget._handle_custom_msg({"id": "click", "request": {"ask": "beliefs", "findings": [["V1", 1]]}}, [])
    assert replies.get(timeout=120)["id"] == "click"
    released.set()
    assert replies.get(timeout=120)["id"] == "slow"
    assert widget.evidence == {"V1": "s1"}
    assert widget.posterior.marginal("V0")["s1"] == pytest.approx(0.3 * 0.75 / (0.3 * 0.75 + 0.7 * 0.15))


def test_without_the_extra_the_error_names_it(monkeypatch):
    for package in ("anywidget", "uvicorn"):
        monkeypatch.setitem(sys.modules, package, None)
    advice = re.escape("pip install 'ddcompile[explore]'")
    with pytest.raises(ddc.Error, match=f"anywidget: {advice}"):
        ddc.load(MODELS / "sprinkler.ddm").explore()
    with pytest.raises(ddc.Error, match=f"uvicorn: {advice}"):
        CliRunner().invoke(app, ["explore", str(MODELS / "sprinkler.ddm")], catch_exceptions=False)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A page that shows a notebook of two cells, in a JupyterLab that has settings of its own and stays offline."""
    if importlib.util.find_spec("jupyterlab") is None:
        pytest.skip("JupyterLab is not installed")
    sources = [
        f"import ddcompile as ddc\nwidget = ddc.parse({TOY.text()!r}).explore()\nwidget",
        "print('Python has', widget.evidence)",
    ]
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 4,
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "cells": [cell | {"source": source} for source in sources],
    }
    (tmp_path / "toy.ipynb").write_text(json.dumps(notebook))
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), os.pathsep)
    themes = tmp_path / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    themes.mkdir(parents=True)
    (themes / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    token = secrets.token_hex()
    monkeypatch.setenv("JUPYTER_TOKEN", token)
    options = [
        *("--no-browser", "--allow-root", "-y", "--ip=127.0.0.1", "--port=0", f"--notebook-dir={tmp_path}"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with chromium() as browser, started(sys.executable, "-m", "jupyterlab", *options) as process:
        port = next(
            found[1] for line in process.stderr if (found := re.search(r"127\.0\.0\.1:([1-9]\d*)", line))
        )
        threading.Thread(target=process.stderr.read, daemon=True).start()
        with contextlib.closing(browser.new_page(viewport={"width": 1400, "height": 1200})) as page:
            page.set_default_timeout(PATIENCE)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/toy.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()
            yield page


@pytest.mark.slow
def test_the_widget_works_in_jupyterlab(lab):
    cells = lab.locator(".jp-Notebook .jp-Cell")
    cells.nth(0).locator(".cm-content").click()
    lab.keyboard.press("Control+Enter")
    view = View(lab)
    view.assert_shows({})
    search = lab.get_by_role("combobox", name="Find a node")
    colour = search.evaluate("field => getComputedStyle(field, '::placeholder').color")
    assert max(map(int, re.findall(r"\d+", colour)[:3])) < 128  # The field stays white in the dark theme.
    view.click(view.state("V3", 1))
    view.assert_shows({"V3": "s1"})
    view.press(
        "/", "v", "2", "Enter", "ArrowDown", "Enter", "0"
    )  # The notebook's shortcuts must not take these.
    view.assert_shows({"V3": "s1", "V2": "s0"})
    assert view.part("Parameters").locator(".ddc-interval").count() == 3
    view.click(view.button("Circuit"))
    assert "P(evidence)" in lab.locator(".ddc-viewport:visible").text_content()
    cells.nth(1).locator(".cm-content").click()
    lab.keyboard.press("Control+Enter")
    printed = cells.nth(1).locator(".jp-OutputArea-output").inner_text()
    assert "'V3': 's1'" in printed and "'V2': 's0'" in printed
