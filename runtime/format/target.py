"""What the compiler knows about a device. Every decision follows from these fields, never from a name."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["cpu", "desktop", "mobile"]

FEATURES = ("arena_offsets", "fp64", "image_from_buffer", "prefetch", "ptx_chains", "ptx_mma")
"""Kernels take an arena and an offset in place of a sub-buffer; doubles; images over buffers; prefetch hints;
work-groups that wait for earlier ones; NVIDIA's matrix units and warp shuffles."""


@dataclass(frozen=True)
class Target:
    name: str
    """A label for people, and the key of tuning records."""
    kind: Kind
    """Which shape of each schedule suits the device."""
    driver: str = ""
    compute_units: int = 1
    vector_width: int = 4
    """Floats in one native vector on a CPU; 4 on a GPU."""
    max_work_group: int = 256
    work_group_multiple: int = 1
    local_memory: int = 32768
    max_allocation: int = 1 << 30
    alignment: int = 128
    """Bytes to which the start of a sub-buffer is aligned."""
    max_image_width: int = 0
    """Pixels; 0 on a device without images."""
    max_image_height: int = 0
    image_pitch_alignment: int = 0
    """Pixels; with `image_base_alignment`, applies to images laid over a buffer."""
    image_base_alignment: int = 0
    features: tuple[str, ...] = ()
    """Any of `FEATURES`."""
    texture_cost: float = 1.0
    """Time of a network in textures over its time in buffers."""
    launch_us: float = 5.0
    gflops: float = 100.0
    """Sustained fp32 rate. With `launch_us` and `bandwidth_gbs`, the scheduler's cost model."""
    bandwidth_gbs: float = 10.0
