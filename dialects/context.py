"""The MLIR context that holds our dialects."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from texelc.dialects import host, mem, nn_decoding, ocl, size
from texelc.dialects.bindings import ir
from texelc.runtime.common import forks

_lock = forks.new_lock()


@functools.cache
def _context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    with context:
        for dialect in (size.Dialect, nn_decoding.Dialect, mem.Dialect, ocl.Dialect, host.Dialect):
            dialect.load()
    return context


@contextmanager
def _without_collector() -> Iterator[None]:
    """A compile makes millions of objects. Each search among them for cycles would stop every thread for a while."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enters the context, one thread at a time.

    A process has one context: the bindings register Python dialects globally, and types can then be cached.
    """
    with _lock, _context() as context, ir.Location.unknown(), _without_collector():
        yield context
