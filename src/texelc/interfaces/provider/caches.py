"""Keeps a decoder's keys and values in a `State`, while onnxruntime sees them as ordinary inputs and outputs.

A run only appends to a cache, so each output can be a view of the first rows of the state's memory. If the next run
gets those views back, it appends in place. Any other inputs, such as host arrays or reordered beams, are first copied
into a new state. So are views whose following rows are still in use, as when two answers continue one prompt.
"""

import math
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
import pyopencl as cl

from texelc.compiler.importer.reading.source import Source
from texelc.interfaces.provider import appending, device_tensors
from texelc.interfaces.provider.device_tensors import Buffers, DeviceTensor, Tensor, on_host
from texelc.runtime.common import forks
from texelc.runtime.common.errors import OptionError, UnsupportedError
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.format.layouts import Shape
from texelc.runtime.model import Model
from texelc.runtime.opencl.host_memory import as_bytes
from texelc.runtime.state import State

SPARE_ROWS = 16
"""A cache that is copied into a new state gets room for so many more rows. The state doubles it when that is full."""


@dataclass(frozen=True)
class Pairs:
    """These inputs of a part are caches, each with the output that is a few rows longer."""

    outputs: Mapping[str, str]
    overwriting: frozenset[str]
    """These nodes may write over a cache's earlier rows, so the model needs `appending.force`."""


class UnfitForState(UnsupportedError):
    """A state cannot serve a run, but a model without one can."""


def find_pairs(model: onnx.ModelProto, state: object) -> Pairs | None:
    """Returns the caches that grow among those which the option `state` names, if the model has any."""
    if not state or (state == "auto" and not any("past" in each.name for each in model.graph.input)):
        return None
    with suppress(OptionError):  # The pairs are no caches, and stay on the device as any other tensor does.
        source = Source(model, state=state)
        dtypes = {each.name: each.dtype for each in source.declared.inputs}
        floats = (use for name, use in source.state.items() if dtypes[name].startswith("float"))
        if uses := [use for use in floats if use.carried.grows and not use.has_placeholder]:
            risky = frozenset(node.name for use in uses for node in use.writers if node.op_type == appending.OP)
            if not risky or appending.can_force(model, risky):
                return Pairs({use.carried.input: use.carried.output for use in uses}, risky)
    return None


@dataclass(eq=False)
class _History:
    """This is one state, with the results of its runs that are still in use, by their numbers."""

    state: State
    runs: int = 0
    in_use: "weakref.WeakValueDictionary[int, _Snapshot]" = field(default_factory=weakref.WeakValueDictionary)


@dataclass(eq=False)
class _Snapshot:
    """This is what a state held after one run. The views of that run keep it alive."""

    history: _History
    number: int
    tensors: Mapping[str, tuple[Shape, str, Memory]]


class Caches:
    """It runs a model that was compiled with `state=pairs.outputs` as if that had all its inputs and outputs."""

    def __init__(self, model: Model, buffers: Buffers, pairs: Pairs) -> None:
        self._model, self._buffers, self._pairs = model, buffers, pairs
        self._axes = {each.input: each.axis or 0 for each in model._plans.signature.state}
        self._lock = forks.new_lock()

    def run(self, inputs: Mapping[str, Tensor], staying: Collection[str]) -> dict[str, Tensor]:
        pairs, queue = self._pairs, self._buffers.queue
        pasts = {name: inputs[name] for name in pairs.outputs}
        others = {name: tensor for name, tensor in inputs.items() if name not in pasts}
        with self._lock:
            history = self._continued(pasts) or self._copied(pasts)
            history.runs += 1
            results = device_tensors.run(self._model, self._buffers, others, staying, history.state)
            if pairs.overwriting and on_host(results.pop(appending.ERROR)).any():
                raise UnfitForState(f"{appending.OP} writes elsewhere than after a cache's last row")
            history.in_use[history.runs] = snapshot = _Snapshot(history, history.runs, history.state._share())
        for name, (shape, stored, memory) in snapshot.tensors.items():
            view = DeviceTensor(queue, memory, shape, inputs[name].dtype, np.dtype(stored), self._axes[name], snapshot)
            results[pairs.outputs[name]] = view
        return results

    def _continued(self, pasts: Mapping[str, Tensor]) -> _History | None:
        """Returns the history that gave these inputs, if a run can append to them in place."""
        snapshot = getattr(next(iter(pasts.values())), "origin", None)
        if not isinstance(snapshot, _Snapshot):
            return None
        history = snapshot.history
        if history.state._lock is not self._model._lock or max(history.in_use) > snapshot.number:
            return None
        for name, past in pasts.items():
            is_view = isinstance(past, DeviceTensor) and past.origin is snapshot
            if not is_view or getattr(past, "memory", None) is not snapshot.tensors[name][2]:
                return None
        if history.runs != snapshot.number:
            history.state._adopt(snapshot.tensors)
        return history

    def _copied(self, pasts: Mapping[str, Tensor]) -> _History:
        """Returns a new history that starts with copies of these inputs."""
        queue, transfers = self._buffers.queue, []
        tensors: dict[str, tuple[Shape, str, Memory]] = {}
        dtypes = {each.name: each.dtype for each in self._model._plans.signature.inputs}
        for name, past in pasts.items():
            axis, stored = self._axes[name], np.dtype(dtypes[name])
            tensors[name] = past.shape, dtypes[name], None
            if not (size := math.prod(past.shape) * stored.itemsize):
                continue
            spare = size // past.shape[axis] * SPARE_ROWS
            tensors[name] = past.shape, dtypes[name], (memory := self._buffers.allocate(size + spare))
            if isinstance(past, DeviceTensor) and past.lies_like(queue, stored, axis):
                cl.enqueue_copy(queue, memory, past.memory, byte_count=size)
            else:
                rows = _as_stored(name, np.moveaxis(on_host(past), axis, 0), stored)
                transfers.append(cl.enqueue_copy(queue, memory, as_bytes(rows), is_blocking=False))
        queue.finish()
        history = _History(self._model.new_state())
        history.state._adopt(tensors)
        return history


def _as_stored(name: str, rows: np.ndarray, stored: np.dtype) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(rows, stored)
    except FloatingPointError:
        raise UnfitForState(f'"{name}" holds numbers that are too large for a cache in {stored}') from None
