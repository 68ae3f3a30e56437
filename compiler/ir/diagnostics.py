"""Locations are ONNX node names. Remarks say, at a node, why a pass declined."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from texelc.dialects.bindings import ir
from texelc.runtime.common.errors import Error

_log = logging.getLogger("texelc")


def _leaves(location: ir.Location) -> Iterator[ir.Location]:
    if isinstance(location, ir.FusedLoc):
        for part in location.locations:
            yield from _leaves(part)
    else:
        yield location


def node_names(location: ir.Location) -> tuple[str, ...]:
    return tuple(dict.fromkeys(leaf.name_str for leaf in _leaves(location) if isinstance(leaf, ir.NameLoc)))


def node_name(op: ir.OpView) -> str:
    """The first node of an op, for a message."""
    return next(iter(node_names(op.location)), "?")


def line_of(location: ir.Location) -> int | None:
    """The line in an MLIR file, for IR that was not imported."""
    return next((leaf.start_line for leaf in _leaves(location) if isinstance(leaf, ir.FileLineColLoc)), None)


def fused_location(ops: Iterable[ir.OpView]) -> ir.Location:
    return ir.Location.fused([op.location for op in ops])


@dataclass(frozen=True)
class Remark:
    nodes: tuple[str, ...]
    line: int | None
    message: str

    @property
    def where(self) -> str:
        return f'"{self.nodes[0]}"' if self.nodes else f"line {self.line}"

    def __str__(self) -> str:
        return f"{self.where}: remark: {self.message}"


_sink: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)
_is_silent = ContextVar("is_silent", default=False)


def remark(op: ir.OpView, message: str) -> None:
    if _is_silent.get():
        return
    note = Remark(node_names(op.location), line_of(op.location), message)
    _log.info("%s", note)
    if (sink := _sink.get()) is not None:
        sink.append(note)


@contextmanager
def collecting_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _sink.set(remarks)
    try:
        yield remarks
    finally:
        _sink.reset(token)


@contextmanager
def without_remarks() -> Iterator[None]:
    """Silences the passes while they work on a copy that will be thrown away."""
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


class PassError(Error):
    """A pass found IR that it must not let through."""

    def __init__(self, op: ir.OpView, message: str) -> None:
        self.note = Remark(node_names(op.location), line_of(op.location), message)
        super().__init__(f"{self.note.where}: {message}")
