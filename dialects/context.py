"""The MLIR context that holds our dialects."""

import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from texelc.dialects import host, mem, nn_decoding, ocl_ptx, size
from texelc.dialects.bindings import ir
from texelc.runtime.common import forks

_lock = forks.new_lock()


@functools.cache
def _context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    with context:
        for dialect in (size.Dialect, nn_decoding.Dialect, mem.Dialect, ocl_ptx.Dialect, host.Dialect):
            dialect.load()
    return context


_has_paused_collector = False


@contextmanager
def _without_collector() -> Iterator[None]:
    """A compile makes millions of objects. Each search among them for cycles would stop every thread for a while."""
    global _has_paused_collector
    if not gc.isenabled():
        yield
        return
    _has_paused_collector = True
    gc.disable()
    try:
        yield
    finally:
        _resume_collector()


def _resume_collector() -> None:
    global _has_paused_collector
    if _has_paused_collector:
        gc.enable()
    _has_paused_collector = False


if sys.platform != "win32":  # The thread that paused it does not exist in a forked child.
    os.register_at_fork(after_in_child=_resume_collector)


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enters the context, one thread at a time.

    A process has one context: the bindings register Python dialects globally, and types can then be cached.
    """
    with _lock, _context() as context, ir.Location.unknown(), _without_collector():
        yield context
