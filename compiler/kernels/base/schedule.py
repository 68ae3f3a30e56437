"""What every schedule provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Generic, Self, TypeVar

from texelc.compiler.builder.rounding import power_above, powers
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Pace
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.view import working_dtype
from texelc.dialects import mem
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.dialects.typical import estimating
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import divides

C = TypeVar("C")

LATENCY_NS = 1000


class Schedule(ABC, Generic[C]):
    """One way to compute a dispatch. A frozen config holds each of its choices."""

    name: ClassVar[str]
    Config: ClassVar[Any]
    kinds: ClassVar[tuple[str, ...]]
    """It computes dispatches of these kinds, as the table of traits calls them."""
    is_inexact: ClassVar[bool] = False
    """It rounds more than floats do. Where it applies no other schedule may, so all plans give the same results."""
    grows_weights: ClassVar[bool] = False
    """It packs its weights into much more memory than they need."""

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        self.dispatch, self.target = dispatch, target
        self.anchor: Any = dispatch.anchor
        self.shape = dispatch.shape
        self.dtype = working_dtype(dtype_of(dispatch.computed))
        self.on_cpu = target.kind == "cpu"
        self.output_layout = mem.layout_of(dispatch.output)
        self.widest = min(16, target.vector_width)
        self.narrowest = TEXEL if self.output_layout.is_texture else 1

    @contextmanager
    def at_typical_sizes(self) -> Iterator[Self]:
        """Gives the same schedule as if each open size were typical. Heuristics use that one, and build nothing."""
        with estimating():
            yield type(self)(self.dispatch, self.target) if self.dispatch.symbols else self

    def applies(self) -> bool:
        """Tells whether it can compute this dispatch, which is of one of its `kinds`, on this target."""
        return True

    def obstacle(self) -> str | None:
        """Returns why it does not apply, if that is a fault of the dispatch that its author may want to know of."""
        return None

    def excuse(self) -> str | None:
        """Returns why it does not apply, if the target has it and a user would expect it for this dispatch."""
        return None

    def is_suited(self) -> bool:
        """Whether to take this schedule untuned, ahead of a later one that also applies."""
        return True

    @abstractmethod
    def default(self) -> C:
        """A good config, found without running anything."""

    @cached_property
    def multiplies_halves(self) -> bool:
        """Tells whether a product is to multiply in half precision. Its operands and its result must be stored so."""
        if self.target.kind != "mobile" or not self.target.has("fp16") or not self.dispatch.traits.is_product:
            return False
        lhs, rhs, *_ = self.anchor.operands
        has_halves = self.dispatch.is_in_halves(lhs) and (self.dispatch.is_in_halves(rhs) or Quantized.of(rhs))
        return bool(has_halves) and self.dtype == "float32" and dtype_of(self.dispatch.output) == "float16"

    def exceeds_registers(self, config: C) -> bool:
        return not self.on_cpu and self.registers(config) > self.target.unit.register_budget

    def gains_by_tier(self) -> bool:
        """Tells whether a config for the typical sizes is worth a kernel beside the one for larger sizes."""
        return not self.on_cpu

    def ranked(self) -> Iterator[C]:
        """Yields the default, and then whatever the heuristic would take in its place."""
        yield self.default()

    def promising(self) -> Sequence[C]:
        """Valid configs for the tuner to try first, the likeliest to win in front."""
        return [self.default()]

    @abstractmethod
    def choices(self) -> Mapping[str, Sequence[Any]]:
        """The values that the tuner may try for each field of the config. Not every combination is valid."""

    @abstractmethod
    def build(self, kernel: Kernel, config: C) -> None: ...

    @cached_property
    def _choices(self) -> Mapping[str, Sequence[Any]]:
        return self.choices()

    def complaints(self, config: C) -> Iterator[str]:
        """Why a config cannot be built for this dispatch and target."""
        for field, values in self._choices.items():
            if getattr(config, field) not in values:
                yield f"{field} must be one of {list(values)}"
        if self.work_group(config) > self.target.max_work_group:
            yield "the work-group is too large"
        if self.local_elements(config) * itemsize(self.dtype) > self.local_limit:
            yield "it needs too much local memory"

    def is_valid(self, config: C) -> bool:
        """Tells whether to propose a config. A record may hold a risky one, since it was timed and checked."""
        return next(self.complaints(config), None) is None and not self.is_risky(config)

    def is_risky(self, config: C) -> bool:
        """Tells whether a config can be built, but may spill registers, or has a barrier on a CPU.

        Intel's CPU runtime miscompiles some kernels with barriers, and a core gains nothing by one.
        """
        return False

    def work_group(self, config: Any) -> int:
        return config.items

    def local_elements(self, config: C) -> int:
        return 0

    @property
    def local_limit(self) -> int:
        """A work-group may take so many bytes of local memory."""
        return self.target.local_memory

    def local(self, kernel: Kernel, config: C, is_large: bool = False) -> Array:
        """Returns all of a config's local memory as one array: a large one if that is asked for or needed."""
        size = self.local_elements(config)
        return kernel.local(size, self.dtype, is_large or size * itemsize(self.dtype) > self.target.local_memory)

    def max_registers(self, config: C) -> int | None:
        """Returns the limit that keeps room for the planned work-groups, or None to leave that to the driver."""
        return None

    def registers(self, config: C) -> int:
        """An estimate of those that a work-item needs for data on a GPU."""
        return 16

    def pace(self, config: C, groups: int) -> Pace:
        """An estimate for a desktop GPU, given the launch's work-groups. By default, at half of the target's rates."""
        tensors = self.dispatch.memories
        traffic = sum(min(mem.size_of(tensor), prod(self.sizes) * 4) for tensor in tensors)
        total = 2 * max(self.flops / self.target.gflops, traffic / self.target.bandwidth_gbs)
        return Pace(total * self.target.compute_units / groups, LATENCY_NS)

    def explicit_lanes(self, config: Any) -> int:
        """The vector width to declare, so that a CPU driver does not vectorise across work-items too."""
        return config.vector if self.on_cpu else 1

    def packing(self, config: C) -> dict[int, Layout]:
        """The layout that the config wants for a constant, by the number of the argument."""
        return {}

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that decide which config is best. Problems with similar sizes are neighbours."""
        return self.shape

    @property
    def flops(self) -> int:
        return prod(self.shape) * len(self.dispatch.ops)

    def vectors(self) -> list[int]:
        """A desktop GPU moves up to 16 bytes at once."""
        dtype = dtype_of(self.dispatch.output)
        is_narrow = self.target.kind == "desktop" and dtype in ("float16", "int8")
        return powers(self.narrowest, max(self.widest, 16 // itemsize(dtype) if is_narrow else TEXEL))

    def vector_for(self, size: int) -> int:
        """A vector width for an axis of `size`: one that divides it, unless that would be much narrower."""
        widest = max(self.narrowest, min(self.widest, power_above(size)))
        dividing = [width for width in powers(max(self.narrowest, widest // 2), widest) if divides(width, size)]
        return max(dividing, default=widest)

    def work_groups(self) -> list[int]:
        return powers(1, min(self.target.max_work_group, 16 if self.on_cpu else 512))

    def default_work_group(self) -> int:
        return 1 if self.on_cpu else min(self.work_groups()[-1], 128)

    def stored_axis(self) -> int | None:
        """The axis of the computed tensor along which the output is contiguous."""
        fastest = self.output_layout.fastest_axis(shape_of(self.dispatch.output))
        return self.dispatch.computed_axis(fastest, self.narrowest)
