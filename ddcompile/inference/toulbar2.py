"""The most probable explanation by toulbar2's branch and bound, which needs no narrow elimination order.

toulbar2 has global state and signal handlers, so it runs in a process of its own, which can always be stopped.

It minimises a sum of whole costs. Each table's logarithms are scaled and rounded down, so its lower bound stays valid.
The scale is so fine that this loses no more than adding the logarithms in floats does.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.errors import Error, TooLargeError
from ddcompile.progress import Advance, progress

INSTALL = "For a search that needs no circuit, install toulbar2: pip install 'ddcompile[toulbar2]'"

MOST_COST = 2.0**52  # of any possible assignment, so that every sum of costs is exact in a float
BYTES_PER_COST = 24  # that toulbar2 keeps for an entry of a table
IDLE_BYTES = 2**27  # that the process may hold besides the budget
POLL = 0.02  # seconds between looks at its memory
GRACE = 3.0  # seconds for it to report, once it is told to stop


class Incumbent(NamedTuple):
    """The best assignment so far, if any. `log_bound` is -inf where it is proved that none is possible."""

    states: list[int] | None
    log_weight: float
    log_bound: float


def installed() -> bool:
    return importlib.util.find_spec("pytoulbar2") is not None


class Search:
    """A running search. Get one from `searching`."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        output: IO[bytes],
        memory: float,
        costs: _Costs,
        advance: Advance,
    ) -> None:
        self._process = process
        self._output = output
        self._memory = memory
        self._costs = costs
        self._stopped = False
        self._advance = advance

    def wait(self, until: float) -> Incumbent | None:
        """The outcome, if the search ends by this `time.monotonic`. It is ended if it passes its memory."""
        while self._process.poll() is None:
            if (left := until - time.monotonic()) <= 0:
                return None
            try:
                self._process.wait(min(left, POLL))
            except subprocess.TimeoutExpired:
                self._advance(min(left, POLL))
                if self._held() > self._memory + IDLE_BYTES:
                    return self.stop()
        return self._outcome()

    def stop(self) -> Incumbent:
        self._stopped = True
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(GRACE)
        except subprocess.TimeoutExpired:  # It ignored the signal, and may still be taking memory.
            self._process.kill()
            self._process.wait()
        return self._outcome()

    def _held(self) -> int:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def _outcome(self) -> Incumbent:
        if self._process.returncode != 0 and self._stopped:
            return Incumbent(None, -math.inf, math.inf)
        self._output.seek(0)
        last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self._process.returncode != 0 or not last.startswith("{"):
            raise Error(f"toulbar2 failed with status {self._process.returncode}: {last}")
        outcome = json.loads(last)
        if outcome["states"] is None and outcome["complete"] and not self._stopped:
            return Incumbent(None, -math.inf, -math.inf)
        return self._costs.weighed(outcome["states"], outcome["least_cost"])


class _Costs:
    """Tables of logarithms as a cost function network."""

    def __init__(self, tables: Sequence[TableFactor]) -> None:
        self.tables = tables
        self.tops = [float(table.values.max()) for table in tables]
        least = (
            float(table.values.min(where=table.values > -math.inf, initial=math.inf)) for table in tables
        )
        self.scale = MOST_COST / (
            math.fsum(top - low for top, low in zip(self.tops, least, strict=True)) or 1
        )

    def write(self, file: IO[bytes], sizes: Sequence[int], most_seconds: int) -> None:
        header = {
            "sizes": sizes,
            "scopes": [table.scope for table in self.tables],
            "most_seconds": most_seconds,
        }
        file.write(f"{json.dumps(header)}\n".encode())
        for table, top in zip(self.tables, self.tops, strict=True):
            file.write(np.floor((top - table.values) * self.scale).tobytes())
        file.seek(0)

    def weighed(self, states: list[int] | None, least_cost: float) -> Incumbent:
        log_bound = math.fsum(self.tops) - least_cost / self.scale
        if states is None:
            return Incumbent(None, -math.inf, log_bound)
        log_weight = math.fsum(table.values[tuple(states[v] for v in table.scope)] for table in self.tables)
        return Incumbent(states, log_weight, max(log_weight, log_bound))


@contextlib.contextmanager
def searching(
    sizes: Sequence[int], tables: Sequence[TableFactor], seconds: float, memory: float
) -> Iterator[Search]:
    """Maximise the sum of tables of logarithms, each with some variable and some finite entry."""
    if (needed := BYTES_PER_COST * sum(table.values.size for table in tables)) > memory:
        raise TooLargeError("the tables are too large to search", needed, memory)
    costs = _Costs(tables)
    script = Path(__file__).with_name("toulbar2_process.py")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryFile() as problem, tempfile.TemporaryFile() as output:
        costs.write(problem, sizes, math.ceil(min(seconds + GRACE, 1e8)))
        command = [sys.executable, "-P", "-S", str(script)]
        with (
            subprocess.Popen(
                command, stdin=problem, stdout=output, stderr=output, env=environment
            ) as process,
            progress("Searching", seconds if seconds < math.inf else None) as advance,
        ):
            try:
                yield Search(process, output, memory, costs, advance)
            finally:
                process.kill()
