"""The coefficients of the compiler's cost models, as a target's profile may hold them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProductCosts:
    """The nanoseconds that each kind of work takes in a product through local memory. Only their ratios matter."""

    unit: str
    """The name of a matrix unit, or "lanes" for plain multiply-adds."""
    multiply: float
    """For a multiply-add of a warp, or for 1,024 on a matrix unit."""
    read: float
    """For each read of local memory by a warp."""
    byte: float
    """For each byte that is copied to local memory."""
    barrier: float
    latency: float
    """Of a copy that no other work hides."""
    result: float
    """For each element that is stored."""
    byte_in_registers: float
    """Added to `byte` if the copy passes through registers."""
    partial_sector: float
    """How much of the unread part of a 32-byte sector is paid for."""
    byte_of_taps: float
    """Added to `byte` for the address arithmetic of a convolution."""
    warps_to_fill: float
    """Not a time: a unit with fewer warps than this idles."""


@dataclass(frozen=True)
class AttentionCosts:
    """The nanoseconds that each kind of work takes in attention on a matrix unit."""

    unit: str
    score: float
    """For the softmax of each score."""
    multiply: float
    """For each multiply-add."""
    read: float
    """For each element of a key or a value that a warp reads from local memory."""
    row: float
    """For each query in each step."""
    copy: float
    """For each element that is copied to local memory."""
    result: float
    """For each element of a query or a result."""
    latency: float


@dataclass(frozen=True)
class WinogradCosts:
    """The work of a Winograd convolution, in slots: a slot is one multiply-add of a vector in one work-item."""

    input_load: float
    weight_load: float
    """A register tile takes so many for each row, and for each column, of one channel."""
    weight_fetch: float
    """A work-group takes so many for its first read of each vector of weights."""
    far_weight_fetch: float
    """It takes these as well, if the layer's weights are too many for a compute unit's own cache."""
    input: float
    output: float
    """One vector of one tile takes so many in each transform."""
    chunk: float
    """A product takes so many for each chunk and each vector of its register tile."""
    scratch: float
    """The transforms and chunks take this share longer each time that the scratch memory doubles."""
    direct: float
    """A direct convolution takes so many for each of its own multiply-adds."""
    items_to_fill: float
    """Not a time: a unit with fewer work-items than this idles."""


@dataclass(frozen=True)
class LayerCosts:
    """The work of a run of layers, in the same slots."""

    step: float
    input_load: float
    weight_load: float
    """For one channel, a register tile takes so many in all, for each row, and for each column."""
    window_load: float
    result: float
    """One vector takes so many in its epilogue and its store."""
    barrier: float
    scratch: float
    """The work takes this share longer for each nearest cache that a CPU's tiles would fill."""
    wide_chunk: float
    narrow_chunk: float
    """The work is multiplied by the first, plus the second over a chunk's channels: few use little of a cache line."""
    items_for_a_gflop: float
    """Not a time: a unit waits for its loads unless it has so many work-items for each GFLOP/s."""
    apart: float
    """Layers in kernels of their own take so much longer than their estimate."""


@dataclass(frozen=True)
class ChainCosts:
    """What chaining launches saves and costs. The defaults were fitted on an H200."""

    busy_host: float = 1.7
    """The time that a busy host takes for a launch, over `launch_us`."""
    uneven: float = 0.7
    """How often the work-groups of a stage are spread badly over the units."""
    gap_us: float = 2.5
    """The device idles this long between two launches."""
    wait_us: float = 1.5
    """One wave of work-groups takes this long to learn that its stage may start, and to say that it has finished."""
