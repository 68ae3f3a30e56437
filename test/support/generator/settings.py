"""Draws how a graph is compiled: target, options, the layouts of its ports, and each kernel's config."""

import random
from dataclasses import dataclass, field, fields, replace

import texelc
from support import matrix_units
from support.ptx import in_stages
from texelc.compiler.driver import Compiler
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow, mark_constants
from texelc.compiler.ir.launches import kernels_of
from texelc.compiler.ir.module import generality_of
from texelc.compiler.ir.program import leaves_of
from texelc.compiler.kernels.selection import as_fields, default_config, schedules_for, set_choice
from texelc.compiler.pipeline import between, run_passes
from texelc.dialects.attributes import put
from texelc.dialects.typical import assuming
from texelc.runtime.format.target import MALI_UNIT
from texelc.runtime.opencl import description, devices

DEVICE_SHAPES = {
    "cpu8": {"kind": "cpu", "vector_width": 8, "work_group_multiple": 1},
    "cpu16": {"kind": "cpu", "vector_width": 16, "work_group_multiple": 1},
    "desktop": {"kind": "desktop", "vector_width": 4, "work_group_multiple": 32, "compute_units": 48},
    "mobile": {"kind": "mobile", "vector_width": 4, "work_group_multiple": 16, "compute_units": 3},
}
DEVICE_SHAPES["mali"] = DEVICE_SHAPES["mobile"] | {"unit": MALI_UNIT}
"""This one has few registers, and multiplies in half."""
_TRIES = 30
_LARGEST_TEXTURE = 1 << 15
"""A port of more elements might need a wider image than a device has."""


