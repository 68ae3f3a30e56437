"""A plan: all that the runtime needs to run a model. The compiler writes it.

An exact plan is for one set of shapes. In a general plan, a `Size` may be a formula of the shapes of the inputs.
Its steps are either the device's work, or the host's. The host branches, loops, reads numbers back, and calls inner
plans of the first kind. Tensors pass between those in numbered *slots*, of which the plan's ports have the first.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from texelc.runtime.format.checks import Check
from texelc.runtime.format.host_steps import Assign, Copy, Draw, Read, Require
from texelc.runtime.format.schema import stored_as
from texelc.runtime.sizes.dim import Size


@stored_as("strided")
@dataclass(frozen=True)
class Strided:
    """Where a tensor lies in a buffer. Both fields are in bytes, with one stride for each ONNX axis."""

    strides: tuple[Size, ...]
    offset: Size = 0


@stored_as("texture")
@dataclass(frozen=True)
class Texture:
    """A tensor in the top left corner of an RGBA image, flattened conventionally.

    `[N, C, H, W]` is stored as `[N, C/4, H, W, 4]`: height `N·⌈C/4⌉·H` and width `W`. Any other rank packs
    its last axis `C` in fours: width `⌈C/4⌉`, and one row for each index of the other axes.
    """

    dtype: str = "float32"
    """It may also be "float16", or "uint8" for bytes that stand for the numbers from 0 to 1."""


PortLayout = Strided | Texture


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    layout: PortLayout | None = None
    """None for a dense buffer in row-major order."""
    value: tuple[float, ...] | None = None
    """For an input that decides a shape or a branch, the flattened value that the plan was compiled for."""
    in_place: bool = False
    """This output of a state must get the memory of its input, since the plan writes only the rows that change."""
    unchanged: bool = False
    """The plan does not write this output of a state, which keeps the value of its input."""

    @property
    def stays(self) -> bool:
        """Tells whether this output of a state lies where its input does."""
        return self.in_place or self.unchanged


@dataclass(frozen=True)
class ImageSpec:
    """The size of an RGBA `image2d` in pixels, and its channel type: that of a `Texture`, or "uint32" for codes."""

    width: Size
    height: Size
    dtype: str


@stored_as("input")
@dataclass(frozen=True)
class Input:
    index: int


@stored_as("output")
@dataclass(frozen=True)
class Output:
    index: int


@stored_as("slice")
@dataclass(frozen=True)
class Slice:
    """A sub-buffer of one of the plan's arenas."""

    arena: int
    offset: Size
    size: Size


@stored_as("arena")
@dataclass(frozen=True)
class WholeArena:
    """One of the plan's arenas. A later argument tells the kernel where in it to look."""

    index: int


@stored_as("image")
@dataclass(frozen=True)
class PooledImage:
    """One of the plan's images."""

    index: int


@stored_as("arena-image")
@dataclass(frozen=True)
class ArenaImage:
    """An image laid over part of an arena, with rows `pitch` bytes apart."""

    arena: int
    offset: Size
    pitch: int
    image: ImageSpec


@stored_as("weight")
@dataclass(frozen=True)
class Weight:
    """Packed constant data. Equal keys mean equal bytes, in any plan of any model."""

    key: str
    size: int
    image: ImageSpec | None = None
    writable: bool = False
    """A launch may change such a buffer, if it leaves it as it found it."""


@stored_as("scalar")
@dataclass(frozen=True)
class Scalar:
    value: Size
    dtype: Literal["int32", "uint64"] = "int32"


@stored_as("table")
@dataclass(frozen=True)
class Table:
    """A struct of 64-bit integers, passed by value."""

    values: tuple[Size, ...]


@stored_as("status")
@dataclass(frozen=True)
class Status:
    """The buffer that has a 32-bit word for each of the plan's `checks`."""


Argument = Input | Output | Slice | WholeArena | PooledImage | ArenaImage | Weight | Scalar | Table | Status


STANDARD_OPTIONS = "-cl-std=CL1.2"


DEFERRED = "trap; // sm_90a: "
"""In inline PTX, this hides the rest of a line from a kernel's first build. It is taken out for the second."""


@dataclass(frozen=True)
class Kernel:
    """One OpenCL program that holds one kernel."""

    name: str
    source: str
    options: str = STANDARD_OPTIONS
    """The flags with which the driver builds it."""
    features: tuple[str, ...] = ()
    """It builds and is right only on a device with these target features."""
    self_test: "Kernel | None" = None
    """The device must also pass this kernel, which takes one buffer of one int and writes 0 there for success.

    It runs as one work-group, of the size that it requires or else of one item.
    """

    @property
    def language(self) -> int:
        """This is the version of OpenCL C that it asks for, times ten."""
        asked = re.search(r"-cl-std=CL(\d)\.(\d)", self.options)
        return int(asked[1] + asked[2]) if asked else 12


@dataclass(frozen=True)
class Alternative:
    """A kernel and a grid that do the work of a launch, on the same arguments."""

    kernel: int
    global_size: tuple[Size, ...]
    local_size: tuple[int, ...] | None
    """None leaves the size of a work-group to the driver."""


