"""How kernels are compiled: once, cached on disk, and with a word to the user while they wait."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.extending import register_jitable

from ddcompile.engine.kernel_cache import KernelCache, source_checksum
from ddcompile.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. Of the fast-math flags they take only fused
# multiply-add: the others would assume that there are no infinities.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
}
_KERNELS: set[object] = set()


def kernel(function: Function) -> Function:
    """A function that Python calls."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return _Disabled()  # type: ignore[return-value]
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    compiled._cache = KernelCache(function, _OPTIONS)
    source_checksum(function.__module__)
    _KERNELS.add(compiled)
    return compiled


def part(function: Function) -> Function:
    """A function that kernels call. From Python it stays plain Python."""
    source_checksum(function.__module__)
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """A part that is copied into each caller, where constant arguments fold away."""
    source_checksum(function.__module__)
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def specialised(kernel: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """A kernel for arguments of just these types. It skips Numba's dispatch, which outlasts a small circuit's pass."""
    return kernel.compile(tuple(map(numba.typeof, arguments)))


class _Disabled:
    """The kernels use SIMD lanes and unaligned loads, which have no form in plain Python."""

    def __call__(self, *arguments: object) -> None:
        raise Error("ddcompile cannot run with Numba's compiler switched off; unset NUMBA_DISABLE_JIT")

    compile = __call__


class _Notice(event.Listener):
    said = False

    def on_start(self, started: event.Event) -> None:
        if not self.said and started.data["dispatcher"] in _KERNELS:
            self.said = True
            print("ddcompile: compiling its kernels for this machine; later runs reuse them", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())
