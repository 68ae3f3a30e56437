"""One specialisation of a model: its plan, which inputs that serves, and its session on the device."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.execute.session import Session
from texelc.runtime.execute.workspace import Held
from texelc.runtime.format import feeds, general, layouts
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Plan, Port, PortLayout, Program
from texelc.runtime.format.request import Request
from texelc.runtime.format.steps import has_flow
from texelc.runtime.sizes.dim import symbols_in

Values = Mapping[str, np.ndarray]


@dataclass(eq=False)
class Entry:
    request: Request
    program: Program
    pinned: bool = False
    """It was asked for by name, or loaded from an artifact, and so is never evicted."""
    session: Session | None = None
    batch_session: Session | None = None
    """This runs the plan for a batch of states."""
    sizes: general.Sizes = field(default_factory=dict)
    """For a general plan, these are the values of its symbols for the shapes that it accepted last."""
    seen: list[Mapping[str, Shape]] = field(default_factory=list)
    """These are the shapes that it was made for, or that its predecessors were."""
    inherited: list[Held] = field(default_factory=list)
    """These weights of its predecessors stay on the device until its own session holds them."""
    remake: Callable[[Any], Program] | None = None
    """It has another compiler make the plan for the same request."""
    kept: frozenset[str] = frozenset()
    """These nodes had been found to overflow half when its plan was made."""
    outlived: "list[Entry]" = field(default_factory=list)
    """These go on serving their shapes while its plan is a draft."""
    successor: "Entry | None" = None
    """This has replaced it, with a better plan for the same inputs."""

    @staticmethod
    def of(program: Program, pinned: bool = False) -> "Entry":
        """Returns the entry for a plan that says itself what it is for. A general one starts at its greatest sizes."""
        plan = program.plan
        request = Request(
            {port.name: port.shape for port in plan.inputs},
            {port.name: np.array(port.value, port.dtype) for port in plan.inputs if port.value is not None},
            {port.name: port.layout for port in _ports(plan) if port.layout is not None},
        )
        return Entry(request, program, pinned, sizes={each.name: each.high for each in general.symbols_of(plan)})

    def remade(self, compiler: Any, kept: frozenset[str]) -> "Entry":
        """Returns the entry as another compiler makes it."""
        assert self.remake is not None
        return replace(self, program=self.remake(compiler), session=None, batch_session=None, inherited=[], kept=kept)

    @property
    def is_general(self) -> bool:
        return bool(self.sizes)

    @functools.cached_property
    def _fit(self) -> general.Fit:
        return general.Fit(self.program.plan)

    def has_values(self, values: Values) -> bool:
        own = self.request.values
        return all(name in values and values[name].tobytes() == value.tobytes() for name, value in own.items())

    def accepts(self, shapes: Mapping[str, Shape], values: Values) -> bool:
        """Returns whether it serves some inputs. If so, its ports and layouts are then those for these inputs."""
        if not self.is_general:
            return self.request.shapes == shapes and self.has_values(values)
        if not self.has_values(values) or (sizes := self._fit.sizes(shapes)) is None:
            return False
        self.sizes = sizes
        return True

    @property
    def layouts(self) -> Mapping[str, PortLayout]:
        if not self.is_general:
            return self.request.layouts
        return {name: layout for name in self.request.layouts if (layout := self.port(name).layout)}

    def port(self, name: str) -> Port:
        port = next(port for port in _ports(self.program.plan) if port.name == name)
        if any(each.name not in self.sizes for each in symbols_in(port.shape)):
            raise UnsupportedError(f'the shape of "{name}" depends on data, so only `run` can return it')
        return general.port_at(port, self.sizes) if self.is_general else port

    def exact(self) -> Program:
        """Returns what the plan does for the inputs that it accepted last, with the sizes that it computed last."""
        computed = self.session.sizes if self.session and has_flow(self.program.plan) else {}
        return replace(self.program, plan=general.exact_at(self.program.plan, {**computed, **self.sizes}))


def _ports(plan: Plan) -> tuple[Port, ...]:
    return (*plan.inputs, *plan.outputs)


def show_request(request: Request, names: int = 4) -> str:
    """Describes a request by the shapes of so many of its inputs, and by its values and layouts."""
    parts = [f"{name}={feeds.show_shape(shape)}" for name, shape in request.shapes.items()]
    parts[names:] = [f"and {len(parts) - names} more inputs"] * (len(parts) > names)
    parts += [f"{name} holding {value.ravel().tolist()}" for name, value in request.values.items()]
    parts += [f"{name} with {layouts.describe_layout(each)}" for name, each in list(request.layouts.items())[:names]]
    return ", ".join(parts) or "no inputs"
