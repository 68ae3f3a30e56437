"""Verifiers as generators of complaints."""

from collections.abc import Callable, Iterator
from typing import Any

from texelc.dialects.bindings import ir

Complaints = Iterator[str]


def verifier(check: Callable[[Any], Complaints]) -> Any:
    """Makes a `verify_invariants` hook that reports the first complaint of `check`."""

    def verify(op: ir.OpView) -> bool:
        complaint = next(check(op), None)
        if complaint is not None:
            op.location.emit_error(f"'{op.operation.name}' op {complaint}")
        return complaint is None

    return staticmethod(verify)
