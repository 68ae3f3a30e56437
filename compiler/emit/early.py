"""Prints each kernel as soon as its IR is built, so that other cores can build it while the compiler goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from texelc.compiler.emit.alternatives import builds_of
from texelc.compiler.emit.opencl import Printed, print_kernel
from texelc.compiler.ir import launches
from texelc.dialects.bindings import ir
from texelc.runtime.format.plan import Kernel

_printed: ContextVar[dict[ir.OpView, Printed]] = ContextVar("printed")


@contextmanager
def handing_over(take: Callable[[Kernel], object]) -> Iterator[None]:
    """Gives `take` the first choice of each kernel that is built meanwhile. No later pass may change those."""
    known: dict[ir.OpView, Printed] = {}

    def hand_over(function: ir.OpView) -> None:
        known[function] = print_kernel(function)
        take(builds_of(function, known[function])[0])

    token = _printed.set(known)
    try:
        with launches.watching(hand_over):
            yield
    finally:
        _printed.reset(token)


def printed(function: ir.OpView) -> Printed:
    """Prints a kernel, unless that was done when it was handed over."""
    return _printed.get({}).get(function) or print_kernel(function)
