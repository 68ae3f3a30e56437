"""A plan: all that the runtime needs to run a model at one set of shapes. The compiler writes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Strided:
    """Where a tensor lies in a buffer. Both fields are in bytes, with one stride for each ONNX axis."""

    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Texture:
    """A tensor in the top left corner of an RGBA image, flattened conventionally.

    `[N, C, H, W]` is stored as `[N, C/4, H, W, 4]`: height `N·⌈C/4⌉·H` and width `W`. Any other rank packs
    its last axis `C` in fours: width `⌈C/4⌉`, and one row for each index of the other axes.
    """

    dtype: str = "float32"


PortLayout = Strided | Texture


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: PortLayout | None = None
    """None for a dense buffer in row-major order."""
    value: tuple[float, ...] | None = None
    """For an input that decides a shape or a branch, the flattened value that the plan was compiled for."""


@dataclass(frozen=True)
class ImageSpec:
    """The size of an RGBA `image2d` in pixels, and its channel type: "float32" or "float16"."""

    width: int
    height: int
    dtype: str


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Output:
    index: int


@dataclass(frozen=True)
class Slice:
    """A sub-buffer of one of the plan's arenas."""

    arena: int
    offset: int
    size: int


@dataclass(frozen=True)
class WholeArena:
    index: int


@dataclass(frozen=True)
class PooledImage:
    """One of the plan's images."""

    index: int


@dataclass(frozen=True)
class ArenaImage:
    """An image laid over part of an arena, with rows `pitch` bytes apart."""

    arena: int
    offset: int
    pitch: int
    image: ImageSpec


@dataclass(frozen=True)
class Weight:
    """Packed constant data. Equal keys mean equal bytes, in any plan of any model."""

    key: str
    size: int
    image: ImageSpec | None = None
    writable: bool = False
    """A launch may change such a buffer, if it leaves it as it found it."""


@dataclass(frozen=True)
class Scalar:
    """A 32-bit integer argument."""

    value: int


@dataclass(frozen=True)
class Table:
    """A struct of 64-bit integers, passed by value."""

    values: tuple[int, ...]


Argument = Input | Output | Slice | WholeArena | PooledImage | ArenaImage | Weight | Scalar | Table


@dataclass(frozen=True)
class Kernel:
    """One OpenCL program that holds one kernel."""

    name: str
    source: str
    takes_offsets: bool = False
    """Whether a `ulong` for each buffer follows the arguments: the bytes to skip in it."""
    max_registers: int = 0
    """For each work-item, or 0 for the driver's choice. Needs the feature "ptx_chains"."""


@dataclass(frozen=True)
class Launch:
    kernel: int
    arguments: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    nodes: tuple[str, ...] = ()
    """The ONNX nodes that it computes."""
    flops: int = 0
    traffic: int = 0
    """Bytes of the tensors that it reads and writes."""


@dataclass(frozen=True)
class Upload:
    """Starts to copy a weight from the host into an arena, on a second queue.

    The copy waits for every earlier step. The first later launch that takes `to` waits for the copy.
    """

    weight: Weight
    to: Slice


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


Step = Launch | Upload | HostCall


@dataclass(frozen=True)
class Chain:
    """One launch that a run makes in place of `count` steps from `first`. Profiles still launch those one by one."""

    first: int
    count: int
    launch: Launch


@dataclass(frozen=True)
class Arena:
    size: int
    holds_weights: bool = False
    """Whether it receives uploads, and so counts as `weight_bytes` and not as `activation_bytes`."""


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
    """The target features that the kernels use. All other needs follow from the fields above and below."""
    local_memory: int = 0
    """Bytes of local memory that the hungriest kernel declares."""
    regions: int = 0
    usage: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each memory space, the bytes that are live at each step."""
    chains: tuple[Chain, ...] = ()


@dataclass(frozen=True)
class Program:
    """A plan and its weights. A weight is evaluated only when asked for, since a device may hold it."""

    plan: Plan
    weights: Mapping[str, Callable[[], np.ndarray]]
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """What a specialisation is compiled for."""

    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The inputs that decide a shape or a branch."""
    layouts: Mapping[str, PortLayout] = field(default_factory=dict)
    """The inputs and outputs that are not dense buffers."""


@dataclass(frozen=True)
class Declared:
    """An input or output as the ONNX model declares it. A dimension is a size, a symbol or unknown."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
    """An input that is also an initializer: the model has a default for it."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]


class NeedsValue(Exception):
    """The compiler must know the values of these inputs: ask again with them in `Request.values`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(names)
        self.names = names
