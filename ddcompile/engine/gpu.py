"""Many rows on a GPU.

Each of a few host threads has a stream, a pinned buffer and device memory, and takes blocks of rows through
them in turn. So copies in both directions, and into the user's arrays, overlap with other blocks' kernels.
"""

from __future__ import annotations

import functools
import math
import threading
import warnings
from typing import Any

import numba
import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.program import LOGARITHMS, Program
from ddcompile.engine.workspaces import Leaves
from ddcompile.errors import Error, TooLargeError
from ddcompile.progress import Advance

WARP = 32
MOST_STREAMS = 12
STAGING = 2**22  # numbers in a block's pinned buffer
BUSY_THREADS = 2**18  # enough to hide the latency of device memory
BLOCK_THREADS = 512
REGISTERS = 64
PAGE = 512  # numbers in the smallest page of host memory
SIMULATED = bool(numba.config.ENABLE_CUDASIM)  # type: ignore[attr-defined]

_LOCK = threading.Lock()  # one sweep at a time has the device


@functools.cache
def require_cuda() -> tuple[Any, Any]:
    """Numba's CUDA module and the kernel."""
    advice = (
        "device='cuda' needs an NVIDIA GPU, its driver, and the cuda extra: pip install 'ddcompile[cuda]'"
    )
    try:
        from numba import cuda

        if not SIMULATED:
            import numba_cuda  # noqa: F401
        available = cuda.is_available()
    except ImportError as error:
        raise Error(f"{advice} ({error})") from None
    if not available:
        raise Error(f"{advice} (no GPU was found)")
    from ddcompile.engine import gpu_kernel

    warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # Other streams fill the device.
    return cuda, cuda.jit(**({} if SIMULATED else {"max_registers": REGISTERS}))(gpu_kernel.sweep)


class _Stream:
    """A stream with buffers that only grow, since allocating either kind is slow."""

    def __init__(self) -> None:
        self.stream = require_cuda()[0].stream()
        self.buffers: dict[str, Any] = {}

    def buffer(self, name: str, shape: tuple[int, ...], dtype: type = np.float64) -> Any:
        cuda, size = require_cuda()[0], math.prod(shape)
        if name not in self.buffers or self.buffers[name].size < size:
            self.buffers.pop(name, None)
            self.buffers[name] = (cuda.pinned_array if name == "host" else cuda.device_array)(
                max(size, 1), dtype
            )
        return self.buffers[name][:size].reshape(shape)

    @property
    def device_bytes(self) -> int:
        return sum(8 * buffer.size for name, buffer in self.buffers.items() if name != "host")


_STREAMS: list[_Stream] = []


def sweep(
    program: Program,
    leaves: Leaves,
    arrays: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    key: int,
    task: int,
    advance: Advance | None,
) -> None:
    """As `cpu.run` over all rows of (evidence_states, weights, results, picks)."""
    cuda, kernel = require_cuda()
    evidence_states, weights, results, picks = arrays
    count, lines = evidence_states.shape[1], np.cumsum([len(array) for array in arrays]).tolist()
    with _LOCK:
        lanes, rows, streams = _blocking(program, leaves, lines[-1], count)
        resident = _resident(program, leaves, task & LOGARITHMS)
        # Shares beyond a typical step's entries would only wait.
        entries = program.steps["size"] @ program.steps["work"].clip(1) // program.steps["work"].clip(1).sum()
        shares = int(max(1, min(BUSY_THREADS // (rows * streams), BLOCK_THREADS // lanes, entries // 4)))
        _STREAMS.extend(_Stream() for _ in range(streams - len(_STREAMS)))
        idle = _STREAMS[:streams]

        def run(start: int) -> None:
            worker, span = idle.pop(), slice(start, start + rows)
            used, stream = min(rows, count - start), worker.stream
            host, table = (worker.buffer(name, (lines[-1], rows)) for name in ("host", "table"))
            space = worker.buffer("space", (rows // lanes, program.nodes, lanes))
            chosen = worker.buffer("chosen", (leaves.tensors if len(picks) else 1, rows), np.int64)
            host[: lines[0], :used] = evidence_states[:, span]
            host[lines[0] : lines[1], :used] = weights[:, span] if weights.shape[1] > 1 else weights
            host[: lines[1], used:] = 0
            if lines[1]:
                table[: lines[1]].copy_to_device(host[: lines[1]], stream=stream)
            launch = kernel[-(-used // lanes), (lanes, shares), stream]
            launch(*resident, program.upward, space, chosen, table, tuple(lines[:3]), start, key, task)
            table[lines[1] :].copy_to_host(host[lines[1] :], stream=stream)
            stream.synchronize()
            results[:, span], picks[:, span] = host[lines[1] : lines[2], :used], host[lines[2] :, :used]
            idle.append(worker)
            if advance:
                advance(used)

        # Every block writes to every line. Left to them, all threads would wait on the same fresh pages.
        pages = results.reshape(-1)[::PAGE]
        threads.share(
            lambda start: pages[start : start + 2048].fill(0), range(0, len(pages), 2048), threads.available()
        )
        try:
            threads.share(run, range(0, count, rows), streams)
        finally:
            cuda.synchronize()


def _blocking(program: Program, leaves: Leaves, lines: int, count: int) -> tuple[int, int, int]:
    """(rows in a block of threads, rows in a launch, streams) that fit in the device's free memory."""
    cuda, row_bytes = require_cuda()[0], 8 * (program.nodes + leaves.tensors + lines)
    free = cuda.current_context().get_memory_info()[0] + sum(stream.device_bytes for stream in _STREAMS)
    fixed = program.offsets.nbytes + program.steps.nbytes + program.reads.nbytes + leaves.linear.nbytes
    fitting = int(min((0.6 * free - fixed) // row_bytes, 2**40)) if free < math.inf else 2**40
    if fitting < 1:
        advice = 'Use device="cpu", or a table whose columns have no missing cells.'
        raise TooLargeError(
            "the circuit is too large for the GPU", fixed + row_bytes, 0.6 * free, advice=advice
        )
    lanes = min(WARP, 1 << (fitting.bit_length() - 1), 1 << max(count - 1, 0).bit_length())
    # The simulator keeps one set of thread indices for the whole process.
    most = 1 if SIMULATED else min(MOST_STREAMS, threads.available())
    streams = max(1, min(most, fitting // lanes, count // (4 * WARP)))
    rows = min(fitting // streams, STAGING // lines, -(-count // streams) + lanes - 1)
    return lanes, max(rows // lanes, 1) * lanes, streams


def _resident(program: Program, leaves: Leaves, logarithms: int) -> tuple[Any, ...]:
    """The program and its constants on the device. Only the latest stays, since each slice has a new program."""
    steps, copies = leaves.resident.get(logarithms, (None, ()))
    if steps is not program.steps:
        arrays = (*program[:5], leaves.logarithms if logarithms else leaves.linear)
        copies = tuple(map(require_cuda()[0].to_device, arrays))
        leaves.resident[logarithms] = program.steps, copies
    return copies
