"""A binding of a model with state. The plan follows the state, which changes its shape from run to run."""

from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from texelc.runtime.binding import Binding, BoundPlan
from texelc.runtime.common import forks
from texelc.runtime.common.errors import InputError
from texelc.runtime.entries import Entry
from texelc.runtime.execute.session import Session
from texelc.runtime.format.plan import Input

Running = Callable[[Entry, dict[str, tuple[int, ...]], Callable[[Session], cl.Event]], cl.Event]
"""It finds a plan like an entry for the caller's shapes and the state, calls a function with its session, and then
advances the state."""


class StateBinding(Binding):
    """It borrows the model's own kernels for each run, so it is quick to make."""

    def __init__(self, running: Running, *arguments: Any) -> None:
        self._running = running
        super().__init__(*arguments)

    def _take(self, plan: BoundPlan) -> None:
        self._plan, ports = plan, {place: plan.ports[place] for place in self._memories}
        self._shapes = {port.name: port.shape for place, port in ports.items() if isinstance(place, Input)}
        self._outputs = {place: port for place, port in ports.items() if not isinstance(place, Input)}
        if undeclared := plan.entry.request.layouts.keys() - plan.plans.declared.keys():
            raise InputError(
                f'a model with state needs the layout of "{min(undeclared)}" at compile time: see layouts='
            )

    def run(self, wait_for: Sequence[cl.Event] | cl.Event | None = None) -> cl.Event:
        """Runs once after `wait_for`, and advances the state. It waits for the device only if the run may fail."""
        forks.check_driver()
        awaited = self._awaited(wait_for) if wait_for is not None else []

        def work(session: Session) -> cl.Event:
            if self._is_closed:
                raise InputError("the binding or its model is closed")
            for place, port in self._outputs.items():
                if (shape := session.port(place).shape) != port.shape:
                    raise InputError(f'output "{port.name}" now has the shape {list(shape)}: bind memory for that')
            event = self._around(awaited, lambda: session.enqueue_on(self._memories), session.status)
            if session.may_fail:
                event.wait()
                session.status.check()
            return event

        return self._running(self._plan.entry, self._shapes, work)

    def _check(self) -> None:
        """Each run has reported its own faults."""

    def _let_go(self) -> None:
        """It has no kernels of its own."""
