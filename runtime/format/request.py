"""What a plan is asked to serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from texelc.runtime.format.plan import PortLayout
from texelc.runtime.sizes.dim import Size


@dataclass(frozen=True)
class Request:
    """What a specialisation is compiled for."""

    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The inputs that decide a shape or a branch."""
    layouts: Mapping[str, PortLayout] = field(default_factory=dict)
    """The inputs and outputs that are not dense buffers."""
    example: Mapping[str, int] = field(default_factory=dict)
    """If the shapes are open: the values of their symbols that the plan must serve. Without any, it must serve all."""
    guards: tuple[Size, ...] = ()
    """Only the sizes at which each of these is at least 0 are asked for."""
    computed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The numbers that a run computed where they decide a size or a branch, by the `origin` of the step."""
    pins_computed: bool = False
    """The plan is for exactly those numbers. That is the last resort, where no symbol can stand for them."""


class NeedsValue(Exception):
    """The compiler must know the values of these inputs: ask again with them in `Request.values`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(names)
        self.names = names