@stored_as("launch")
@dataclass(frozen=True)
class Launch:
    """Runs a kernel. `arguments` are exactly those that the kernel takes."""

    kernel: int
    arguments: tuple[Argument, ...]
    global_size: tuple[Size, ...]
    local_size: tuple[int, ...] | None
    nodes: tuple[str, ...] = ()
    """The ONNX nodes that it computes."""
    flops: Size = 0
    traffic: Size = 0
    """Bytes of the tensors that it reads and writes."""
    awaits: tuple[int, ...] = ()
    """The uploads that must be complete before it starts, by their position among the plan's uploads."""
    alternatives: tuple[Alternative, ...] = ()
    """A device that cannot build or launch `kernel` takes the first of these that it can."""

    @property
    def choices(self) -> tuple[Alternative, ...]:
        """These are its own kernel and grid, and then its alternatives."""
        return Alternative(self.kernel, self.global_size, self.local_size), *self.alternatives


@stored_as("upload")
@dataclass(frozen=True)
class Upload:
    """Starts to copy a weight from the host into an arena, on a second queue.

    The copy waits for every earlier step. A later step that needs it names it in `awaits`.
    """

    weight: Weight
    to: Slice
    through_arena: bool = False
    """Whether the copy addresses the whole arena and not a sub-buffer, because the kernels do."""


@stored_as("host-call")
@dataclass(frozen=True)
class HostCall:
    """Maps some buffers, and calls a Python function of the user's on them. No artifact holds one."""

    function: str
    """A key of `Program.functions`."""
    arguments: tuple[Argument, ...]
    """The buffers of the inputs and then of the outputs."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[str, ...] = ()
    awaits: tuple[int, ...] = ()


@stored_as("chain")
@dataclass(frozen=True)
class Chain:
    """One launch that does the work of all its `stages`. A profile launches those one by one instead."""

    launch: Launch
    stages: tuple[Launch, ...]


@stored_as("call")
@dataclass(frozen=True)
class Call:
    """Runs an inner plan, with a slot for each of its inputs and outputs."""

    plan: "Plan"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@stored_as("branch")
@dataclass(frozen=True)
class Branch:
    """Takes the steps in `then` if `condition` is positive, and else the others."""

    condition: Size
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    chooses_tier: bool = False
    """Both sides compute the same. The first has kernels that suit larger sizes."""


@stored_as("loop")
@dataclass(frozen=True)
class Loop:
    """Repeats `body` while all of `conditions` are positive."""

    conditions: tuple[Size, ...]
    body: tuple["Step", ...]


DeviceStep = Launch | Upload | HostCall | Chain
HostStep = Call | Branch | Loop | Read | Assign | Require | Copy | Draw
Step = DeviceStep | HostStep


@dataclass(frozen=True)
class Arena:
    size: Size
    holds_weights: bool = False
    """Whether it receives uploads, and so counts as `weight_bytes` and not as `activation_bytes`."""


BATCHED = "batched"
"""This starts the name of each symbol that only a plan for many states has."""


@dataclass(frozen=True)
class Batch:
    """This describes a plan that runs many states at once. It is made from the plan for one, and has its symbols.

    Its inputs and outputs have a first axis for the states, but those of the state itself are pools. Its last input has
    a row for each state: the values of the `ragged` symbols, and then for each kind of tensor the state's first line in
    the pools, before the run and after it.
    """

    common: tuple[Size, ...]
    """All states of one run have the same values of these symbols."""
    ragged: tuple[Size, ...]
    """Each state has its own values of these. In the plan's formulas they stand for the greatest."""
    rows: tuple[Size, ...]
    """Each state gives the products with weights so many rows."""


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    steps: tuple[Step, ...]
    arenas: tuple[Arena, ...] = ()
    images: tuple[ImageSpec, ...] = ()
    target: str = ""
    features: tuple[str, ...] = ()
    """The target features that the last choice of each launch needs. All other needs follow from the other fields."""
    local_memory: int = 0
    """Bytes of local memory that the hungriest of those kernels declares."""
    precision: str = "fp32"
    """The option that it was compiled with."""
    regions: int = 0
    usage: Mapping[str, tuple[Size, ...]] = field(default_factory=dict)
    """For each memory space, the bytes that are live at each step. Each stage of a chain counts as a step."""
    stretches: Mapping[str, tuple[Size, ...]] = field(default_factory=dict)
    """The symbols that scale the arenas and images, each with the sizes that it must be at least."""
    guards: tuple[Size, ...] = ()
    """The plan serves only the sizes at which each of these is at least 0."""
    slot_limits: tuple[int, ...] = ()
    """Under a memory budget, each slot after those of the ports may take so many bytes."""
    pins_computed: bool = False
    """It serves only one value of each number that it reads."""
    symbols: tuple[Size, ...] = ()
    """An inner plan takes the values of these symbols from its caller."""
    checks: tuple[Check, ...] = ()
    """Its kernels make these as they run. Its inner plans share them, and list none of their own."""
    batch: Batch | None = None


@dataclass(frozen=True, eq=False)
class Draft:
    """It marks a plan that a better one with the same weights is to replace."""

    module: str
    """The compiler makes that plan from this text."""
    keep: Callable[[Plan], None] | None = None
    """It puts that plan in the cache."""


@dataclass(frozen=True)
class Program:
    """A plan and its weights. A weight is evaluated only when asked for, since a device may hold it."""

    plan: Plan
    weights: Mapping[str, Callable[[], np.ndarray]]
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    batched: "Program | None" = None
    """This does the same for a batch of states, once that has been compiled."""
    draft: Draft | None = None
