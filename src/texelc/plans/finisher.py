"""Replaces a model's drafts by whole plans, which a child process of low priority makes in the background.

A draft has only the tier that one shape needs and no chains, so it is ready sooner. It is as right, but may be slower.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyopencl as cl

from texelc.runtime.build import programs
from texelc.runtime.common import forks
from texelc.runtime.common.errors import Error, warn
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.entries import Entry
from texelc.runtime.execute.session import Session
from texelc.runtime.format import general, schema, steps
from texelc.runtime.format.plan import Draft, Plan
from texelc.runtime.plan_set import PlanSet

QUIET_SECONDS = 2.0
"""The work starts once no model has been compiled for so long. Until then, the cores serve runs that are waiting."""
_COMPILE_SECONDS = 1800
_EXIT_SECONDS = 10
_FAILURES = Error, CallFailed, OSError, MemoryError, cl.Error

_turn = forks.new_lock()
"""A process has one such child at a time."""
_started: "weakref.WeakSet[Finisher]" = weakref.WeakSet()
_compiling: list[None] = []
"""It has an item for each compile that a caller is waiting for."""
_quiet_since = 0.0


@contextmanager
def held_back() -> Iterator[None]:
    """Keeps background work from starting while a caller waits for the compiler."""
    global _quiet_since
    _compiling.append(None)
    try:
        yield
    finally:
        _quiet_since = time.monotonic()
        _compiling.pop()


def _finish(module: str) -> Plan:
    from texelc.compiler import drafts

    return drafts.finish(module)


def _finish_in_child(module: str) -> Any:
    if sys.platform != "win32":
        os.nice(19)
    return schema.encode(_finish(module))


class Finisher:
    """It holds its plans only weakly, and stops when they are dropped."""

    def __init__(self, plans: PlanSet) -> None:
        self._plans, self._locks = weakref.ref(plans), plans.locks
        self._child, self._process = Sandbox(), os.getpid()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        self._busy = forks.new_lock()
        """Whoever finishes a draft holds this."""
        self._is_awaited = False
        """Someone is waiting for the plan, so its other kernels are built when they are needed."""
        weakref.finalize(plans, self.stop)

    @property
    def _is_stopped(self) -> bool:
        return self._stopped.is_set() or self._process != os.getpid()

    def start(self) -> None:
        """Call it with the model's lock held, once a draft is among the entries."""
        if self._thread is None and not self._is_stopped:
            _started.add(self)
            self._thread = threading.Thread(target=self._serve, name="texelc-finisher", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if not self._is_stopped:
            self._stopped.set()
            self._child.end()

    def complete(self) -> None:
        """Finishes every draft now, in this thread if the child has not begun."""
        if self._next() is None:
            return
        self._is_awaited = True
        with self._locks.others_running(), self._busy:
            self._is_awaited = False
            while (draft := self._next()) is not None:
                self._work_on(draft, in_child=False)

    def _entry(self, draft: Draft | None = None) -> Entry | None:
        """Returns the entry of one draft, or else of any."""
        entries = plans.entries if (plans := self._plans()) is not None else ()
        return next((each for each in entries if each.program.draft and draft in (None, each.program.draft)), None)

    def _next(self) -> Draft | None:
        return entry.program.draft if (entry := self._entry()) is not None else None

    def _device(self, draft: Draft) -> cl.Device | None:
        session = entry.session if (entry := self._entry(draft)) is not None else None
        return None if session is None else session.workspace.queue.device

    def _serve(self) -> None:
        while not self._stopped.wait(QUIET_SECONDS / 4):
            with self._locks.running:
                if self._next() is None:
                    self._thread = None
                    return
            if not _compiling and time.monotonic() > _quiet_since + QUIET_SECONDS:
                with _turn, self._busy:
                    if not self._is_stopped and (draft := self._next()) is not None:
                        self._work_on(draft, in_child=not hasattr(sys, "frozen"))

    def _work_on(self, draft: Draft, in_child: bool) -> None:
        try:
            plan = self._made_by_child(draft) if in_child else _finish(draft.module)
            self._swap(draft, plan)
            if draft.keep is not None:
                draft.keep(plan)
        except _FAILURES as error:
            with self._locks.running:
                if (entry := self._entry(draft)) is None or (in_child and self._is_stopped):
                    return
                entry.program = replace(entry.program, draft=None)
            warn(f"the model keeps a draft of its plan, which may be slower, since the whole one failed: {error}")

    def _made_by_child(self, draft: Draft) -> Plan:
        """The child also builds the kernels of all tiers into the cache, so that no run need wait for them."""
        try:
            plan = schema.decode_as(Plan, self._child.call(_COMPILE_SECONDS, _finish_in_child, draft.module), "plan")
            kernels = (leaf.kernels[each.kernel] for leaf in steps.leaves_of(plan) for each in steps.enqueued(leaf))
            for kernel in dict.fromkeys(kernels):
                if not self._is_awaited and not self._is_stopped and (device := self._device(draft)) is not None:
                    with suppress(CallFailed):  # The run that needs it takes an alternative, or names the fault.
                        programs.build_in(self._child, device, kernel)
            return plan
        finally:
            self._child.close()

    def _swap(self, draft: Draft, plan: Plan) -> None:
        """The new plan is on the device before any run meets it."""
        with self._locks.preparing():
            if (plans := self._plans()) is None or (entry := self._entry(draft)) is None:
                return
            weights = {each.key: entry.program.weights[each.key] for each in steps.weights_of(plan)}
            program, session = replace(entry.program, plan=plan, weights=weights, draft=None), None
            if (old := entry.session) is not None and not forks.driver_inherited():
                session, fit = Session(program, old.workspace, None, plans.signature.state), general.Fit(plan)
                earlier = (fit.sizes(shapes) for each in entry.outlived for shapes in each.seen)
                in_use = [entry.sizes, *filter(None, earlier)]
                with self._locks.others_running():
                    for sizes in in_use:
                        session.load(sizes)
            if self._entry(draft) is entry:
                plans.succeed(entry, replace(entry, program=program, session=session, outlived=[]))
                for each in (each.successor or each for each in entry.outlived):
                    if each in plans.entries and not each.pinned:
                        plans.remove(each)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside a driver when the interpreter ends may crash it."""
    own = [each for each in _started if each._process == os.getpid()]
    for each in own:
        each.stop()
    for thread in filter(None, [each._thread for each in own]):
        thread.join(_EXIT_SECONDS)