@dataclass(frozen=True)
class Settings:
    shape: str = "cpu8"
    memory: str = "buffer"
    precision: str = "fp32"
    optimize: str = "performance"
    budget: float | None = None
    """The memory budget, as a share of what the graph takes without one."""
    weight_budget: float | None = None
    image_from_buffer: bool = False
    arena_offsets: bool = False
    chains: bool = False
    """A device that has them always uses them. Another runs their programs stage by stage."""
    largest_image: int | None = None
    layouts: dict = field(default_factory=dict)
    configs: int | None = None
    """The seed of the kernels' configs. None leaves the defaults."""
    schedule: str | None = None
    """Taken wherever it applies."""
    sizes: int | None = None
    """The seed that chooses open axes, and the sizes at which the plan runs. None leaves the shapes fixed."""
    bounds: str = "near"
    """Those of the open axes: "near" their sizes, "wide", or "found" as the model meets one shape after another."""
    unit: str | None = None
    """A matrix unit, whose built-in target takes the place of `shape` on a device that can emulate it."""

    def unit_on(self, device):
        return self.unit if matrix_units.can_emulate(device) else None

    def target(self, device):
        """The device, described as one of another shape."""
        own = description.describe(device)
        if self.unit_on(device):
            return replace(matrix_units.target(self.unit), launch_us=1)
        features = set(own.features) - (set() if self.image_from_buffer else {"image_from_buffer"})
        features |= {"arena_offsets"} if self.arena_offsets else set()
        # Oclgrind claims arithmetic in half, but cannot convert its vectors.
        features |= {"fp16"} if self.shape == "mali" and not devices.is_simulator(device) else set()
        features |= {"ptx_chains"} if self.chains else set()
        return replace(
            own,
            **DEVICE_SHAPES[self.shape],
            max_work_group=min(own.max_work_group, 256),
            launch_us=min(own.launch_us, 1),  # so that passes split small tensors too
            local_memory=min(own.local_memory, 32768),
            max_image_width=self.largest_image or own.max_image_width,
            max_image_height=self.largest_image or own.max_image_height,
            features=tuple(sorted(features)),
        )

    def changes(self):
        """The fields that are not at their defaults."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value != getattr(Settings(), name)}

    def without(self, name):
        return replace(self, **{name: getattr(Settings(), name)})


def _layouts(rng, graph):
    layouts = {}
    for name, array in (*graph.feeds.items(), *((value.name, value.array) for value in graph.outputs)):
        if array.ndim and array.dtype == "float32" and rng.random() > 0.5:
            padded = texelc.Padded(*(rng.randint(0, 3) for _ in range(4)), rng.choice(("NCHW", "NHWC")))
            layouts[name] = rng.choice((padded, texelc.Texture() if array.size <= _LARGEST_TEXTURE else padded))
    return layouts


def random_settings(rng, graph):
    settings = Settings(
        shape=rng.choice(list(DEVICE_SHAPES)),
        memory=rng.choice(("buffer", "buffer", "texture", "texture", "auto")),
        precision=rng.choice(("fp32", "fp32", "fp32", "fp16")),
        optimize=rng.choice(("performance", "performance", "size")),
        budget=rng.choice((None, None, None, 0.9, 0.7, 0.4)),
        weight_budget=rng.choice((None, None, None, None, None, 0.8)),
        image_from_buffer=rng.choice((False, True)),
        largest_image=rng.choice((None, None, None, 64)),
        layouts=_layouts(rng, graph) if rng.random() > 0.85 else {},
        configs=rng.choice((None, rng.randrange(1000), rng.randrange(1000))),
        arena_offsets=rng.random() > 0.7,
        chains=rng.random() > 0.8,
        sizes=rng.choice((None, rng.randrange(1000))),
        bounds=rng.choice(("near", "wide", "found")),
    )
    if rng.random() > 0.12:
        return settings
    padded = {name: each for name, each in settings.layouts.items() if isinstance(each, texelc.Padded)}
    unit = rng.choice(list(matrix_units.TARGETS))
    return replace(settings, unit=unit, precision="fp16", memory="buffer", layouts=padded)


def random_config(rng, schedule):
    """A walk from the default config through valid ones."""
    config, choices = default_config(schedule), list(schedule.choices().items())
    for _ in range(_TRIES if choices else 0):
        changed = rng.sample(choices, rng.randint(1, len(choices)))
        candidate = replace(config, **{name: rng.choice(list(values)) for name, values in changed})
        if schedule.is_valid(candidate):
            config = candidate
    return config


class RandomCompiler(Compiler):
    """Picks schedules and configs as its settings say."""

    def __init__(self, model, device, settings, **budgets):
        options = {name: getattr(settings, name) for name in ("memory", "precision", "optimize")}
        super().__init__(model, settings.target(device), **options, **budgets)
        self._settings, self.program = settings, None
        self._has_chains = "ptx_chains" in description.describe(device).features
        self._unit = settings.unit_on(device)
        self.chosen, self.applicable = [], set()
        """The configs that it picked, and the names of all schedules that it could have."""

    def specialise(self, request, progress=None, may_draft=False):
        self.chosen = []
        self.program = super().specialise(request)
        return self.program

    def configure(self, module):
        if self._settings.configs is not None or self._settings.schedule:
            for leaf in leaves_of(module):
                with assuming(generality_of(leaf).largest):
                    self._choose(Dataflow(leaf))
        super().configure(module)

    def lower(self, module, progress):
        run_passes(module, between(stop="configure"))
        self.configure(module)
        run_passes(module, between(start="configure")[1:])

    def emit(self, module, store):
        if self.target.kind != "cpu":
            # This keeps a CPU driver from vectorising across work-items, which takes minutes on some GPU kernels.
            # Intel's runtime is more often wrong about barriers when it does not vectorise.
            for kernel in (each for leaf in leaves_of(module) for each in kernels_of(leaf).values()):
                if all(ops.name_of(op) != "gpu.barrier" for op in ops.nested(kernel)):
                    put(kernel, "ocl.vector", 4)
        program = super().emit(module, store)
        program = matrix_units.emulated(program, self._unit) if self._unit else program
        return program if self._has_chains else in_stages(program)

    def _choose(self, flow):
        settings = self._settings
        mark_constants(flow)
        for dispatch in flow.dispatches.values():
            rng = random.Random(f"{settings.configs} {dispatch.traits.kind} {dispatch.shape}")
            schedules = schedules_for(dispatch, self.target)
            self.applicable |= {each.name for each in schedules}
            named = [each for each in schedules if each.name == settings.schedule]
            schedule = named[0] if named else rng.choices(schedules, range(len(schedules), 0, -1))[0]
            config = default_config(schedule) if settings.configs is None else random_config(rng, schedule)
            set_choice(dispatch, schedule, config)
            self.chosen.append(as_fields(schedule, config))
