"""Race ddcompile against its peers, and write the results into docs/performance.md.

A suite is a module in suites/ with a function `run(bench)` that yields rows, and a docstring that states
its method. It may lay out its own section with `report(rows)`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
import warnings
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = (
    "queries",
    "overheads",
    "questions",
    "decisions",
    "reasons",
    "sequences",
    "information",
    "learning",
    "sampling",
    "structure",
    "files",
    "width",
    "dense",
    "logic",
    "cluster",
    "explorer",
)


def parse_arguments() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    shared = HERE.parents[1] / "shared"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--only", nargs="+", default=["*"], metavar="CASE", help="networks or cases, such as alarm 'munin*'")
    add("--peers", nargs="*", metavar="NAME", help="race only these, or with no name none; implies --no-docs")
    add("--no-docs", action="store_true", help="print the tables and save nothing")
    add("--render", action="store_true", help="measure nothing; rewrite the page from results.json")
    add("--patience", type=float, default=1, help="multiply every time box and cap by this")
    add("--memory", type=float, default=8, metavar="GIB", help="cap on each contender's memory (default: 8)")
    add(
        "--answers",
        type=folder,
        default=shared / "networks",
        metavar="DIR",
        help="NAME.answers.json.gz files",
    )
    add(
        "--uai",
        type=folder,
        default=shared / "files/uai",
        metavar="DIR",
        help="UAI instances with .MAR files",
    )
    add("--here", action="store_true", help="use this Python's packages as they are, and install nothing")
    options = parser.parse_args()
    if unknown := set(options.suites) - {path.stem for path in HERE.glob("suites/[!_]*.py")}:
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    if sys.version_info < (3, 12):
        parser.error(f"Compiled Knowledge needs Python 3.12 or later, and this is {sys.version.split()[0]}")
    return options


def environment() -> Path:
    """The Python of benchmarks/.venv, installed afresh whenever pyproject.toml has changed."""
    python, installed = HERE / ".venv/bin/python", HERE / ".venv/pyproject.toml"
    project = (HERE.parent / "pyproject.toml").read_text()
    if not installed.exists() or installed.read_text() != project:
        venv.create(HERE / ".venv", with_pip=True)
        peers = tomllib.loads(project)["dependency-groups"]["benchmarks"]
        subprocess.run(
            [python, "-m", "pip", "install", "-e", f"{HERE.parent}[plot,dask,arviz,explore]", *peers],
            check=True,
        )
        installed.write_text(project)
    return python


def main() -> None:
    options = parse_arguments()
    if not options.here:
        python = environment()
        os.execv(python, [python, __file__, "--here", *sys.argv[1:]])
    paths = os.pathsep.join(map(str, (HERE, HERE.parent)))  # This checkout, whichever one is installed.
    os.environ.update(PYTHONPATH=paths, PYTHONWARNINGS="ignore")

    sys.dont_write_bytecode = (
        False  # Without cached bytecode, whole commands would mostly time Python's compiler.
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding ends the contender at work.
    import harness
    import report
    from contenders import Ours, rehearse

    bench = harness.Bench(
        options.only, options.peers, options.patience, options.memory, options.answers, options.uai
    )
    publish = not options.no_docs and options.peers is None
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if not options.render:
            # Fills Numba's cache, so that no suite waits for kernels.
            bench.attempt(None, {"rehearsal": harness.Step(partial(rehearse, Ours), 300)})
        for name in options.suites or SUITES:
            suite, began = importlib.import_module(f"suites.{name}"), time.monotonic()
            record = (
                report.recall(name)
                if publish and (options.render or options.only != ["*"])
                else report.Record()
            )
            for row in () if options.render else suite.run(bench):
                print(f"{time.monotonic() - began:4.0f} s  {report.line(row)}", file=sys.stderr)
                record.add(row, bench)
                if publish:
                    report.remember(name, record)
            if record.rows:
                print(report.section(suite, record, publish), flush=True)


if __name__ == "__main__":
    main()
