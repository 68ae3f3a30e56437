"""Spares the creation of a kernel object the work that only pyopencl's own way of calling it needs."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyopencl.invoker

_invoker_lock = threading.Lock()


@contextmanager
def deferred_invokers() -> Iterator[None]:
    """Makes a `cl.Kernel` cheap to create.

    pyopencl generates Python code for the `__call__` of each one, which takes up to 3 ms and which a plan
    never uses. Here that waits for the first call, so a kernel that another thread creates still works.
    """
    with _invoker_lock:
        generate = pyopencl.invoker.generate_enqueue_and_set_args

        def defer(*args: Any, **kwargs: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
            pair = functools.cache(lambda: generate(*args, **kwargs))
            return lambda *a, **k: pair()[0](*a, **k), lambda *a, **k: pair()[1](*a, **k)

        pyopencl.invoker.generate_enqueue_and_set_args = defer
        try:
            yield
        finally:
            pyopencl.invoker.generate_enqueue_and_set_args = generate
