"""The built-in targets. The mobile ones follow public `clinfo` and `clpeak` output; we have not run on them."""

import os

from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.profiles import read_profile
from texelc.runtime.format.target import Target

_TARGETS = (
    Target(
        "cpu",
        "cpu",
        compute_units=4,
        vector_width=8,
        max_work_group=1024,
        max_allocation=1 << 31,
        max_image_width=16384,
        max_image_height=16384,
        texture_cost=5.0,
        launch_us=3.0,
        gflops=200.0,
        bandwidth_gbs=20.0,
    ),
    Target(
        "desktop-gpu",
        "desktop",
        compute_units=48,
        work_group_multiple=32,
        max_allocation=1 << 31,
        alignment=512,
        max_image_width=16384,
        max_image_height=16384,
        features=("arena_offsets",),
        texture_cost=1.2,
        launch_us=6.5,
        gflops=10000.0,
        bandwidth_gbs=400.0,
    ),
    Target(
        "adreno-650",
        "mobile",
        compute_units=3,
        max_work_group=1024,
        work_group_multiple=128,
        max_allocation=951 << 20,
        max_image_width=16384,
        max_image_height=16384,
        image_pitch_alignment=64,
        image_base_alignment=64,
        features=("image_from_buffer",),
        texture_cost=0.8,
        launch_us=67.0,
        gflops=400.0,
        bandwidth_gbs=25.0,
    ),
    Target(
        "mali-g610",
        "mobile",
        compute_units=4,
        max_work_group=1024,
        work_group_multiple=16,
        max_allocation=1 << 31,
        max_image_width=65536,
        max_image_height=65536,
        image_pitch_alignment=64,
        image_base_alignment=32,
        features=("image_from_buffer",),
        texture_cost=1.2,
        launch_us=41.0,
        gflops=200.0,
        bandwidth_gbs=20.0,
    ),
)
BUILT_IN = {target.name: target for target in _TARGETS}


def resolve(name_or_path: str | os.PathLike[str]) -> Target:
    """A built-in target, or one read from a JSON profile."""
    name = os.fspath(name_or_path)
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not os.path.exists(name):
        raise OptionError(f'the target "{name}" is neither a profile file nor one of {", ".join(BUILT_IN)}')
    return read_profile(name)
